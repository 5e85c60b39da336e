"""Fitting a coupled pair of mixtures by penalised EM (Delon and Desolneux 2020, section 6.2)."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from fastot.arrays import HOST, Array, common_origin
from fastot.backends import CPU, choose_backend
from fastot.blas import single_threaded_blas
from fastot.errors import ConvergenceWarning, as_count, as_positive
from fastot.mixture import outliers
from fastot.mixture.covariance import CovarianceRule
from fastot.mixture.em import DEFAULT_MAX_ITER, DEFAULT_TOL, ROUGH_TOL, Em
from fastot.mixture.fit import given_start
from fastot.mixture.model import GaussianMixture
from fastot.mixture.pair_adam import Adam
from fastot.mixture.pair_auto import fit_by_newton_steps
from fastot.mixture.pair_penalty import PairRun, Penalty
from fastot.mixture.parameters import Parameters, in_full
from fastot.mixture.points import Points
from fastot.mixture.transport import MixtureTransport, problem_between, solve_gmm
from fastot.progress import step_counter
from fastot.storage import Stored
from fastot.transport.auto_reg import auto_reg
from fastot.transport.inputs import as_penalties, as_reg
from fastot.transport.solve import Reg, Unbalanced

_ADAM_MAX_ITER = 1000


def _no_outliers() -> tuple[Array, Array]:
    return np.empty(0, np.int64), np.empty(0, np.int64)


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
        outliers: The rows of `x0` and of `x1` that were left out, as in `GmmFit`. `history` does
            not count them, and `objective` does.

    Example:
        >>> fit = fastot.fit_gmm_pair([1, 2, 3], [5, 6, 7], 1, reg=0, weight_transport=0)
        >>> print(f"{fit.transport.value:.2f}")
        16.00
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
    outliers: tuple[Array, Array] = field(default_factory=_no_outliers)

    def __repr__(self) -> str:
        return (
            f"PairFit(objective={self.objective:.6g}, transport={self.transport}, "
            f"converged={self.converged}, n_iter={self.n_iter})"
        )

    def _restore(self, **state: Any) -> None:
        # Format 1 left no rows out.
        super()._restore(**{"outliers": _no_outliers(), **state})


@dataclass
class _Fitter:
    """It keeps what any start has settled: an "auto" reg, and the rows that are left out."""

    clouds: list[Points]
    variance: float  # Of the pooled points.
    penalty: Penalty
    adam: Adam | None
    lock_gmm1: bool
    tol: float
    max_iter: int
    on_step: Callable[[], object]

    def run(self, starts: list[Parameters]) -> PairRun:
        if math.isnan(self.penalty.reg):
            first, second = (GaussianMixture._from(start, HOST) for start in starts)
            reg = auto_reg(problem_between(first, second, "auto", None, CPU), CPU, self.variance)
            self.penalty = self.penalty._replace(reg=reg)
        fit = self.adam.fit if self.adam else fit_by_newton_steps
        options = self.lock_gmm1, self.tol, self.max_iter, self.on_step
        return fit(self.clouds, starts, self.penalty, *options)

    def run_from_scratch(self, components: int, rng: np.random.Generator) -> PairRun:
        chances = 2
        for _ in range(outliers.MOST_ROUNDS):
            run = self.run(self._refined(self._shared_start(components, rng)))
            sides = (
                list(zip(self.clouds, run.mixtures, run.masses, strict=True)) if self.tol else []
            )
            found = [outliers.without_captors(*side) for side in sides]
            if any(spare for _, spare in found):
                self.clouds = [points for points, _ in found]
            elif chances and any(_has_collapsed(*side) for side in sides):
                chances -= 1
            else:
                break
        return run

    def _shared_start(self, components: int, rng: np.random.Generator) -> Parameters:
        first, second = self.clouds
        points = second if self.lock_gmm1 else first.pooled_with(second)
        # A locked mixture is part of the answer, and any other is only a start.
        tol = DEFAULT_TOL if self.lock_gmm1 else ROUGH_TOL
        run = Em(points, CovarianceRule(points.spread), tol).run_from_scratch(components, rng)
        kept = run.points.clouds
        first = first if self.lock_gmm1 else first.with_clouds(kept[:1])
        self.clouds = [first, second.with_clouds(kept[-1:])]
        return run.parameters

    def _refined(self, start: Parameters) -> list[Parameters]:
        """On large clouds, most of the way is first gone on samples."""
        samples = [points.thinned(len(start.weights)) or points for points in self.clouds]
        if self.adam or self.tol == 0 or samples == self.clouds:
            return [start, start]
        rough = replace(self, clouds=samples, tol=max(self.tol, ROUGH_TOL), on_step=lambda: None)
        mixtures = rough.run([start, start]).mixtures
        self.penalty = rough.penalty
        return mixtures

    def objective(self, run: PairRun, clouds: list[Points]) -> float:
        sides = zip(clouds, run.mixtures, strict=True)
        likelihood = sum(points.log_likelihood(mixture.components()) for points, mixture in sides)
        return likelihood - self.penalty.weight * run.history[-1][2]


def _has_collapsed(points: Points, mixture: Parameters, mass: Array) -> bool:
    """A component that is heavy for its partners' sake may well hold a stray point."""
    return any(mixture.weights[k] < 2 * mass[k] for k in outliers.collapsed(points, mass))


def _given_starts(init: Any, clouds: list[Points]) -> list[Parameters]:
    mixtures = (init, init) if isinstance(init, GaussianMixture) else init
    if len(mixtures) != 2 or not all(isinstance(gmm, GaussianMixture) for gmm in mixtures):
        raise TypeError("init must be a number of components, a GaussianMixture, or two of them")
    for gmm in mixtures:
        gmm._require_density()
    starts = [given_start(f"init[{side}]", mixtures[side], clouds[side]) for side in (0, 1)]
    return [start._replace(covariances=in_full(start.covariances)) for start in starts]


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
    progress: bool = False,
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
        method: "auto" does not depend on units, never lowers the objective, and needs no settings.
            "adam" is OTT-JAX's recurrence. It moves a mean by about `learning_rate` a step at
            most, so it needs points with a spread of about 1.
        m_steps: For "adam" only: its steps in each M-step; 50 by default.
        learning_rate: For "adam" only; 1e-3 by default. Unless `tol` is 0, it is halved for a
            while after an EM step that lowers the objective.
        tol: The bound on the objective's estimated remaining gain; 1e-6 by default. With 0,
            exactly `max_iter` EM steps are run.
        max_iter: The most EM steps; by default 10,000, or 1,000 for "adam".
        n_init: How many starts to try when `init` is a number. The best objective is kept.
        rng: A NumPy generator or a seed, for the starts.
        backend: "cpu", "cuda" or "numpy"; by default the work runs where the data is.
        progress: Show a tqdm bar.

    Example:
        >>> x0 = np.random.default_rng(0).normal(size=(1000, 2))
        >>> fit = fastot.fit_gmm_pair(x0, x0 + 1, 1, reg=0.1, weight_transport=0.01)
        >>> print(f"{fit.transport.value:.1f}")
        1.9
    """
    if method not in ("auto", "adam"):
        raise ValueError(f"method must be 'auto' or 'adam', not {method!r}")
    origin = common_origin(
        x0=x0, x1=x1, sample_weight0=sample_weight0, sample_weight1=sample_weight1
    )
    engine = choose_backend(backend, origin)
    clouds = [
        Points.from_arrays("x0", x0, "sample_weight0", sample_weight0, engine),
        Points.from_arrays("x1", x1, "sample_weight1", sample_weight1, engine),
    ]
    pooled = clouds[0].pooled_with(clouds[1])
    adam = Adam(
        50 if m_steps is None else as_count("m_steps", m_steps),
        1e-3 if learning_rate is None else as_positive("learning_rate", learning_rate),
    )
    tol = DEFAULT_TOL if tol is None else as_positive("tol", tol, or_zero=True)
    most = _ADAM_MAX_ITER if method == "adam" else DEFAULT_MAX_ITER
    max_iter = most if max_iter is None else as_count("max_iter", max_iter)
    if isinstance(weight_transport, str) and weight_transport == "auto":
        weight = 1 / pooled.total_variance
    else:
        weight = as_positive("weight_transport", weight_transport, or_zero=True)
    number, n_init = as_reg(reg), as_count("n_init", n_init)
    penalty = Penalty(weight, number, *as_penalties(unbalanced, number))
    with single_threaded_blas(), step_counter(progress) as on_step:
        options = adam if method == "adam" else None, bool(lock_gmm1), tol, max_iter, on_step
        fitter = _Fitter(clouds, pooled.total_variance, penalty, *options)
        if isinstance(init, (GaussianMixture, tuple, list)):
            runs = [fitter.run(_given_starts(init, clouds))]
        else:
            components, rng = as_count("init", init), np.random.default_rng(rng)
            for cloud in clouds:
                cloud.check_enough_for(components)
            runs = [fitter.run_from_scratch(components, rng) for _ in range(n_init)]
    left_out = fitter.clouds[0].clouds[0].left_out, fitter.clouds[1].clouds[0].left_out
    if any(map(len, left_out)):
        run = max(runs, key=lambda run: fitter.objective(run, fitter.clouds))
        objective = fitter.objective(run, clouds)
    else:
        run = max(runs, key=lambda run: run.history[-1][3])
        objective = run.history[-1][3]
    if tol > 0 and not run.converged:
        remedy = "learning_rate, or use method='auto'" if method == "adam" else "tol"
        remedy = f"raise max_iter or {remedy}"
        if method == "auto" and len(run.history) < max_iter:
            remedy = "no step gains, as when components have too few points; ask for fewer"

        warnings.warn(
            f"the pair fit did not reach tol={tol:g} in {len(run.history)} EM steps: {remedy}",
            ConvergenceWarning,
            stacklevel=2,
        )
    gmm0, gmm1 = (GaussianMixture._from(parameters, origin) for parameters in run.mixtures)
    number, rhos = fitter.penalty.reg, penalty.rhos
    coupling = solve_gmm(gmm0, gmm1, reg=number, unbalanced=rhos, backend=engine.on_host().name)
    summary = objective, np.array(run.history), run.converged, len(run.history)
    return PairFit(gmm0, gmm1, coupling, *summary, number, weight, left_out)
