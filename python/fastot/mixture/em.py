"""EM for one mixture."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastot.arrays import Array
from fastot.mixture import outliers, splits
from fastot.mixture.ascent import Step, ascend, step_of_em
from fastot.mixture.covariance import CovarianceRule
from fastot.mixture.parameters import Parameters, Statistics
from fastot.mixture.points import Points
from fastot.mixture.start import starting_mixture

DEFAULT_TOL = 1e-6
DEFAULT_MAX_ITER = 10_000
ROUGH_TOL = 1e-2


class Run(NamedTuple):
    points: Points  # Without any that were left out.
    parameters: Parameters
    history: list[float]
    converged: bool


class _State(NamedTuple):
    parameters: Parameters
    whiteners: Array
    statistics: Statistics


@dataclass(frozen=True)
class Em:
    points: Points
    rule: CovarianceRule
    tol: float = DEFAULT_TOL
    max_iter: int = DEFAULT_MAX_ITER
    on_step: Callable[[], object] = lambda: None
    keeps_outliers: bool = False
    is_exact = True

    def evaluate(self, parameters: Parameters) -> _State:
        components = parameters.components()
        return _State(parameters, components.whiteners, self.points.statistics(components))

    def improve(self, state: _State) -> Parameters:
        """A component with no points keeps its shape."""
        _, mass, centres, scatter = state.statistics
        covariances = (scatter.T / np.maximum(mass, 1e-200)).T
        is_empty = mass <= 1e-200
        covariances[is_empty] = state.parameters.covariances[is_empty]
        self.rule.widen(covariances, ~is_empty)
        return Parameters(mass / mass.sum(), centres, self.rule.allowed(covariances, mass))

    def step_from(self, state: _State, is_wary: bool) -> Step:
        return step_of_em(state, self.improve(state), self.admit)

    def admit(self, parameters: Parameters) -> Parameters:
        weights, means, covariances = parameters
        return Parameters(weights / weights.sum(), means, self.rule.allowed(covariances, weights))

    def rise(self, state: _State, trial: _State) -> float:
        gain = trial.statistics.log_likelihood - state.statistics.log_likelihood
        if not self.rule.ridge:
            return gain
        # With a ridge, a step raises the likelihood less this charge on the precisions.
        change = (trial.whiteners**2 - state.whiteners**2).reshape(len(state.whiteners), -1).sum(1)
        return gain - self.rule.ridge / 2 * float(state.statistics.mass @ change)

    def run(self, start: Parameters) -> Run:
        state = self.evaluate(self.admit(start))
        history: list[float] = []

        def record(reached: _State) -> None:
            history.append(reached.statistics.log_likelihood)
            self.on_step()

        if self.tol > 0:
            state, converged = ascend(self, state, self.tol, self.max_iter, record)
            return Run(self.points, state.parameters, history, converged)
        for _ in range(self.max_iter - 1):
            record(state := self.evaluate(self.improve(state)))
        final = self.improve(state)
        history.append(self.points.log_likelihood(final.components()))
        self.on_step()
        return Run(self.points, final, history, False)

    def run_from_scratch(self, components: int, rng: np.random.Generator) -> Run:
        start = starting_mixture(self.points, components, rng, self.rule.is_diagonal)
        if self.tol == 0:
            return self.run(start)
        if sample := self.points.thinned(components):
            rough = Em(sample, self.rule, max(self.tol, ROUGH_TOL), self.max_iter)
            start = rough.run(start).parameters
        return (
            self.run_past_saddles(start)
            if self.keeps_outliers
            else self.run_without_outliers(start)
        )

    def run_past_saddles(self, start: Parameters) -> Run:
        run = self.run(start)
        if run.converged and (parted := splits.with_twins_parted(run.parameters, self.points)):
            return max(run, self.run(parted), key=lambda one: one.history[-1])
        return run

    def run_without_outliers(self, start: Parameters) -> Run:
        run, chances = self.run_past_saddles(start), 2
        for _ in range(outliers.MOST_ROUNDS):
            points, spare = outliers.without_captors(
                run.points, run.parameters, run.parameters.weights
            )
            if not spare and chances and len(points.clouds) == 1:
                spare, chances = outliers.collapsed(points, run.parameters.weights), chances - 1
            if not spare:
                break
            start = splits.respawned(run.parameters, spare, points)
            run = replace(self, points=points).run_past_saddles(start)
        return run

    def best_of(self, count: int, components: int, rng: np.random.Generator) -> Run:
        """The likeliest of several fits. What one leaves out, the later ones do too."""
        best = self.run_from_scratch(components, rng)
        for _ in range(count - 1):
            run = replace(self, points=best.points).run_from_scratch(components, rng)
            level = best.history[-1]
            if run.points.count < best.points.count:
                level = run.points.log_likelihood(best.parameters.components())
            best = run if run.history[-1] > level else best
        return best
