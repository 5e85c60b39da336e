"""Fitting one mixture by EM."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastot.arrays import Array, common_origin
from fastot.backends import choose_backend
from fastot.errors import ConvergenceWarning, as_count, as_positive
from fastot.mixture.model import GaussianMixture
from fastot.mixture.parameters import Parameters, Statistics
from fastot.mixture.points import Points
from fastot.mixture.start import starting_mixture
from fastot.storage import Stored

DEFAULT_TOL = 1e-6
DEFAULT_MAX_ITER = 10_000
DEFAULT_FLOOR = 1e-8


@dataclass(frozen=True, repr=False, eq=False)
class GmmFit(Stored):
    """A fitted mixture.

    Attributes:
        gmm: The mixture.
        log_likelihood: The weighted mean of its log-density at the points.
        history: (n_iter,) that mean after each step.
        converged: Whether the estimated remaining gain fell below `tol`.
        n_iter: The steps taken, each one pass over the points.
    """

    gmm: GaussianMixture
    log_likelihood: float
    history: Array
    converged: bool
    n_iter: int

    def __repr__(self) -> str:
        return (
            f"GmmFit({self.gmm}, log_likelihood={self.log_likelihood:.6g}, "
            f"converged={self.converged}, n_iter={self.n_iter})"
        )


class Run(NamedTuple):
    parameters: Parameters
    history: list[float]
    converged: bool


class _State(NamedTuple):
    parameters: Parameters
    statistics: Statistics


class Em(NamedTuple):
    points: Points
    tol: float = DEFAULT_TOL
    max_iter: int = DEFAULT_MAX_ITER
    floor: float = DEFAULT_FLOOR

    def floored(self, parameters: Parameters) -> Parameters:
        """With no variance, in units of the columns' spreads, below the floor.

        Raising the eigenvalues is the exact M-step under that constraint, so EM still climbs.
        """
        units = np.outer(self.points.spread, self.points.spread)
        scaled = (parameters.covariances + parameters.covariances.mT) / (2 * units)
        # Float64 cannot factorise a matrix whose eigenvalues span much more than this.
        least = np.maximum(self.floor, 1e-13 * np.trace(scaled, axis1=1, axis2=2))
        try:
            np.linalg.cholesky(scaled - least[:, None, None] * np.eye(len(units)))
        except np.linalg.LinAlgError:
            eigenvalues, vectors = np.linalg.eigh(scaled)
            lift = (least[:, None] - eigenvalues).clip(0)
            scaled = scaled + (vectors * lift[:, None]) @ vectors.mT
            scaled = (scaled + scaled.mT) / 2
        return parameters._replace(covariances=scaled * units)

    def expect(self, parameters: Parameters) -> _State:
        return _State(parameters, self.points.statistics(parameters.components()))

    def maximise(self, state: _State) -> Parameters:
        """A component with no points keeps its shape."""
        _, mass, centres, scatter = state.statistics
        divisor = mass[:, None, None]
        covariances = np.where(
            divisor > 1e-200, scatter / np.maximum(divisor, 1e-200), state.parameters.covariances
        )
        return self.floored(Parameters(mass / mass.sum(), centres, covariances))

    def extrapolate(self, *path: Parameters, reach: float) -> tuple[Parameters, float]:
        """SQUAREM (Varadhan and Roland 2008): where two steps lead, and how many steps away."""
        first = [q - p for p, q, _ in zip(*path, strict=True)]
        second = [r - 2 * q + p for p, q, r in zip(*path, strict=True)]
        # Lengths in the Fisher metric, in which EM's linearisation is symmetric.
        weights, whiteners = path[0].weights, path[0].components().whiteners

        def squared_length(change: list[Array]) -> float:
            means = ((whiteners @ change[1][..., None]) ** 2).sum((1, 2))
            shapes = ((whiteners @ change[2] @ whiteners.mT) ** 2).sum((1, 2)) / 2
            return float((change[0] ** 2 / (weights + 1e-12)).sum() + weights @ (means + shapes))

        distance = max(math.sqrt(squared_length(first) / (squared_length(second) + 1e-200)), 1)
        length = min(distance, reach)
        while length > 1.01:
            jump = Parameters(
                *(
                    p + 2 * length * r + length**2 * v
                    for p, r, v in zip(path[0], first, second, strict=True)
                )
            )
            # No weight or variance may fall to a tenth in one jump.
            shapes = np.linalg.eigvalsh(whiteners @ jump.covariances @ whiteners.mT)
            if (jump.weights >= weights / 10).all() and shapes.min() > 0.1:
                return self.floored(
                    jump._replace(weights=jump.weights / jump.weights.sum())
                ), distance
            length = (length + 1) / 2
        return path[2], distance

    def run(self, start: Parameters) -> Run:
        state = self.expect(self.floored(start))
        return self._accelerate(state) if self.tol > 0 else self._repeat(state)

    def _repeat(self, state: _State) -> Run:
        history = []
        for _ in range(self.max_iter - 1):
            state = self.expect(self.maximise(state))
            history.append(state.statistics.log_likelihood)
        final = self.maximise(state)
        return Run(final, [*history, self.points.log_likelihood(final.components())], False)

    def _accelerate(self, state: _State) -> Run:
        history: list[float] = []
        levels = [state.statistics.log_likelihood]
        reach, longest = 4.0, 1.0
        while len(history) < self.max_iter:
            before, state = state, self.expect(self.maximise(state))
            level = state.statistics.log_likelihood
            history.append(level)
            gain = level - before.statistics.log_likelihood
            if gain <= 1e-15 * (1 + abs(level)):
                return Run(state.parameters, history, True)
            path = before.parameters, state.parameters, self.maximise(state)
            jump, distance = self.extrapolate(*path, reach=reach)
            longest = max(longest, distance)
            levels.append(level)
            # Plain steps would gain about this much `distance` more times. Just after a jump the
            # quick directions hide the slow ones, so the longest distance counts, with a margin.
            remaining = max(30 * gain * longest, level - levels[-4:][0])
            if remaining < self.tol and len(levels) > 4:
                return Run(state.parameters, history, True)
            if len(history) + 2 > self.max_iter:
                continue
            landed = self.expect(jump)
            history.append(max(level, landed.statistics.log_likelihood))
            # A plain step settles the quick directions that the jump overshot.
            landed = self.expect(self.maximise(landed))
            if landed.statistics.log_likelihood >= history[-1] - 1e-14:
                state, reach = landed, reach * 4 if distance > reach else reach
            else:
                reach = max(min(reach, distance) / 4, 1.5)
            history.append(state.statistics.log_likelihood)
        return Run(state.parameters, history, False)


def given_start(name: str, mixture: GaussianMixture, points: Points) -> Parameters:
    if mixture.dimension != points.d:
        raise ValueError(
            f"{name} has dimension {mixture.dimension} and {points.name} has {points.d}: "
            "they must agree"
        )
    points.check_enough_for(mixture.n_components)
    return mixture._parameters


def fit_gmm(
    x: Any,
    init: int | GaussianMixture,
    *,
    sample_weight: Any = None,
    covariance: str = "full",
    tol: float | None = None,
    max_iter: int | None = None,
    n_init: int = 1,
    rng: Any = None,
    covariance_floor: float = DEFAULT_FLOOR,
    backend: str | None = None,
) -> GmmFit:
    """Fit a Gaussian mixture by accelerated EM, in float64 and with no (n, K) array.

    Args:
        x: (n, d) points, or (n,) on a line.
        init: The number of components, or the mixture to start from.
        sample_weight: (n,) weights. A whole number counts as that many copies of the point.
        covariance: "full", the only kind so far.
        tol: The bound on the estimated remaining gain in mean log-likelihood; 1e-6 by default.
            With 0, exactly `max_iter` steps of plain EM are run.
        max_iter: The most steps; 10,000 by default.
        n_init: How many starts to try when `init` is a number. The likeliest fit is kept.
        rng: A NumPy generator or a seed, for the starts.
        covariance_floor: The least variance in any direction, with each column in units of its
            robust spread.
        backend: "cpu", "cuda" or "numpy"; by default the work runs where the data is.

    Example:
        >>> x = np.random.default_rng(0).normal(size=1000) + 10 * (np.arange(1000) < 250)
        >>> print(np.sort(fastot.fit_gmm(x, 2, rng=0).gmm.weights).round(2))
        [0.25 0.75]
    """
    if covariance in ("diag", "spherical", "tied"):
        raise NotImplementedError(f"covariance={covariance!r} is not available yet: use 'full'")
    if covariance != "full":
        raise ValueError(f"covariance must be 'full', not {covariance!r}")
    origin = common_origin(x=x, sample_weight=sample_weight)
    points = Points.from_arrays(
        "x", x, "sample_weight", sample_weight, choose_backend(backend, origin)
    )
    em = Em(
        points,
        DEFAULT_TOL if tol is None else as_positive("tol", tol, or_zero=True),
        DEFAULT_MAX_ITER if max_iter is None else as_count("max_iter", max_iter),
        as_positive("covariance_floor", covariance_floor),
    )
    n_init = as_count("n_init", n_init)
    if isinstance(init, GaussianMixture):
        run = em.run(given_start("init", init, points))
    else:
        k, rng = as_count("init", init), np.random.default_rng(rng)
        points.check_enough_for(k)
        runs = (em.run(starting_mixture(points, k, rng)) for _ in range(n_init))
        run = max(runs, key=lambda run: run.history[-1])
    if em.tol > 0 and not run.converged:
        message = f"EM did not reach tol={em.tol:g} in {em.max_iter} steps: raise max_iter or tol"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    gmm = GaussianMixture._from(run.parameters, origin)
    return GmmFit(gmm, run.history[-1], np.array(run.history), run.converged, len(run.history))
