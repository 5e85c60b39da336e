"""Distances between many histograms or clouds."""

import dataclasses
import math
from typing import Any, NoReturn

import numpy as np

from fastot.arrays import FLOAT32, FLOAT64, Origin, by_name, common_origin, to_host
from fastot.autodiff.dispatch import tracker
from fastot.backends.interface import Backend, Status, Stopping, Summary
from fastot.backends.pairs import Measures, Pairing, PairResults, Pairs
from fastot.memory import check_fits
from fastot.progress import Progress, after, progress_bar
from fastot.transport import inputs, measures
from fastot.transport.auto_reg import auto_reg_of_pairs
from fastot.transport.distances import Distances
from fastot.transport.running import check_exact_fits, merged, warn_of_misses
from fastot.transport.solve import Reg, Unbalanced


def pairwise(
    sources: Any,
    targets: Any = None,
    *,
    reg: Reg,
    cost: Any = None,
    points: Any = None,
    metric: str = "sqeuclidean",
    debias: bool = False,
    paired: bool = False,
    unbalanced: Unbalanced = None,
    normalize: bool = False,
    tol: float | None = None,
    max_iter: int | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Distances:
    """Transport values between every source histogram and every target.

    Args:
        sources: (S, n) histograms in rows, dense or SciPy sparse. One may be given as (n,).
        targets: (T, m) histograms. If omitted, the sources are compared with each other, each
            pair once where the problem is symmetric.
        cost: (n, m) between the bins. Give either this or `points`.
        points: (n, d), or (n,) on a line: where the bins are. The work follows each pair's
            nonzeros, so there may be very many.
        metric: Between `points`, as in `solve_sample`.
        debias: Give the Sinkhorn divergence, which is 0 between equal histograms.
        paired: Compare only each source with the target of the same number.

    The other arguments are those of `solve`. The result's arrays are (S, T), or (S,) if `paired`.

    Example:
        >>> rows = [[1, 0, 0], [0, 1, 0], [0, 0.5, 0.5]]
        >>> print(fastot.pairwise(rows, points=[0, 1, 2], metric="euclidean", reg=0).value)
        [[0.  1.  1.5]
         [1.  0.  0.5]
         [1.5 0.5 0. ]]
    """
    if (cost is None) == (points is None):
        raise TypeError("pass either cost, the matrix between the bins, or points, where they are")
    if framework := tracker(sources, targets, cost, points):
        from fastot.autodiff.pairwise import pairwise_tracked

        inputs.check_metric(metric)
        bins = (points, metric) if cost is None else (cost, "given")
        keywords = inputs.Options(reg, unbalanced, normalize, tol, max_iter, backend, progress)
        return pairwise_tracked(
            framework, {"sources": sources, "targets": targets}, *bins, debias, paired, keywords
        )
    origin = common_origin(cost=cost, points=points, sources=sources, targets=targets)
    engine = inputs.backend_for(backend, origin, reg)
    inputs.check_metric(metric)
    if cost is None:
        points = inputs.as_cloud("points", points, engine)
    else:
        cost, metric = inputs.as_cost(cost, engine), "given"
    first = measures.as_histograms("sources", sources, points, engine)
    second = (
        first if targets is None else measures.as_histograms("targets", targets, points, engine)
    )
    widths = first.width, second.width
    if cost is None:
        if points.ndim != 2 or widths != (len(points),) * 2:
            raise ValueError(
                f"points has shape {points.shape}, but must have a row for each bin, "
                f"and the sources have {widths[0]} bins and the targets {widths[1]}"
            )
        measures.check_bins(points, engine)
    elif cost.shape != widths:
        raise ValueError(f"cost has shape {cost.shape}, but the histograms' bins need {widths}")
    elif debias and widths[0] != widths[1]:
        raise ValueError(f"debias needs a square cost, between one set of bins; not {cost.shape}")
    d, dtype = (points.shape[1], points.dtype) if cost is None else (0, cost.dtype)
    options = _options(reg, unbalanced, debias, normalize)
    pairs = Pairs(first, second, _pairing(first, second, paired), metric, cost, d, dtype, *options)
    tolerance = measures.mass_tolerance(sources, targets)
    return _solve(pairs, engine, origin, tolerance, debias, tol, max_iter, progress)


def pairwise_sample(
    sources: Any,
    targets: Any = None,
    *,
    reg: Reg,
    source_weights: Any = None,
    target_weights: Any = None,
    metric: str = "sqeuclidean",
    debias: bool = False,
    paired: bool = False,
    unbalanced: Unbalanced = None,
    normalize: bool = False,
    tol: float | None = None,
    max_iter: int | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Distances:
    """Transport values between every source cloud and every target.

    Args:
        sources: A list of S clouds (n, d) of any sizes n, or one array (S, n, d).
        targets: T clouds, likewise. If omitted, the sources are compared with each other.
        source_weights: A list of S vectors (n,), or one array (S, n); uniform if omitted.
        target_weights: Likewise.

    The other arguments are those of `pairwise`.

    Example:
        >>> clouds = [[[0, 0]], [[0, 1], [0, 3]], [[4, 0], [4, 0], [4, 0]]]
        >>> print(fastot.pairwise_sample(clouds[:1], clouds, metric="euclidean", reg=0).value)
        [[0. 2. 4.]]
    """
    if targets is None and target_weights is not None:
        raise TypeError("target_weights needs targets: without them, source_weights serves both")
    inputs.check_metric(metric)
    given = {
        "sources": measures.as_items("sources", () if sources is None else sources, 3),
        "source_weights": measures.as_items("source_weights", source_weights, 2),
        "targets": measures.as_items("targets", targets, 3),
        "target_weights": measures.as_items("target_weights", target_weights, 2),
    }
    named = by_name(**given)
    if framework := tracker(*named.values()):
        from fastot.autodiff.pairwise import pairwise_sample_tracked

        keywords = inputs.Options(reg, unbalanced, normalize, tol, max_iter, backend, progress)
        return pairwise_sample_tracked(framework, given, metric, debias, paired, keywords)
    origin = common_origin(**named)
    engine = inputs.backend_for(backend, origin, reg)
    x, a, y, b = given.values()
    first = measures.as_clouds("sources", x, a, engine)
    second = first if y is None else measures.as_clouds("targets", y, b, engine)
    sides = [side.points for side in (first, second) if side.count]
    if len(dimensions := {points[0].shape[1] for points in sides}) > 1:
        raise ValueError(
            f"sources[0] has shape {sides[0][0].shape} and targets[0] has shape "
            f"{sides[1][0].shape}: their points must have the same dimension"
        )
    dtype = FLOAT32 if first.single and second.single else FLOAT64
    options = max(dimensions, default=1), dtype, *_options(reg, unbalanced, debias, normalize)
    pairs = Pairs(first, second, _pairing(first, second, paired), metric, None, *options)
    tolerance = measures.mass_tolerance(a, b)
    return _solve(pairs, engine, origin, tolerance, debias, tol, max_iter, progress)


def _options(
    reg: Reg, unbalanced: Unbalanced, debias: bool, normalize: bool
) -> tuple[float, float, float, bool]:
    number = inputs.as_reg(reg)
    rhos = inputs.as_penalties(unbalanced, number)
    if debias:
        inputs.check_one_penalty(*rhos)
    return number, *rhos, bool(normalize)


def _pairing(sources: Measures, targets: Measures, paired: bool) -> Pairing:
    if not paired:
        return Pairing.ALL
    if sources is targets:
        raise TypeError("paired=True needs targets, one for each source")
    if sources.count != targets.count:
        raise ValueError(
            f"paired=True needs a target for each source, but there are {sources.count} sources "
            f"and {targets.count} targets"
        )
    return Pairing.PAIRED


def _solve(
    pairs: Pairs,
    backend: Backend,
    origin: Origin,
    mass_tolerance: float,
    debias: bool,
    tol: float | None,
    max_iter: int | None,
    progress: bool,
) -> Distances:
    stopping = inputs.as_stopping(tol, max_iter, pairs.dtype, pairs.reg)
    out = _new_results(pairs.shape, pairs.dtype, backend)
    sides = [pairs.sources] if pairs.same else [pairs.sources, pairs.targets]
    cost = None if pairs.cost is None else to_host(pairs.cost)
    if cost is not None:
        measures.check_cost(cost)
    for side in sides:
        measures.check(side, pairs.metric, pairs.d, backend)
    measures.check_masses(pairs, mass_tolerance)
    if pairs.same and pairs.rho_a == pairs.rho_b and (cost is None or measures.is_symmetric(cost)):
        pairs.pairing = Pairing.TRIANGLE
    if pairs.reg == 0:
        pairs.rests_at_zero = cost is None or measures.rests_at_zero(cost)
        check_exact_fits(pairs.sources.largest, pairs.targets.largest, backend)
    if math.isnan(pairs.reg):
        pairs.reg = auto_reg_of_pairs(pairs, backend)

    debias = debias and pairs.count > 0 and not (pairs.reg == 0 and pairs.rests_at_zero)
    own = [
        dataclasses.replace(pairs, sources=side, targets=side, pairing=Pairing.PAIRED)
        for side in (sides if debias else [])
    ]
    total, done, summaries = sum(part.count for part in (*own, pairs)), 0, []
    with progress_bar(progress, total, "pair") as show:
        for part in (*own, pairs):
            results = out if part is pairs else _new_results(part.shape, FLOAT64, backend)
            summaries.append(_run(part, backend, stopping, results, after(done, show)))
            if part is not pairs:
                part.sources.own = results
            done += part.count
            if show:
                show(done)
    warn_of_misses(merged(summaries), total, stopping, pairs.reg, stacklevel=3)
    return Distances(out, pairs.reg, origin)


def _new_results(shape: tuple[int, ...], dtype: np.dtype[Any], backend: Backend) -> PairResults:
    remedy = "pass the sources in parts"
    check_fits("the result", shape, 3 * dtype.itemsize + 5, backend.capacity(), remedy)
    return PairResults(*(backend.empty(shape, t) for t in (dtype, dtype, dtype, np.int32, bool)))


def _run(
    pairs: Pairs, backend: Backend, stopping: Stopping, out: PairResults, show: Progress | None
) -> Summary:
    if not pairs.count:
        return Summary()
    for side in (pairs.sources, pairs.targets):
        is_paired = pairs.pairing == Pairing.PAIRED
        sizes = pairs.sources.sizes * pairs.targets.sizes if is_paired else side.sizes
        # To within a factor of two, which is all that the threads need, and a radix sort.
        side.order = np.argsort(-np.frexp(sizes)[1].astype(np.int8), kind="stable")
    summary = backend.solve_pairs(pairs, stopping, out, show)
    if summary.status:
        _refuse(pairs, summary)
    return summary


def _refuse(pairs: Pairs, summary: Summary) -> NoReturn:
    source, target = pairs.at(summary.failed_problem)
    names = f"{pairs.sources.name}[{source}] and {pairs.targets.name}[{target}]"
    if summary.status == Status.INFEASIBLE:
        raise ValueError(
            f"between {names}, the forbidden (infinite) pairs leave mass with nowhere to go: "
            "make some of those costs finite, or set unbalanced"
        )
    raise ValueError(f"the costs between {names} overflow: scale them down")
