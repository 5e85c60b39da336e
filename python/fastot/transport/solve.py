"""The public transport calls."""

import math
from functools import partial
from typing import Any, Literal, cast

from fastot.arrays import Array, Origin, as_floats, is_lazy, to_host
from fastot.autodiff.dispatch import tracker
from fastot.backends.interface import Backend, Problem
from fastot.errors import check_finite
from fastot.transport import inputs
from fastot.transport.auto_reg import auto_reg
from fastot.transport.inputs import Options
from fastot.transport.result import Transport
from fastot.transport.running import run, warn_of_misses

Reg = float | Literal["auto"]
Unbalanced = float | tuple[float, float] | None
Init = Transport | tuple[Any, Any] | None


def solve(
    cost: Any,
    a: Any = None,
    b: Any = None,
    *,
    reg: Reg,
    unbalanced: Unbalanced = None,
    normalize: bool = False,
    tol: float | None = None,
    max_iter: int | None = None,
    init: Init = None,
    backend: str | None = None,
    progress: bool = False,
) -> Transport:
    """Entropic optimal transport between two histograms, or between each pair of a batch.

    Minimises ``<P, C> + reg KL(P | a⊗b) + rho_a KL(P 1 | a) + rho_b KL(P' 1 | b)``.

    Args:
        cost: (..., n, m). An entry of ``inf`` forbids that pair. Leading axes are a batch, and
            broadcast with those of the weights.
        a: (..., n) weights of the rows; uniform with mass 1 if omitted.
        b: (..., m) weights of the columns, likewise.
        reg: The blur, in the cost's units; "auto" for 0.05 of the costs' interquartile range; or
            0 for exact, balanced transport.
        unbalanced: None holds both marginals. Otherwise rho, or (rho_a, rho_b), in the cost's
            units; ``inf`` holds that side.
        normalize: Give each side mass 1, as for counts.
        tol: The bound on `marginal_error`: by default 1e-4 in float32 and 1e-6 in float64.
            With 0, exactly `max_iter` steps are run.
        max_iter: The most steps; 10,000 by default. At reg 0, the most pivots; no limit by default.
        init: An earlier result, or its two potentials, to start from.
        backend: "cpu", "cuda" or "numpy"; by default the work runs where the data is.
        progress: Show a tqdm bar.

    Example:
        >>> cost = abs(np.arange(4.0)[:, None] - np.arange(4.0))
        >>> result = fastot.solve(cost, [0.1, 0.2, 0.3, 0.4], [0.4, 0.2, 0.3, 0.1], reg=0.1)
        >>> print(f"{result.value:.4f} {result.value_linear:.4f}")
        0.9303 0.9000
    """
    options = Options(reg, unbalanced, normalize, tol, max_iter, backend, progress)
    return _solve("given", cost, None, a, b, init, options)


def solve_sample(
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
    init: Init = None,
    backend: str | None = None,
    progress: bool = False,
) -> Transport:
    """Entropic optimal transport between two point clouds, or between each pair of a batch.

    Args:
        x: (..., n, d) source points, or (n,) points on a line.
        y: (..., m, d) target points, likewise.
        metric: "sqeuclidean" (the full square), "euclidean", "cityblock" or "cosine".

    The other arguments are those of `solve`.

    Example:
        >>> result = fastot.solve_sample([0, 1, 2], [0.5, 2.5], [0.2, 0.3, 0.5], [0.6, 0.4], reg=1)
        >>> print(f"{result.value:.4f}", result.map().round(2).ravel())
        0.8535 [0.5  0.61 2.03]
    """
    inputs.check_metric(metric)
    options = Options(reg, unbalanced, normalize, tol, max_iter, backend, progress)
    return _solve(metric, x, y, a, b, init, options)


def _solve(metric: str, x: Any, y: Any, a: Any, b: Any, init: Init, options: Options) -> Transport:
    if framework := tracker(x, y, a, b):
        from fastot.autodiff.results import solve_tracked

        result: Transport = solve_tracked(framework, False, metric, x, y, a, b, init, options)
        return result
    if is_lazy(x, y, a, b):
        from fastot.cluster.solve import solve_lazy

        if init is not None:
            raise ValueError("init cannot be used with Dask arrays: leave it out")
        local = partial(_solve, metric, init=None)
        return cast(Transport, solve_lazy(local, False, metric, [x, y, a, b], options))
    problem, backend, origin = inputs.prepare(metric, x, y, a, b, options)
    start = None if init is None else _as_start(init, problem, backend)
    return solve_problem(
        problem, backend, origin, options.tol, options.max_iter, start, options.progress
    )


def solve_problem(
    problem: Problem,
    backend: Backend,
    origin: Origin,
    tol: float | None,
    max_iter: int | None,
    start: Array | None,
    progress: bool,
) -> Transport:
    stopping = inputs.as_stopping(tol, max_iter, problem.dtype, problem.reg)
    solution = backend.new_solution(problem, problem.dtype)
    if math.isnan(problem.reg):
        problem.reg = auto_reg(problem, backend)
    summary = run(problem, backend, stopping, start, solution, progress)
    if summary.missed:
        warn_of_misses(summary, math.prod(problem.batch), stopping, problem.reg, stacklevel=4)
    return Transport(problem, solution, backend, origin)


def _as_start(init: Init, problem: Problem, backend: Backend) -> Array:
    """The column potentials: the first step makes the rows' from them."""
    potentials = init._potentials() if isinstance(init, Transport) else inputs.as_potentials(init)
    starts = [as_floats(f"init[{k}]", potential) for k, potential in enumerate(potentials)]
    inputs.check_start([start.shape for start in starts], (problem.n, problem.m), problem.batch)
    for k, start in enumerate(() if isinstance(init, Transport) else starts):
        check_finite(f"init[{k}]", to_host(start))
    return backend.put(starts[1])
