"""Many distances at once, and exact ones.

No potentials come back, so each library's linear values are checked against a tight float64 solve,
on a fixed sample of the pairs. The error is relative to the largest cost.
"""

import warnings
from functools import partial
from typing import Any

import numpy as np

import workloads
from contest import Contest, Entry, finished, place

TOL = 1e-3


def tight_linear_value(cost: np.ndarray, a: Any, b: Any, reg: float) -> float:
    import ot

    cost = np.float64(cost)
    a, b = (
        np.full(k, 1 / k) if w is None else np.float64(w) / w.sum(dtype=float)
        for w, k in zip((a, b), cost.shape, strict=True)
    )
    if reg == 0:
        return ot.emd2(a, b, cost, numItermax=10**9)
    cost, a, b = cost[np.ix_(a > 0, b > 0)], a[a > 0], b[b > 0]
    return ot.sinkhorn2(a, b, cost, reg, stopThr=1e-10, numItermax=100_000)


def sampled_error(problem_at: Any, reg: float, found: Any) -> float:
    """`problem_at(place)` gives the cost and the weights at a place in the flattened values."""
    found = np.ravel(found.get() if hasattr(found, "get") else found)
    errors = []
    for k in np.random.default_rng(0).permutation(len(found))[:300]:
        cost, a, b = problem_at(k)
        errors.append(abs(found[k] - tight_linear_value(cost, a, b, reg)) / cost.max())
    return max(errors)


# Digits


def digits(seed: int, scale: float, count: int) -> tuple:
    rows, cost = workloads.digits()
    rng = np.random.default_rng(seed)
    return *(rows[rng.permutation(len(rows))[: round(count * scale)]] for _ in "st"), cost


def digits_error(task: tuple, found: Any) -> float:
    sources, targets, cost = task
    return sampled_error(
        lambda k: (cost, sources[k // len(targets)], targets[k % len(targets)]), 0.1, found
    )


def fastot_digits(task: tuple, gpu: bool) -> Entry:
    import fastot

    sources, targets, cost = (place(array, gpu) for array in task)
    return Entry(
        lambda: finished(fastot.pairwise(sources, targets, cost=cost, reg=0.1, tol=TOL), gpu),
        lambda result: digits_error(task, result.value_linear),
    )


def matrix_product_digits(task: tuple, gpu: bool) -> Entry:
    """Sinkhorn on a block of pairs at a time, in NumPy or PyTorch."""
    if gpu:
        import torch as xp

        xp.set_default_device("cuda")
    else:
        xp = np
    sources, targets, cost = (xp.asarray(array) for array in task)
    height = 128 if gpu else 2

    def call() -> Any:
        kernel, values = xp.exp(cost / -0.1), []
        for start in range(0, len(sources), height):
            a = sources[start : start + height, None]
            v = targets + 0 * a
            for step in range(1, 10_000):
                u = a / (v @ kernel.T)
                columns = u @ kernel
                if step % 4 == 0 and abs(v * columns - targets).sum(-1).max() <= TOL:
                    break
                v = targets / columns
            values.append((u @ (kernel * cost) * v).sum(-1))
        return xp.concatenate(values).cpu().numpy() if gpu else np.concatenate(values)

    return Entry(call, partial(digits_error, task))


def pot_digits(task: tuple) -> Entry:
    import ot

    warnings.simplefilter("ignore")
    sources, targets, cost = task
    columns = np.ascontiguousarray(targets.T)
    options = {"stopThr": TOL, "numItermax": 100_000}
    return Entry(
        lambda: [ot.sinkhorn2(a[a > 0], columns, cost[a > 0], 0.1, **options) for a in sources],
        partial(digits_error, task),
    )


# Exact transport on cost matrices, with a leading axis for the batch


def exact_entry(task: tuple, library: str) -> Entry:
    import ot
    from scipy.optimize import linear_sum_assignment

    import fastot

    cost, a, b = task
    calls = {
        "fastot": lambda: fastot.solve(cost, a, b, reg=0).value,
        "POT": lambda: [
            ot.emd2(*problem, numItermax=10**9) for problem in zip(a, b, cost, strict=True)
        ],
        "SciPy": lambda: [matrix[linear_sum_assignment(matrix)].mean() for matrix in cost],
    }
    return Entry(calls[library], partial(sampled_error, lambda k: (cost[k], a[k], b[k]), 0))


def exact_batch(seed: int, scale: float) -> tuple:
    return workloads.batch(seed, round(5000 * scale), 30, 30, dtype=np.float64)


def assignment(seed: int, scale: float, n: int, kind: str) -> tuple:
    n = round(n * scale)
    if kind == "random":
        cost = np.random.default_rng(seed).random((n, n))
    else:
        cost = workloads.sqdist(*workloads.clouds(seed, n, n, 3, np.float64))
    return cost[None], np.full((1, n), 1 / n), np.full((1, n), 1 / n)


# Ragged clouds of words


def words_entry(task: tuple, library: str, reg: float) -> Entry:
    import ot
    from scipy.spatial.distance import cdist

    import fastot

    def one_by_pot(x: np.ndarray, y: np.ndarray) -> float:
        cost = cdist(x, y) if library == "POT with cdist" else ot.dist(x, y, metric="euclidean")
        a, b = (np.full(len(cloud), 1 / len(cloud), cost.dtype) for cloud in (x, y))
        if reg == 0:
            return ot.emd2(a, b, cost, check_marginals=False, center_dual=False)
        return ot.sinkhorn2(a, b, cost, reg, stopThr=TOL / len(b) ** 0.5)

    def call() -> Any:
        if library != "fastot":
            return list(map(one_by_pot, *task))
        options = {"reg": reg, "metric": "euclidean", "tol": TOL}
        return fastot.pairwise_sample(*task, paired=True, **options).value_linear

    return Entry(
        call, partial(sampled_error, lambda k: (cdist(task[0][k], task[1][k]), None, None), reg)
    )


def words(reg: float) -> Contest:
    return Contest(
        lambda seed, scale: [workloads.documents([seed, k], round(50_000 * scale)) for k in (0, 1)],
        {
            name: partial(words_entry, library=name, reg=reg)
            for name in ("fastot", "POT", "POT with cdist")
        },
        TOL if reg else 1e-6,
        target_ratio=10,
    )


def exact(make: Any, peers: list[str], target: float) -> Contest:
    contenders = {name: partial(exact_entry, library=name) for name in ("fastot", *peers)}
    return Contest(make, contenders, 1e-9, target_ratio=target)


CPU = {
    "digits": Contest(
        partial(digits, count=400),
        {
            "fastot": partial(fastot_digits, gpu=False),
            "NumPy products": partial(matrix_product_digits, gpu=False),
            "POT": pot_digits,
        },
        TOL,
        target_ratio=5,
    ),
    "exact": exact(exact_batch, ["POT"], 8),
    **{
        f"exact_{kind}{n}": exact(partial(assignment, n=n, kind=kind), ["POT", "SciPy"], 2)
        for n in (128, 1000, 3000)
        for kind in ("clouds", "random")
    },
    "words": words(0.02),
    "words_exact": words(0),
}

GPU = {
    "digits": Contest(
        partial(digits, count=1797),
        {
            "fastot": partial(fastot_digits, gpu=True),
            "PyTorch products": partial(matrix_product_digits, gpu=True),
        },
        TOL,
        target_ms=45,
    )
}
