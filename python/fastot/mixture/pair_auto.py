"""The pair fit's own method, whose steps are in each component's whitened coordinates.

The M-step is one Newton step on Q0 + Q1 - weight T. The weights' part is in pair_weights.py. For a
mean or a covariance, the curvature is Q's plus a bound on T's. In the eigenvectors of L'L both are
diagonal, so the step needs no rate and knows no units. Without the penalty it is EM's.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastot.arrays import Array
from fastot.backends.interface import Components
from fastot.mixture.ascent import ascend
from fastot.mixture.covariance import CovarianceRule
from fastot.mixture.pair_penalty import (
    Coupling,
    PairRun,
    Penalty,
    TransportTerm,
    expected_terms,
    stack_statistics,
    whitened,
)
from fastot.mixture.pair_weights import best_weights
from fastot.mixture.parameters import Parameters, Statistics, components_of
from fastot.mixture.points import Points


class _State(NamedTuple):
    parameters: Parameters  # Both mixtures, one after the other.
    whiteners: Array
    factors: Array
    statistics: Statistics
    coupling: Coupling
    objective: float


class _Landscape:
    is_exact = False

    def __init__(
        self, clouds: list[Points], starts: list[Parameters], penalty: Penalty, lock: bool
    ):
        self.clouds = clouds
        sizes = len(starts[0].weights), len(starts[1].weights)
        self.term = TransportTerm(sizes, penalty, clouds[0].backend.on_host())
        self.rule = CovarianceRule(np.minimum(clouds[0].spread, clouds[1].spread))
        self.locked = starts[1] if lock else None
        self.locked_statistics = clouds[1].statistics(starts[1].components()) if lock else None

    def evaluate(self, parameters: Parameters) -> _State:
        weights, means, covariances = parameters
        factors = np.linalg.cholesky(covariances)
        both = components_of(weights, means, factors)
        first, second = (Components(*(array[side] for array in both)) for side in self.term.sides)
        statistics = stack_statistics(
            self.clouds[0].statistics(first),
            self.locked_statistics or self.clouds[1].statistics(second),
        )
        coupling = self.term.couple(weights, means, factors)
        objective = statistics.log_likelihood - self.term.penalty.weight * coupling.value
        return _State(parameters, both.whiteners, factors, statistics, coupling, objective)

    def improve(self, state: _State) -> Parameters:
        (weights, means, covariances), whiteners, factors, statistics, coupling, _ = state
        stiffness, mean_pull, factor_pull = self.term.pulls(coupling, means, factors)
        variances, axes = np.linalg.eigh(factors.mT @ factors)
        variances, roots = np.maximum(variances, 1e-200), factors @ axes
        first, second = whitened(statistics, means, axes.mT @ whiteners)
        # Both ends of a spring move at once, unless one is locked.
        springs = (1 if self.locked else 2) * stiffness[:, None] * variances
        mass = statistics.mass[:, None] + 1e-200
        shift = (first + roots.mT @ mean_pull[:, :, None]) / (mass + springs)[:, :, None]

        # The gradient is taken at the new mean, as EM's is.
        moved = shift * (first - mass[:, None] * shift / 2).mT
        pull = roots.mT @ factor_pull @ axes / 2 - moved
        slopes = second + pull + pull.mT - mass[:, None] * np.eye(means.shape[1])
        shared = 2 / (1 / (springs + 1e-200)[:, None] + 1 / (springs + 1e-200)[:, :, None])
        change = slopes / (mass[:, None] + shared)
        return self.admit(
            Parameters(
                best_weights(mass[:, 0], weights, coupling, self.term.penalty, bool(self.locked)),
                means + (roots @ shift)[:, :, 0],
                covariances + roots @ change @ roots.mT,
            )
        )

    def admit(self, parameters: Parameters) -> Parameters:
        weights = np.maximum(parameters.weights, 1e-16)
        for side in self.term.sides:
            weights[side] /= weights[side].sum()
        allowed = Parameters(weights, parameters.means, self.rule.floored(parameters.covariances))
        for array, given in zip(allowed, self.locked or (), strict=False):
            array[self.term.sides[1]] = given
        return allowed

    def rise(self, state: _State, trial: _State) -> float:
        return trial.objective - state.objective


def fit_by_newton_steps(
    clouds: list[Points],
    starts: list[Parameters],
    penalty: Penalty,
    lock_gmm1: bool,
    tol: float,
    max_iter: int,
    on_step: Callable[[], object],
) -> PairRun:
    landscape = _Landscape(clouds, starts, penalty, lock_gmm1)
    sides, history = landscape.term.sides, []
    before = landscape.evaluate(
        landscape.admit(Parameters(*map(np.concatenate, zip(*starts, strict=True))))
    )

    def record(state: _State) -> None:
        nonlocal before
        weights, means, _ = state.parameters
        q = expected_terms(before.statistics, np.log(weights.clip(1e-300)), means, state.whiteners)
        history.append((*(q[side].sum() for side in sides), state.coupling.value, state.objective))
        before = state
        on_step()

    state, converged = ascend(landscape, before, tol, max_iter, record)
    fitted = [Parameters(*(array[side] for array in state.parameters)) for side in sides]
    masses = [state.statistics.mass[side] for side in sides]
    return PairRun(fitted, masses, history, converged and landscape.term.all_converged)
