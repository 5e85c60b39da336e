"""A divergence and its gradient, as a training loop asks for them.

The error is the larger of the relative errors of the first pair's value and gradient, against
POT's tight float64 plans.
"""

from functools import partial
from typing import Any

import numpy as np

import workloads
from contest import Contest, Entry

REG = 0.01


def batch_of_clouds(seed: int, scale: float, count: int, size: int) -> tuple:
    size = round(size * scale)
    pairs = [workloads.clouds(1000 * seed + k, size, size, 3) for k in range(count)]
    return tuple(np.stack(side) for side in zip(*pairs, strict=True))


def tight_value_and_gradient(x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    import ot

    cost, a = workloads.sqdist(x, y), np.full(len(x), 1 / len(x))
    plan = ot.sinkhorn(a, a, cost, REG, stopThr=1e-8, numItermax=3000, warn=False)
    entropy = (plan * np.log(np.maximum(plan * plan.size, 1e-300))).sum()
    return (plan * cost).sum() + REG * entropy, 2 * (plan.sum(1)[:, None] * x - plan @ y)


def error(task: tuple, value: float, gradient: np.ndarray) -> float:
    x, y = (np.float64(side[0]) for side in task)
    cross, first, second = (tight_value_and_gradient(*pair) for pair in ((x, y), (x, x), (y, y)))
    expected, slopes = cross[0] - (first[0] + second[0]) / 2, cross[1] - first[1]
    return max(
        abs(value / expected - 1), float(np.linalg.norm(gradient - slopes) / np.linalg.norm(slopes))
    )


def fastot_loss(x: Any, y: Any) -> Any:
    import fastot

    return fastot.divergence_sample(x, y, reg=REG, tol=1e-3).value


def geomloss_loss(x: Any, y: Any) -> Any:
    from geomloss import SamplesLoss

    return 2 * SamplesLoss("sinkhorn", p=2, blur=(REG / 2) ** 0.5)(x, y)


def in_torch(loss: Any, device: str, task: tuple) -> Entry:
    import torch

    x, y = (torch.tensor(side, device=device) for side in task)
    x.requires_grad_()

    def call() -> Any:
        values = loss(x, y)
        (gradient,) = torch.autograd.grad(values.sum(), x)
        if x.is_cuda:
            torch.cuda.synchronize()
        return values.detach(), gradient

    return Entry(call, lambda found: error(task, found[0][0].item(), found[1][0].cpu().numpy()))


def in_jax(device: str, task: tuple) -> Entry:
    import jax

    def total(x: Any, y: Any) -> tuple:
        values = fastot_loss(x, y)
        return values.sum(), values

    step, placed = (
        jax.jit(jax.grad(total, has_aux=True)),
        jax.device_put(task, jax.devices(device)[0]),
    )
    return Entry(
        lambda: jax.block_until_ready(step(*placed)),
        lambda found: error(task, float(found[1][0]), np.asarray(found[0][0])),
    )


def without_a_framework(task: tuple) -> Entry:
    import fastot

    def call() -> tuple:
        result = fastot.divergence_sample(*task, reg=REG, tol=1e-3)
        return result.value, result.grad_x

    return Entry(call, lambda found: error(task, found[0][0], found[1][0]))


def contest(ours: Any, device: str, count: int, size: int, **target: float) -> Contest:
    contenders = {"fastot": ours, "GeomLoss": partial(in_torch, geomloss_loss, device)}
    make = partial(batch_of_clouds, count=count, size=size)
    return Contest(make, contenders, 5e-3, peers_may_miss=True, **target)


_TORCH = partial(in_torch, fastot_loss, "cpu")
CPU = {
    "training": contest(_TORCH, "cpu", 8, 1024, target_ratio=25),
    "training_jax": contest(partial(in_jax, "cpu"), "cpu", 8, 1024),
    "training_tiny": contest(_TORCH, "cpu", 1, 8),
    "training_tiny_np": contest(without_a_framework, "cpu", 1, 8),
}
GPU = {"training": contest(partial(in_torch, fastot_loss, "cuda"), "cuda", 32, 2048, target_ms=8)}
