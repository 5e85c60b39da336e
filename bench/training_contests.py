"""A divergence and its gradient, as a training loop asks for them.

The error is the larger of the relative errors of the first pair's value and gradient.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import workloads
from checks import Task, host_costs, tight_plan
from contest import Contest, Entry, on_host

TOLERANCE = 5e-3


def _value_and_gradient(x: Any, y: Any, cost: Any, plan: Any, reg: float) -> tuple[float, Any]:
    entropy = np.vdot(plan, np.log(np.maximum(plan * plan.size, 1e-30)))
    return np.vdot(plan, cost) + reg * entropy, 2 * (plan.sum(1)[:, None] * x - plan @ y)


def _divergence(x: Any, y: Any, reg: float, cost_and_plan: Any) -> tuple[float, Any]:
    cross, first, second = (
        _value_and_gradient(*pair, *cost_and_plan(*pair), reg) for pair in ((x, y), (x, x), (y, y))
    )
    return cross[0] - (first[0] + second[0]) / 2, cross[1] - first[1]


def _error(task: Task, values: Any, gradients: Any) -> float:
    def tightly(x: Any, y: Any) -> tuple:
        return (cost := host_costs(x, y, "sqeuclidean")), tight_plan(cost, None, None, task.reg)

    value, slopes = _divergence(np.float64(task.x[0]), np.float64(task.y[0]), task.reg, tightly)
    gap = np.linalg.norm(on_host(gradients[0]) - slopes) / np.linalg.norm(slopes)
    return float(np.nan_to_num(np.max([abs(float(values[0]) / value - 1), gap]), nan=np.inf))


def _in_torch(task: Task, loss: Any) -> Entry:
    import torch

    x, y = (torch.tensor(p, device="cuda" if task.library == "cupy" else "cpu") for p in task[:2])
    x.requires_grad_()

    def call() -> Any:
        values = loss(x, y)
        (gradient,) = torch.autograd.grad(values.sum(), x)
        if x.is_cuda:
            torch.cuda.synchronize()
        return values.detach(), gradient

    return Entry(call, lambda found: _error(task, *(part.cpu().numpy() for part in found)))


def _in_jax(task: Task, loss: Any) -> Entry:
    import jax

    jax.config.update("jax_enable_x64", task.x.dtype == np.float64)

    def total(x: Any, y: Any) -> tuple:
        values = loss(x, y)
        return values.sum(), values

    placed = jax.device_put(task[:2])
    step = jax.jit(jax.grad(total, has_aux=True)).lower(*placed).compile()
    return Entry(
        lambda: jax.block_until_ready(step(*placed)), lambda found: _error(task, *found[::-1])
    )


def fastot_entries(task: Task) -> Iterator[Entry]:
    import fastot

    def entry(tol: float) -> Entry:
        divergence = partial(fastot.divergence_sample, reg=task.reg, tol=tol)
        if task.library != "numpy":
            adapter = _in_jax if task.library == "jax" else _in_torch
            return adapter(task, lambda x, y: divergence(x, y).value)

        def call() -> tuple:
            result = divergence(task.x, task.y)
            return result.value, result.grad_x

        return Entry(call, lambda found: _error(task, *found))

    return map(entry, (task.tol, task.tol / 10))


def geomloss_entries(task: Task) -> Iterator[Entry]:
    from geomloss import SamplesLoss

    def entry(scaling: float) -> Entry:
        loss = SamplesLoss(
            "sinkhorn", p=2, blur=(task.reg / 2) ** 0.5, scaling=scaling, backend="tensorized"
        )
        return _in_torch(task, lambda x, y: 2 * loss(x, y))

    return map(entry, (0.5, 0.8, 0.95, 0.99))


def pot_entries(task: Task) -> Iterator[Entry]:
    """With the envelope theorem by hand, which is quicker than POT's own gradients."""
    import ot

    def entry(dtype: type) -> Entry:
        def solve(x: Any, y: Any) -> tuple:
            cost, options = ot.dist(x, y), {"stopThr": task.tol / len(y) ** 0.5}
            a, b = (np.full(len(cloud), 1 / len(cloud), dtype) for cloud in (x, y))
            return cost, ot.sinkhorn(a, b, cost, task.reg, numItermax=100_000, **options)

        pairs = list(zip(task.x.astype(dtype), task.y.astype(dtype), strict=True))
        return Entry(
            lambda: [_divergence(*pair, task.reg, solve) for pair in pairs],
            lambda found: _error(task, *zip(*found, strict=True)),
        )

    return map(entry, dict.fromkeys((task.x.dtype.type, np.float64)))


def ott_entry(task: Task) -> Entry:
    import jax
    from ott.geometry.pointcloud import PointCloud
    from ott.tools.sinkhorn_divergence import sinkhorn_divergence

    def one(x: Any, y: Any) -> Any:
        options = {"threshold": task.tol, "max_iterations": 10_000}
        return sinkhorn_divergence(PointCloud, x, y, epsilon=task.reg, solve_kwargs=options)[0]

    return _in_jax(task, jax.vmap(one))


def contest(library: str, count: int, size: int, **target: float) -> Contest:
    def make(seed: int, scale: float) -> Task:
        n = round(size * scale)
        pairs = [workloads.clouds(1000 * seed + k, n, n, 3) for k in range(count)]
        return Task(*map(np.stack, zip(*pairs, strict=True)), None, None, 0.01, 1e-3, library)

    contenders = {"fastot": fastot_entries, "GeomLoss": geomloss_entries}
    return Contest(make, contenders, TOLERANCE, peers_may_miss=True, **target)


CPU = {
    "training": contest("torch", 8, 1024, target_ratio=25),
    "training_jax": contest("jax", 8, 1024),
    "training_tiny": contest("torch", 1, 8),
    "training_tiny_np": contest("numpy", 1, 8),
}
GPU = {"training": contest("cupy", 32, 2048, target_ms=8)}
