"""Many distances at once, and exact ones.

No potentials come back, so each library's linear values are checked on a sample of the pairs.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import workloads
from checks import Task, host_costs, sampled_error
from contest import Contest, Entry, finished, place

TOL = 1e-3


class Histograms(NamedTuple):
    sources: np.ndarray
    targets: np.ndarray
    cost: np.ndarray
    reg: float
    library: str = "numpy"

    def error(self, found: Any) -> float:
        def problem_at(place: int) -> tuple:
            a, b = self.sources[place // len(self.targets)], self.targets[place % len(self.targets)]
            return self.cost[np.ix_(a > 0, b > 0)], a[a > 0], b[b > 0]

        return sampled_error(problem_at, self.reg, found, largest=self.cost.max())


def fastot_histograms(task: Histograms) -> Entry:
    import fastot

    sources, targets = (place(array, task.library) for array in task[:2])
    cost = task.cost if task.library == "dask" else place(task.cost, task.library)

    def call() -> Any:
        values = fastot.pairwise(sources, targets, cost=cost, reg=task.reg, tol=TOL).value_linear
        return values.compute() if task.library == "dask" else finished(values, task.library)

    return Entry(call, task.error)


def matrix_products(task: Histograms) -> Entry:
    """Sinkhorn on a block of pairs at a time, in NumPy or PyTorch."""
    if gpu := task.library == "cupy":
        import torch as xp

        xp.set_default_device("cuda")
    else:
        xp = np
    sources, targets, cost = (xp.asarray(array) for array in task[:3])
    height = 128 if gpu else 1 + 50_000 // task.targets.size

    def call() -> Any:
        kernel, values = xp.exp(cost / -task.reg), []
        for start in range(0, len(sources), height):
            a = sources[start : start + height, None]
            v = targets + 0 * a
            for step in range(1, 10_000):
                u = a / (v @ kernel.T)
                columns = u @ kernel
                if step % 4 == 0 and not abs(v * columns - targets).sum(-1).max() > TOL:
                    break
                v = targets / columns
            values.append((u @ (kernel * cost) * v).sum(-1))
        return xp.concatenate(values).cpu().numpy() if gpu else np.concatenate(values)

    return Entry(call, task.error)


def pot_histograms(task: Histograms) -> Iterator[Entry]:
    import ot

    def at_once(dtype: type) -> list[Any]:
        columns, cost = np.ascontiguousarray(task.targets.T, dtype), task.cost.astype(dtype)
        options = {"stopThr": TOL, "numItermax": 100_000}
        return [ot.sinkhorn2(a[a > 0], columns, cost[a > 0], task.reg, **options) for a in task[0]]

    def exactly() -> list[Any]:
        return [
            _by_pot(task.cost[np.ix_(a > 0, b > 0)], a[a > 0], b[b > 0], 0)
            for a in task.sources
            for b in task.targets
        ]

    for call in [partial(at_once, t) for t in (np.float32, np.float64)] if task.reg else [exactly]:
        yield Entry(call, task.error)


def _by_pot(cost: np.ndarray, a: np.ndarray, b: np.ndarray, reg: float) -> float:
    import ot

    if reg == 0:
        return ot.emd2(a, b, cost, numItermax=10**9, check_marginals=False, center_dual=False)
    return ot.sinkhorn2(a, b, cost, reg, stopThr=TOL / len(b) ** 0.5, numItermax=100_000)


def digits(count: int, library: str) -> Any:
    def make(seed: int, scale: float) -> Histograms:
        (rows, cost), rng = workloads.digits(), np.random.default_rng(seed)
        sides = (rows[rng.permutation(len(rows))[: round(count * scale)]] for _ in "st")
        return Histograms(*sides, cost, 0.1, library)

    return make


# Exact transport, with a leading axis for the batch


def exact_entry(task: Task, name: str) -> Entry:
    import ot
    from scipy.optimize import linear_sum_assignment

    import fastot

    (x, y), (a, b), count = task[:2], task.weights(), len(task.x)
    given = [place(array, task.library) for array in task[:4]]

    def cost_of(k: int) -> np.ndarray:
        return x[k] if y is None else ot.dist(x[k], y[k], metric=task.metric)

    def by_fastot() -> Any:
        if y is None:
            return fastot.solve(given[0], *given[2:], reg=0).value
        return fastot.solve_sample(*given, reg=0, metric=task.metric).value

    def by_scipy(cost: np.ndarray) -> float:
        return cost[linear_sum_assignment(cost)].mean(dtype=float)

    def by_sorting(k: int) -> float:
        return ot.emd2_1d(x[k, :, 0], y[k, :, 0], a[k], b[k], metric=task.metric, dense=False)

    def problem_at(k: int) -> tuple:
        return x[k] if y is None else host_costs(x[k], y[k], task.metric), a[k], b[k]

    calls = {
        "fastot": by_fastot,
        "POT": lambda: [_by_pot(cost_of(k), a[k], b[k], 0) for k in range(count)],
        "POT sorting": lambda: [by_sorting(k) for k in range(count)],
        "SciPy": lambda: [by_scipy(cost_of(k)) for k in range(count)],
    }
    return Entry(calls[name], partial(sampled_error, problem_at, 0))


def exact(make: Any, peers: list[str], target: float | None, tolerance: float = 1e-9) -> Contest:
    contenders = {name: partial(exact_entry, name=name) for name in ("fastot", *peers)}
    return Contest(make, contenders, tolerance, target)


def exact_batch(seed: int, scale: float) -> Task:
    cost, a, b = workloads.batch(seed, round(5000 * scale), 30, 30, dtype=np.float64)
    return Task(cost, None, a, b, 0, 0)


def assignment(seed: int, scale: float, n: int, kind: str) -> Task:
    n = round(n * scale)
    if kind == "random":
        cost = np.random.default_rng(seed).random((n, n))
    else:
        cost = workloads.sqdist(*workloads.clouds(seed, n, n, 3, np.float64))
    return Task(cost[None], None, None, None, 0, 0)


# Lists of clouds, each source against one target


def clouds_entry(task: list, name: str, reg: float, metric: str) -> Entry:
    import ot
    from scipy.spatial.distance import cdist

    import fastot

    def one_by_pot(x: np.ndarray, y: np.ndarray) -> float:
        cost = (cdist if name == "POT with cdist" else ot.dist)(x, y, metric=metric)
        a, b = (np.full(len(cloud), 1 / len(cloud), cost.dtype) for cloud in (x, y))
        return _by_pot(cost, a, b, reg)

    def call() -> Any:
        if name != "fastot":
            return list(map(one_by_pot, *task))
        options = {"reg": reg, "metric": metric, "tol": TOL}
        return fastot.pairwise_sample(*task, paired=True, **options).value_linear

    def problem_at(k: int) -> tuple:
        return cdist(task[0][k], task[1][k], metric), None, None

    return Entry(call, partial(sampled_error, problem_at, reg))


def paired_clouds(make: Any, reg: float, metric: str, target: float | None = None) -> Contest:
    names = ("fastot", "POT", "POT with cdist")
    contenders = {name: partial(clouds_entry, name=name, reg=reg, metric=metric) for name in names}
    return Contest(make, contenders, TOL if reg else 1e-6, target)


def words(seed: int, scale: float) -> list:
    return [workloads.documents([seed, k], round(50_000 * scale)) for k in (0, 1)]


HISTOGRAMS = {"fastot": fastot_histograms, "products": matrix_products, "POT": pot_histograms}

CPU = {
    "digits": Contest(digits(400, "numpy"), HISTOGRAMS, TOL, target_ratio=5),
    "exact": exact(exact_batch, ["POT"], 8),
    **{
        f"exact_{kind}{n}": exact(partial(assignment, n=n, kind=kind), ["POT", "SciPy"], 2)
        for n in (128, 1000, 3000)
        for kind in ("clouds", "random")
    },
    "words": paired_clouds(words, 0.02, "euclidean", 10),
    "words_exact": paired_clouds(words, 0, "euclidean", 10),
}

_ON_A_GPU = {"fastot": fastot_histograms, "products": matrix_products}
GPU = {"digits": Contest(digits(1797, "cupy"), _ON_A_GPU, TOL, target_ms=45)}
