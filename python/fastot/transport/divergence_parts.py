"""Solves the three problems of a divergence."""

import math
import operator
from functools import reduce

import numpy as np

from fastot.arrays import FLOAT64, Array, Origin, contiguous, to_host, unshared
from fastot.backends.interface import Backend, Problem
from fastot.transport import inputs
from fastot.transport.auto_reg import auto_reg
from fastot.transport.debiasing import debiased
from fastot.transport.divergence_result import SUMMARY, Divergence, masses_of
from fastot.transport.result import Transport
from fastot.transport.running import merged, run, warn_of_misses


def _with_itself(problem: Problem, x: Array, weights: Array | None) -> Problem:
    """One side's own problem, once for each distinct measure of the batch."""
    x, weights = unshared(x), None if weights is None else unshared(weights, 1)
    if problem.y is not None and x.dtype != problem.dtype:
        x = contiguous(x, problem.dtype)
    batch = x.shape[:-2]
    if weights is not None:
        batch = inputs.broadcast_batches(x=batch, a=weights.shape[:-1])
    p, n = problem, x.shape[-2]
    options = p.reg, p.rho_a, p.rho_b, p.normalize, p.mass_tolerance, p.are_bins
    y = None if p.y is None else x
    return Problem(batch, n, n, p.metric, x, y, weights, weights, *options, symmetric=True)


def three_problems(problem: Problem) -> list[Problem]:
    """Or the first alone, where the others are known to be 0."""
    if problem.reg == 0 and problem.y is not None:
        return [problem]
    y = problem.x if problem.y is None else problem.y
    return [
        problem,
        _with_itself(problem, problem.x, problem.a),
        _with_itself(problem, y, problem.b),
    ]


def _summarise(parts: list[Transport], tol: float) -> dict[str, Array]:
    problem = parts[0]._problem
    solutions = [part._solution for part in parts]
    values, errors, steps, converged = (
        [to_host(getattr(solution, name))[()] for solution in solutions] for name in SUMMARY
    )
    doubt = tol if problem.y is None else math.inf
    value = (
        debiased(
            (values[0], values[1], values[2]),
            masses_of(problem),
            problem.reg,
            problem.balanced,
            doubt,
        )
        if len(parts) > 1
        else values[0]
    )
    return {
        "value": np.asarray(value, problem.dtype),
        "marginal_error": np.asarray(reduce(np.maximum, errors), problem.dtype),
        "n_iter": np.asarray(reduce(np.maximum, steps), np.int64),
        "converged": np.asarray(reduce(operator.and_, converged)),
    }


def solve_divergence(
    problem: Problem,
    backend: Backend,
    origin: Origin,
    tol: float | None,
    max_iter: int | None,
    progress: bool,
) -> Divergence:
    if problem.y is None and problem.n != problem.m:
        raise ValueError(
            f"a divergence needs a square cost, between one set of bins; not {problem.x.shape}: "
            "for two sets of points, use divergence_sample"
        )
    inputs.check_one_penalty(problem.rho_a, problem.rho_b)
    stopping = inputs.as_stopping(tol, max_iter, problem.dtype, problem.reg)
    if math.isnan(problem.reg):
        problem.reg = auto_reg(problem, backend)
    problems = three_problems(problem)
    parts, summaries = [], []
    for own in problems:
        # The three values nearly cancel, so they are kept in float64.
        solution = backend.new_solution(own, FLOAT64)
        summaries.append(run(own, backend, stopping, None, solution, progress))
        parts.append(Transport(own, solution, backend, backend.origin))
    count = sum(math.prod(own.batch) for own in problems)
    warn_of_misses(merged(summaries), count, stopping, problem.reg, stacklevel=4)
    return Divergence(parts, _summarise(parts, stopping.accuracy), origin)
