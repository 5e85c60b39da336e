"""The M-step objective of the pair fit, Q0 + Q1 - weight_transport T, and its gradient.

Both mixtures share one table, with a row per component: its logit, its mean, and its Cholesky
factor with a logarithmic diagonal. Q needs only each component's mass, centre and scatter, so
nothing here touches the points.
"""

import math
from typing import NamedTuple

import numpy as np

from fastot.arrays import Array
from fastot.backends.interface import Backend, Components, Problem, Stopping
from fastot.mixture.gaussians import Gaussians, w2_squared
from fastot.mixture.parameters import LOG_2PI, Parameters, Statistics, components_of, invert_lower
from fastot.mixture.transport import tight_tolerance
from fastot.transport.inputs import DEFAULT_MAX_ITER

_DIVERGED = "the fit diverged: lower learning_rate, or rescale the points"


class Penalty(NamedTuple):
    weight: float
    reg: float
    rho_a: float
    rho_b: float


class Pair(NamedTuple):
    """A table, unpacked."""

    weights: Array
    log_weights: Array
    means: Array
    factors: Array


def stack_statistics(first: Statistics, second: Statistics) -> Statistics:
    arrays = (np.concatenate(pair) for pair in zip(first[1:], second[1:], strict=True))
    return Statistics(first.log_likelihood + second.log_likelihood, *arrays)


class PairObjective:
    def __init__(self, sizes: tuple[int, int], d: int, penalty: Penalty, backend: Backend):
        self.sides = slice(0, sizes[0]), slice(sizes[0], sum(sizes))
        self._d = d
        self._penalty = penalty
        self._backend = backend
        self._diagonal = slice(1 + d, None, d + 1)
        self._identity = np.eye(d)
        self._problem = Problem(
            (), *sizes, "given", np.empty(sizes), None, None, None, *penalty[1:]
        )
        self._solution = backend.new_solution(self._problem, np.float64)
        self._warm_start: Array | None = None
        self.all_converged = True
        self.free = np.tile(np.r_[np.ones(1 + d), np.tri(d).ravel()], (sum(sizes), 1))
        self.free[[sizes[0] - 1, -1], 0] = 0

    def pack(self, *mixtures: Parameters) -> Array:
        rows = []
        for weights, means, covariances in mixtures:
            logits = np.log(weights.clip(1e-300))
            factors = np.linalg.cholesky(covariances).reshape(len(means), -1)
            rows.append(np.column_stack([logits - logits[-1], means, factors]))
        table = np.concatenate(rows)
        table[:, self._diagonal] = np.log(table[:, self._diagonal])
        return table

    def lower_bounds(self, table: Array, deviations: list[Array]) -> Array:
        """For each entry of a table. Only the factors' diagonals have one, and none above it."""
        least = np.full_like(table, -math.inf)
        for side, deviation in zip(self.sides, deviations, strict=True):
            least[side, self._diagonal] = np.log(deviation)
        return np.minimum(least, table)

    def gain_in_means(self, table: Array, statistics: Statistics) -> float:
        """What a natural-gradient step on the means alone would gain."""
        pair = self.unpack(table)
        slopes = self.gradient(table, statistics)[:, None, 1 : 1 + self._d] @ pair.factors
        return float(((slopes**2).sum((1, 2)) / (statistics.mass + pair.weights + 1e-12)).sum())

    def unpack(self, table: Array) -> Pair:
        d, table = self._d, table.copy()
        log_scales = table[:, self._diagonal]
        if not np.abs(log_scales).max() < 330:
            raise ValueError(_DIVERGED)
        np.exp(log_scales, out=log_scales)
        log_weights = table[:, 0]
        for side in self.sides:
            log_weights[side] -= np.logaddexp.reduce(log_weights[side])
        factors = table[:, 1 + d :].reshape(-1, d, d)
        return Pair(np.exp(log_weights), log_weights, table[:, 1 : 1 + d], factors)

    def components(self, pair: Pair, side: int) -> Components:
        own = self.sides[side]
        return components_of(pair.weights[own], pair.means[own], pair.factors[own])

    def parameters(self, pair: Pair, side: int) -> Parameters:
        own = self.sides[side]
        return Parameters(
            pair.weights[own], pair.means[own], pair.factors[own] @ pair.factors[own].mT
        )

    def _transport(self, pair: Pair, rotate: bool) -> tuple[Array, Array]:
        """Solve between the weights, from the last solution. Returns the cost and the rotations."""
        left, right = self.sides
        source = Gaussians(pair.means[left, None], pair.factors[left, None])
        target = Gaussians(pair.means[right], pair.factors[right])
        overlaps, rotations = self._backend.align(source.roots, target.roots, rotate)
        problem = self._problem
        problem.x = w2_squared(source, target, overlaps)
        problem.a, problem.b = pair.weights[left], pair.weights[right]
        tol = tight_tolerance(problem.x, problem.reg)
        stopping = Stopping(tol, tol, DEFAULT_MAX_ITER)
        summary = self._backend.solve(problem, stopping, self._warm_start, self._solution, None)
        if summary.status:
            raise ValueError(_DIVERGED)
        self.all_converged &= not summary.missed
        self._warm_start = self._solution.g.copy()
        return problem.x, rotations

    def _whitened(self, pair: Pair, statistics: Statistics) -> tuple[Array, Array, Array]:
        """The whiteners; and after them each centre, and the scatter about the mean."""
        whiteners = invert_lower(pair.factors)
        centres = whiteners @ (statistics.centres - pair.means)[:, :, None]
        pull = statistics.mass[:, None, None] * centres
        return whiteners, pull, whiteners @ statistics.scatter @ whiteners.mT + pull * centres.mT

    def terms(self, pair: Pair, statistics: Statistics) -> tuple[float, float, float]:
        """Q0, Q1 and T."""
        _, _, scatter = self._whitened(pair, statistics)
        log_scales = np.log(np.diagonal(pair.factors, axis1=1, axis2=2)).sum(1)
        q = statistics.mass * (pair.log_weights - log_scales - self._d / 2 * LOG_2PI)
        q -= np.trace(scatter, axis1=1, axis2=2) / 2
        self._transport(pair, rotate=False)
        return q[self.sides[0]].sum(), q[self.sides[1]].sum(), float(self._solution.value)

    def gradient(self, table: Array, statistics: Statistics) -> Array:
        """In the table's entries; zero in those that are not free."""
        pair, (left, right), d = self.unpack(table), self.sides, self._d
        weights, log_weights, means, factors = pair
        strength, reg, *rhos = self._penalty
        cost, rotations = self._transport(pair, rotate=True)
        f, g = self._solution[:2]
        plan = np.exp((f[:, None] + g - cost) / reg + log_weights[left, None] + log_weights[right])

        # By the envelope theorem T's slopes are the potentials, and the plan's sums of W2's slopes.
        slopes = []
        for side, potential, rho in zip(self.sides, (f, g), rhos, strict=True):
            if rho < math.inf:
                potential = -(rho + reg) * np.expm1(np.minimum(-potential / rho, 700))
            slopes.append(potential - weights[side] @ potential)
        flow = 2 * strength * plan
        outflow = np.concatenate([flow.sum(1), flow.sum(0)])[:, None]
        turns = flow[:, :, None, None] * rotations
        towards_means = np.concatenate([flow @ means[right], flow.T @ means[left]])
        towards_factors = np.concatenate(
            [(factors[right] @ turns).sum(1), (turns @ factors[left, None].mT).sum(0).mT]
        )

        whiteners, pull, scatter = self._whitened(pair, statistics)
        scatter -= statistics.mass[:, None, None] * self._identity
        gradient = np.empty_like(table)
        gradient[:, 0] = statistics.mass - weights * (1 + strength * np.concatenate(slopes))
        gradient[:, 1 : 1 + d] = (pull.mT @ whiteners)[:, 0] + towards_means - outflow * means
        shape_slopes = whiteners.mT @ scatter + towards_factors - outflow[:, None] * factors
        gradient[:, 1 + d :] = shape_slopes.reshape(-1, d * d)
        gradient[:, self._diagonal] *= factors.diagonal(0, 1, 2)
        gradient *= self.free
        return gradient
