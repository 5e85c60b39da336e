"""The Sinkhorn divergence: the transport value, less what the blur alone would cost."""

import math
import operator
from functools import cached_property, partial, reduce
from typing import Any, cast

import numpy as np

from fastot.arrays import (
    FLOAT64,
    Array,
    Origin,
    contiguous,
    export,
    is_lazy,
    stored_origin,
    to_host,
    unshared,
)
from fastot.autodiff.dispatch import tracker
from fastot.backends.interface import Backend, Problem
from fastot.storage import Stored
from fastot.transport import inputs
from fastot.transport.auto_reg import auto_reg
from fastot.transport.debiasing import debiased
from fastot.transport.inputs import Options
from fastot.transport.result import Transport
from fastot.transport.running import merged, run, warn_of_misses
from fastot.transport.solve import Reg, Unbalanced

SUMMARY = ("value", "marginal_error", "n_iter", "converged")


class Divergence(Stored):
    """``value(a, b) - value(a, a) / 2 - value(b, b) / 2 + reg (sum(a) - sum(b))² / 2``.

    The batch's axes (...) lead every array. `converged`, `marginal_error` and `n_iter` are the
    worst of the three problems. The gradients are computed on first use, from the arrays that were
    passed in, so do not change those while you use the result.

    Example:
        >>> print(fastot.divergence_sample([0, 1], [2, 3], reg=1).grad_x.round(3).ravel())
        [-2. -2.]
    """

    def __init__(self, parts: list[Transport], summary: dict[str, Array], origin: Origin):
        """`parts` are from `three_problems`, and the summary's arrays are on the host."""
        self._parts = parts
        self._summary = summary
        self._origin = origin

    @property
    def reg(self) -> float:
        """The `reg` that was used."""
        return self._parts[0].reg

    @cached_property
    def value(self) -> Array:
        """(...): the divergence. It is never negative for the built-in metrics."""
        return export(self._summary["value"], self._origin)

    @cached_property
    def converged(self) -> Array:
        """(...): whether `marginal_error` reached `tol`."""
        return export(self._summary["converged"], self._origin)

    @cached_property
    def marginal_error(self) -> Array:
        """(...): as in `Transport`."""
        return export(self._summary["marginal_error"], self._origin)

    @cached_property
    def n_iter(self) -> Array:
        """(...): the steps taken."""
        return export(self._summary["n_iter"], self._origin)

    @cached_property
    def grad_a(self) -> Array:
        """(..., n): the gradient of `value` in `a`. When balanced, it sums to zero."""
        return self._weight_gradient("grad_a", 1)

    @cached_property
    def grad_b(self) -> Array:
        """(..., m): the gradient of `value` in `b`. When balanced, it sums to zero."""
        return self._weight_gradient("grad_b", 2)

    @cached_property
    def grad_x(self) -> Array:
        """(..., n, d): the gradient of `value` in the source points."""
        terms = [(-1.0, own.grad_x) for own in self._parts[1:2]]
        return self._add(self._parts[0].grad_x, terms, 0.0)

    @cached_property
    def grad_y(self) -> Array:
        """(..., m, d): the gradient of `value` in the target points."""
        mass, other = self._masses
        scale = mass / other if self._problem.balanced else 1.0
        return self._add(self._parts[0].grad_y, [(-scale, p.grad_x) for p in self._parts[2:]], 0.0)

    @property
    def _problem(self) -> Problem:
        return self._parts[0]._problem

    @cached_property
    def _masses(self) -> tuple[Any, Any]:
        return _masses(self._problem)

    def _weight_gradient(self, name: str, side: int) -> Array:
        own = self._parts[side : side + 1]
        terms = [(-0.5, gradient) for part in own for gradient in (part.grad_a, part.grad_b)]
        mass, other = self._masses[:: 1 if side == 1 else -1]
        constant = 0.0 if self._problem.balanced else self.reg * (mass - other)
        return self._add(getattr(self._parts[0], name), terms, constant)

    def _add(self, first: Array, terms: list[tuple[Any, Array]], constant: Any) -> Array:
        backend = self._parts[0]._backend
        total = backend.add(self._problem.batch, first, terms, constant) if terms else first
        return export(total, self._origin)

    def __repr__(self) -> str:
        summary = self._summary
        return self._problem.describe("Divergence", summary["value"], summary["converged"])

    def _state(self) -> dict[str, Any]:
        return {"parts": self._parts, "summary": self._summary, "library": self._origin.library}

    def _restore(self, **state: Any) -> None:
        self._parts, self._summary = state["parts"], state["summary"]
        self._origin = stored_origin(state["library"])


def _masses(problem: Problem) -> tuple[Any, Any]:
    a, b = (
        1.0 if w is None or problem.normalize else to_host(w).sum(-1, dtype=FLOAT64)
        for w in (problem.a, problem.b)
    )
    return a, b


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
            _masses(problem),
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


def divergence(
    cost: Any,
    a: Any,
    b: Any,
    *,
    reg: Reg,
    unbalanced: Unbalanced = None,
    normalize: bool = False,
    tol: float | None = None,
    max_iter: int | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Divergence:
    """The Sinkhorn divergence between two histograms on the same bins, or each pair of a batch.

    Unlike `solve`'s value it is 0 when a equals b, so it is the loss for fitting one to the other.
    It can be negative if ``exp(-cost / reg)`` is not positive definite.

    Args:
        cost: (..., n, n).
        a: (..., n) weights.
        b: (..., n) weights.
        unbalanced: None, or one rho for both sides.

    The other arguments are those of `solve`.

    Example:
        >>> cost = abs(np.arange(4.0)[:, None] - np.arange(4.0))
        >>> result = fastot.divergence(cost, [0.1, 0.2, 0.3, 0.4], [0.4, 0.2, 0.3, 0.1], reg=0.1)
        >>> print(f"{result.value:.4f}")
        0.8023
    """
    return _solve(
        "given",
        cost,
        None,
        a,
        b,
        Options(reg, unbalanced, normalize, tol, max_iter, backend, progress),
    )


def divergence_sample(
    x: Any,
    y: Any,
    a: Any = None,
    b: Any = None,
    *,
    reg: Reg,
    metric: str = "sqeuclidean",
    unbalanced: Unbalanced = None,
    normalize: bool = False,
    tol: float | None = None,
    max_iter: int | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Divergence:
    """The Sinkhorn divergence between two point clouds, or between each pair of a batch.

    The arguments are those of `solve_sample`, with one rho for both sides.

    Example:
        >>> x, y = [0, 1, 2], [0.5, 2.5]
        >>> print(f"{fastot.divergence_sample(x, y, [0.2, 0.3, 0.5], [0.6, 0.4], reg=1).value:.4f}")
        0.1991
    """
    inputs.check_metric(metric)
    return _solve(
        metric, x, y, a, b, Options(reg, unbalanced, normalize, tol, max_iter, backend, progress)
    )


def _solve(metric: str, x: Any, y: Any, a: Any, b: Any, options: Options) -> Divergence:
    if framework := tracker(x, y, a, b):
        from fastot.autodiff.results import solve_tracked

        result: Divergence = solve_tracked(framework, True, metric, x, y, a, b, None, options)
        return result
    if is_lazy(x, y, a, b):
        from fastot.cluster.solve import solve_lazy

        return cast(
            Divergence, solve_lazy(partial(_solve, metric), True, metric, [x, y, a, b], options)
        )
    return solve_problem(
        *inputs.prepare(metric, x, y, a, b, options),
        options.tol,
        options.max_iter,
        options.progress,
    )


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


def solve_problem(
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
