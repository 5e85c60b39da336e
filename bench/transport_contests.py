"""Sinkhorn problems, the libraries that solve them, and an independent check of each answer."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import workloads
from contest import Contest, Entry, finished, place


class Task(NamedTuple):
    x: np.ndarray  # The cost if y is None.
    y: np.ndarray | None
    a: np.ndarray | None
    b: np.ndarray | None
    reg: float
    tol: float
    gpu: bool

    def weights(self) -> list[np.ndarray]:
        sizes = self.x.shape[-2:] if self.y is None else (len(self.x), len(self.y))
        return [
            np.full(size, 1 / size, self.x.dtype) if w is None else w
            for w, size in zip((self.a, self.b), sizes, strict=True)
        ]


def potentials_error(task: Task, f: Any, g: Any) -> float:
    """The worst marginal error of a⊗b exp((f ⊕ g - C) / reg), in float64 and by blocks of rows."""
    import torch

    def tensor(array: Any) -> torch.Tensor:
        array = array.get() if hasattr(array, "get") else np.array(array)
        return torch.as_tensor(array, device="cuda" if task.gpu else "cpu").double()

    f, g, (a, b) = tensor(f), tensor(g), map(tensor, task.weights())
    y = None if task.y is None else tensor(task.y)
    rows, columns = torch.zeros_like(f), torch.zeros_like(g)
    height = max((1 << (28 if task.gpu else 22)) // g.numel(), 1)
    for start in range(0, f.shape[-1], height):
        block = slice(start, start + height)
        x = tensor(task.x[..., block, :])
        cost = x if y is None else torch.addmm((y * y).sum(1), x, y.T, alpha=-2)
        shift = f[..., block] if y is None else f[..., block] - (x * x).sum(1)
        plan = cost.neg_().add_(shift[..., None]).add_(g[..., None, :]).div_(task.reg).exp_()
        rows[..., block] = a[..., block] * (plan @ b[..., None])[..., 0]
        columns += b * (a[..., None, block] @ plan)[..., 0, :]
    error = (rows - a).abs().sum(-1) + (columns - b).abs().sum(-1)
    return float((error / rows.sum(-1)).max())


def fastot_entry(task: Task) -> Entry:
    import fastot

    arrays = [place(array, task.gpu) for array in task[:4]]
    solve = fastot.solve if task.y is None else fastot.solve_sample
    arrays = arrays[:1] + arrays[2:] if task.y is None else arrays
    return Entry(
        lambda: finished(solve(*arrays, reg=task.reg, tol=task.tol), task.gpu),
        lambda result: potentials_error(task, result.potential_a, result.potential_b),
    )


def pot_entry(task: Task, dtype: type) -> Entry:
    import ot

    warnings.simplefilter("ignore")
    a, b = (w.astype(dtype) for w in task.weights())
    x, y = (None if array is None else array.astype(dtype) for array in task[:2])
    # POT stops on an L2 norm.
    options = {"stopThr": task.tol / np.sqrt(len(b)), "numItermax": 100_000}

    def error(plan: np.ndarray) -> float:
        rows, columns = plan.sum(1, dtype=float), plan.sum(0, dtype=float)
        return (np.abs(rows - a).sum() + np.abs(columns - b).sum()) / max(rows.sum(), 1e-300)

    return Entry(
        lambda: ot.sinkhorn(a, b, x if y is None else ot.dist(x, y), task.reg, **options), error
    )


def ott_entry(task: Task, momentum: bool) -> Entry:
    import jax

    jax.config.update("jax_enable_x64", task.x.dtype == np.float64)
    jax.config.update("jax_default_matmul_precision", "highest")
    from ott.geometry import geometry, pointcloud
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear import acceleration, sinkhorn

    solver = sinkhorn.Sinkhorn(
        threshold=task.tol / 2 if momentum else task.tol * 0.95,
        momentum=acceleration.Momentum(start=20) if momentum else None,
        max_iterations=100_000,
    )

    def solve(x: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
        if y is None:
            geom = geometry.Geometry(cost_matrix=x, epsilon=task.reg)
        else:
            geom = pointcloud.PointCloud(x, y, epsilon=task.reg)
        out = solver(LinearProblem(geom, a, b))
        return out.f, out.g

    compiled = jax.jit(jax.vmap(solve) if task.x.ndim == 3 else solve)
    a, b = task.weights()
    arrays = jax.device_put((task.x, task.y, a, b))

    def error(potentials: tuple[Any, Any]) -> float:
        # OTT's potentials include the weights.
        f, g = (
            np.array(p, float) - task.reg * np.log(w, dtype=float)
            for p, w in zip(potentials, (a, b), strict=True)
        )
        return potentials_error(task, f, g)

    return Entry(lambda: jax.block_until_ready(compiled(*arrays)), error)


def flash_entry(task: Task) -> Entry:
    import torch
    from flash_sinkhorn import SamplesLoss

    loss = SamplesLoss(
        loss="sinkhorn",
        blur=task.reg**0.5,
        backend="multiscale",
        tol=task.tol,
        potentials=True,
        debias=False,
    )
    x, y = (torch.as_tensor(cloud, device="cuda") for cloud in task[:2])

    def call() -> Any:
        potentials = loss(x, y)
        torch.cuda.synchronize()
        return potentials

    return Entry(
        call, lambda found: potentials_error(task, *(p.flatten().cpu().numpy() for p in found))
    )


PEERS = {
    "FlashSinkhorn": flash_entry,
    "POT float32": partial(pot_entry, dtype=np.float32),
    "POT float64": partial(pot_entry, dtype=np.float64),
    "OTT": partial(ott_entry, momentum=False),
    "OTT momentum": partial(ott_entry, momentum=True),
}


def contest(
    inputs: Any, peers: list[str], *, tol: float = 1e-3, gpu: bool = False, **target: float
) -> Contest:
    """`inputs(seed, scale)` gives x, y, a, b and reg."""
    return Contest(
        lambda seed, scale: Task(*inputs(seed, scale), tol, gpu),
        {"fastot": fastot_entry, **{name: PEERS[name] for name in peers}},
        tol,
        **target,
    )


def clouds(n: int, d: int) -> Any:
    return lambda seed, scale: (
        *workloads.clouds(seed, *[round(n * scale)] * 2, d),
        None,
        None,
        0.01,
    )


def dense(n: int) -> Any:
    def inputs(seed: int, scale: float) -> tuple:
        return workloads.sqdist(*clouds(n, 3)(seed, scale)[:2]), None, None, None, 0.01

    return inputs


def batch(count: int, n: int) -> Any:
    def inputs(seed: int, scale: float) -> tuple:
        cost, a, b = workloads.batch(seed, round(count * scale), n, n)
        return cost, None, a, b, 0.05

    return inputs


def sharp(seed: int, scale: float) -> tuple:
    cost = workloads.sqdist(*workloads.colours(seed, round(1000 * scale), np.float64))
    return cost / cost.mean(), None, None, None, 0.001


def colours(seed: int, scale: float) -> tuple:
    x, y = workloads.colours(seed, round(8000 * scale))
    return x, y, None, None, 0.01 * workloads.mean_cost(x, y)


def tiny(seed: int, _scale: float) -> tuple:
    a, b = np.random.default_rng(seed).dirichlet(np.full(4, 5.0), 2)
    return np.abs(np.arange(4.0)[:, None] - np.arange(4.0)), None, a, b, 0.1


_SINGLE = ["POT float32", "POT float64", "OTT momentum"]

CPU = {
    "dense": contest(dense(4000), _SINGLE, target_ratio=25),
    "sharp": contest(sharp, _SINGLE[1:], tol=1e-6, target_ratio=20),
    "colours": contest(colours, _SINGLE, target_ratio=30),
    "features": contest(clouds(5000, 64), _SINGLE, target_ratio=10),
    "tiny": contest(tiny, ["POT float64"], tol=1e-6, target_ratio=15),
    "batch": contest(batch(5000, 32), ["OTT", "OTT momentum"], target_ratio=100),
    "large": contest(clouds(100_000, 3), []),
}


_GPU_SINGLE, _GPU_BATCH = ["OTT momentum"], ["OTT"]

GPU = {
    "dense": contest(dense(16_384), _GPU_SINGLE, gpu=True, target_ms=20),
    "cloud3": contest(clouds(50_000, 3), ["FlashSinkhorn", *_GPU_SINGLE], gpu=True, target_ms=60),
    "cloud3_large": contest(clouds(500_000, 3), ["FlashSinkhorn"], gpu=True, target_ms=1800),
    "cloud64": contest(clouds(50_000, 64), _GPU_SINGLE, gpu=True, target_ms=100),
    "cloud512": contest(clouds(20_000, 512), _GPU_SINGLE, gpu=True, target_ms=30),
    "minibatch": contest(clouds(256, 3072), _GPU_BATCH, gpu=True, target_ms=0.4),
    "batch32": contest(batch(100_000, 32), _GPU_BATCH, gpu=True, target_ms=2),
    "batch256": contest(batch(2000, 256), _GPU_BATCH, gpu=True, target_ms=4),
}
