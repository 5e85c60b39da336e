"""Fitting a coupled pair of mixtures by penalised EM (Delon and Desolneux 2020, section 6.2)."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from fastot.arrays import HOST, Array, Origin, common_origin
from fastot.backends import choose_backend
from fastot.errors import ConvergenceWarning, as_count, as_positive
from fastot.mixture.em import DEFAULT_FLOOR, DEFAULT_TOL, Em, given_start
from fastot.mixture.model import GaussianMixture
from fastot.mixture.pair_objective import PairObjective, Penalty, stack_statistics
from fastot.mixture.parameters import Parameters, Statistics
from fastot.mixture.points import Points
from fastot.mixture.start import starting_mixture
from fastot.mixture.transport import MixtureTransport, solve_gmm
from fastot.storage import Stored
from fastot.transport.inputs import as_penalties, as_reg
from fastot.transport.solve import Reg, Unbalanced

_DEFAULT_MAX_ITER = 1000
_WINDOW = 5


@dataclass(frozen=True, repr=False, eq=False)
class PairFit(Stored):
    """A fitted pair of mixtures.

    Attributes:
        gmm0: The mixture of `x0`.
        gmm1: The mixture of `x1`.
        transport: Their coupling, as from `solve_gmm`.
        objective: The two mean log-likelihoods, minus `weight_transport` times `transport.value`.
        history: (n_iter, 4): Q0, Q1, the transport value and the objective after each EM step.
        converged: Whether the objective's estimated remaining gain fell below `tol`.
        n_iter: The EM steps taken.
        reg: The `reg` that was used.
        weight_transport: The `weight_transport` that was used.
    """

    gmm0: GaussianMixture
    gmm1: GaussianMixture
    transport: MixtureTransport
    objective: float
    history: Array
    converged: bool
    n_iter: int
    reg: float
    weight_transport: float

    def __repr__(self) -> str:
        return (
            f"PairFit(objective={self.objective:.6g}, transport={self.transport}, "
            f"converged={self.converged}, n_iter={self.n_iter})"
        )


class _Adam(NamedTuple):
    steps: int
    learning_rate: float

    def climb(
        self, objective: PairObjective, table: Array, statistics: Statistics, least: Array
    ) -> Array:
        """One M-step, from a fresh state."""
        mean, square = np.zeros_like(table), np.zeros_like(table)
        for step in range(1, self.steps + 1):
            gradient = objective.gradient(table, statistics)
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            rate = self.learning_rate / (1 - 0.9**step)
            table = table + rate * mean / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
            np.maximum(table, least, out=table)
        return table


def _remaining_gain(objectives: list[float]) -> float:
    """The recent swing, and the geometric series that the last two windows' gains begin."""
    if len(objectives) <= 2 * _WINDOW:
        return math.inf
    first, second, third = objectives[-2 * _WINDOW - 1 :: _WINDOW]
    earlier, later = second - first, third - second
    swing = max(objectives[-2 * _WINDOW :]) - min(objectives[-2 * _WINDOW :])
    if later <= 0:
        return swing
    return swing + later * later / (earlier - later) if later < earlier else math.inf


class _Fitter(NamedTuple):
    clouds: tuple[Points, Points]
    adam: _Adam
    lock_gmm1: bool
    tol: float
    max_iter: int
    origin: Origin

    def run(self, starts: list[Parameters], penalty: Penalty) -> PairFit:
        host = self.clouds[0].backend.on_host()
        sizes = len(starts[0].weights), len(starts[1].weights)
        objective = PairObjective(sizes, self.clouds[0].d, penalty, host)
        if self.lock_gmm1:
            objective.free[objective.sides[1]] = 0
        table = objective.pack(*starts)
        floors = [math.sqrt(DEFAULT_FLOOR) * cloud.spread for cloud in self.clouds]
        least = objective.lower_bounds(table, floors)
        adam, pair = self.adam, objective.unpack(table)
        sides = [
            cloud.statistics(objective.components(pair, s)) for s, cloud in enumerate(self.clouds)
        ]
        history: list[tuple[float, ...]] = []
        objectives: list[float] = []
        converged = False
        while len(history) < self.max_iter and not converged:
            statistics = stack_statistics(*sides)
            table = adam.climb(objective, table, statistics, least)
            pair = objective.unpack(table)
            q0, q1, transport = objective.terms(pair, statistics)
            for side in (0,) if self.lock_gmm1 else (0, 1):
                cloud, components = self.clouds[side], objective.components(pair, side)
                if len(history) + 1 < self.max_iter:
                    sides[side] = cloud.statistics(components)
                else:
                    sides[side] = sides[side]._replace(
                        log_likelihood=cloud.log_likelihood(components)
                    )
            objectives.append(
                sum(side.log_likelihood for side in sides) - penalty.weight * transport
            )
            history.append((q0, q1, transport, objectives[-1]))
            if self.tol > 0 and len(objectives) > 1:
                # At a fixed rate Adam would circle the optimum for ever.
                rate = adam.learning_rate * (0.5 if objectives[-1] < objectives[-2] else 1.05)
                adam = adam._replace(learning_rate=min(rate, self.adam.learning_rate))
            # In large units the means creep too slowly for the objective to show it.
            converged = (
                _remaining_gain(objectives) < self.tol
                and objective.gain_in_means(table, stack_statistics(*sides)) < 100 * self.tol
            )
        fitted = (
            objective.parameters(pair, 0),
            starts[1] if self.lock_gmm1 else objective.parameters(pair, 1),
        )
        gmm0, gmm1 = (GaussianMixture._from(parameters, self.origin) for parameters in fitted)
        coupling = solve_gmm(gmm0, gmm1, reg=penalty.reg, unbalanced=penalty[2:], backend=host.name)
        summary = (
            objectives[-1],
            np.array(history),
            converged and objective.all_converged,
            len(history),
        )
        return PairFit(gmm0, gmm1, coupling, *summary, penalty.reg, penalty.weight)


def _starts(
    init: Any, clouds: tuple[Points, Points], lock_gmm1: bool, n_init: int, rng: Any
) -> list[list[Parameters]]:
    if isinstance(init, GaussianMixture):
        init = init, init
    if isinstance(init, (tuple, list)):
        if len(init) != 2 or not all(isinstance(gmm, GaussianMixture) for gmm in init):
            raise TypeError(
                "init must be a number of components, a GaussianMixture, or two of them"
            )
        for gmm in init:
            gmm._require_density()
        return [[given_start(f"init[{side}]", init[side], clouds[side]) for side in (0, 1)]]
    k, rng = as_count("init", init), np.random.default_rng(rng)
    for cloud in clouds:
        cloud.check_enough_for(k)
    points = clouds[1] if lock_gmm1 else clouds[0].pooled_with(clouds[1])
    return [
        [Em(points).run(starting_mixture(points, k, rng)).parameters] * 2 for _ in range(n_init)
    ]


def fit_gmm_pair(
    x0: Any,
    x1: Any,
    init: int | GaussianMixture | tuple[GaussianMixture, GaussianMixture],
    *,
    reg: Reg,
    weight_transport: float | Literal["auto"] = "auto",
    unbalanced: Unbalanced = None,
    lock_gmm1: bool = False,
    sample_weight0: Any = None,
    sample_weight1: Any = None,
    method: str = "auto",
    m_steps: int | None = None,
    learning_rate: float | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    n_init: int = 1,
    rng: Any = None,
    backend: str | None = None,
) -> PairFit:
    """Fit a mixture to each of two clouds, with a penalty on the transport between them.

    Args:
        x0: (n0, d) points.
        x1: (n1, d) points.
        init: The number of components, a mixture for both sides, or the two mixtures. From a
            number, both sides start from one fit to the pooled points (with `lock_gmm1`, to `x1`).
        reg: As in `solve_gmm`. "auto" is fixed at the start.
        weight_transport: The penalty's weight. "auto" is 1 over the pooled points' total variance.
        unbalanced: As in `solve_gmm`; it lets components change their share between the sides.
        lock_gmm1: Keep the second mixture as it starts.
        sample_weight0: (n0,) weights of the points.
        sample_weight1: (n1,) weights of the points.
        method: "adam" is OTT-JAX's recurrence, and so far must be named. It moves a mean by about
            `learning_rate` a step at most, so scale the points to a spread of about 1.
        m_steps: Adam's steps in each M-step; 50 by default.
        learning_rate: Adam's; 1e-3 by default. Unless `tol` is 0, it is halved for a while
            after an EM step that lowers the objective.
        tol: The bound on the objective's estimated remaining gain; 1e-6 by default. With 0,
            exactly `max_iter` EM steps are run.
        max_iter: The most EM steps; 1,000 by default.
        n_init: How many starts to try when `init` is a number. The best objective is kept.
        rng: A NumPy generator or a seed, for the starts.
        backend: "cpu", "cuda" or "numpy"; by default the work runs where the data is.

    Example:
        >>> x0 = np.random.default_rng(0).normal(size=(1000, 2))
        >>> fit = fastot.fit_gmm_pair(x0, x0 + 1, 1, reg=0.1, weight_transport=0.01, method="adam")
        >>> print(f"{fit.transport.value:.1f}")
        1.9
    """
    if method == "auto":
        raise NotImplementedError("method='auto' is not available yet: pass method='adam'")
    if method != "adam":
        raise ValueError(f"method must be 'adam', not {method!r}")
    origin = common_origin(
        x0=x0, x1=x1, sample_weight0=sample_weight0, sample_weight1=sample_weight1
    )
    engine = choose_backend(backend, origin)
    clouds = (
        Points.from_arrays("x0", x0, "sample_weight0", sample_weight0, engine),
        Points.from_arrays("x1", x1, "sample_weight1", sample_weight1, engine),
    )
    pooled = clouds[0].pooled_with(clouds[1])
    adam = _Adam(
        50 if m_steps is None else as_count("m_steps", m_steps),
        1e-3 if learning_rate is None else as_positive("learning_rate", learning_rate),
    )
    tol = DEFAULT_TOL if tol is None else as_positive("tol", tol, or_zero=True)
    max_iter = _DEFAULT_MAX_ITER if max_iter is None else as_count("max_iter", max_iter)
    if isinstance(weight_transport, str) and weight_transport == "auto":
        weight = 1 / pooled.total_variance
    else:
        weight = as_positive("weight_transport", weight_transport, or_zero=True)
    penalty = Penalty(weight, as_reg(reg), *as_penalties(unbalanced, as_reg(reg)))
    starts = _starts(init, clouds, lock_gmm1, as_count("n_init", n_init), rng)
    if math.isnan(penalty.reg):
        first = [GaussianMixture._from(start, HOST) for start in starts[0]]
        penalty = penalty._replace(reg=solve_gmm(*first, reg="auto").reg)
    fitter = _Fitter(clouds, adam, lock_gmm1, tol, max_iter, origin)
    fit = max((fitter.run(start, penalty) for start in starts), key=lambda fit: fit.objective)
    if tol > 0 and not fit.converged:
        warnings.warn(
            f"the pair fit did not reach tol={tol:g} in {fit.n_iter} EM steps: "
            "raise max_iter or learning_rate, or scale the points to a spread of about 1",
            ConvergenceWarning,
            stacklevel=2,
        )
    return fit
