"""Each GPU kernel's share of its hardware limit: python bench/gpu_limits.py.

A kernel's time is the difference between two public calls that differ only in how often it runs,
or a whole call. Either way it includes the host's work, so the shares are lower bounds.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

import fastot
import workloads


def seconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(6):
        begin = time.perf_counter()
        call()
        cupy.cuda.Device().synchronize()
        times.append(time.perf_counter() - begin)
    return statistics.median(times[1:])


def limits() -> dict[str, float]:
    """Per second. The first two are measured; the others are the units' widths times the clock."""
    source, square = (
        cupy.ones(1 << 28, np.float32),
        cupy.asarray(np.random.default_rng(0).random((4096, 4096))),
    )
    target, attributes = cupy.empty_like(source), cupy.cuda.Device().attributes
    cycles = attributes["MultiProcessorCount"] * attributes["ClockRate"] * 1e3
    copy = lambda: target.data.copy_from_device(source.data, source.nbytes)  # noqa: E731
    return {
        "bytes of memory": 2 * source.nbytes / seconds(copy),
        "float64 tensor multiply-adds": 4096**3 / seconds(lambda: square @ square),
        "exponentials": 16 * cycles,
        "bytes of shared memory": 128 * cycles,
        "float32 multiply-adds": 128 * cycles,
    }


def step_seconds(solve: Any, *arrays: Any) -> float:
    """One step at a reg so broad that no tile is skipped."""
    start = solve(*arrays, reg=0.5, tol=1e-2)
    few, many = (
        seconds(lambda k=k: solve(*arrays, reg=0.5, init=start, tol=0, max_iter=k)) for k in (2, 6)
    )
    return (many - few) / 4


def main() -> None:
    rates = limits()
    for name, rate in rates.items():
        print(f"limit: {rate:.3g} {name} a second")

    def show(kernel: str, taken: float, work: float, unit: str) -> None:
        print(f"{kernel:44}{1e3 * taken:9.3f} ms{work / taken / rates[unit]:6.0%} of {unit}")

    def clouds(n: int, d: int) -> list[Any]:
        return [cupy.asarray(cloud) for cloud in workloads.clouds(0, n, n, d)]

    for n in (16_384, 50_000):
        cost = cupy.random.default_rng(0).random((n, n), np.float32)
        show(f"fused sweep, {n}²", step_seconds(fastot.solve, cost), cost.nbytes, "bytes of memory")
    del cost
    n = 50_000
    show(
        f"two half sweeps, {n}², d=3",
        step_seconds(fastot.solve_sample, *clouds(n, 3)),
        2 * n * n,
        "exponentials",
    )
    for n, d in ((50_000, 64), (20_000, 512)):
        x, y = clouds(n, d)
        taken = seconds(lambda x=x, y=y: fastot.solve_sample(x, y, reg=0.5, tol=0, max_iter=1))
        show(
            f"cost build and one sweep, {n}², d={d}",
            taken,
            n * n * d,
            "float64 tensor multiply-adds",
        )
    for count, n, per_entry, unit in (
        (100_000, 32, 2, "float32 multiply-adds"),
        (2000, 256, 4, "bytes of shared memory"),
    ):
        arrays = [cupy.asarray(array) for array in workloads.batch(0, count, n, n)]
        solve = lambda arrays=arrays: fastot.solve(*arrays, reg=0.05, tol=1e-3)  # noqa: E731
        show(
            f"scaling, {count} x {n}²",
            seconds(solve),
            per_entry * n * n * solve().n_iter.get().sum(),
            unit,
        )
    n, d, k = 2_000_000, 16, 32
    x = workloads.blobs(np.random.default_rng(0), n, d).astype(np.float32)
    gmm, x = (
        fastot.GaussianMixture(np.full(k, 1 / k), x[:k], np.tile(np.cov(x[:9999].T), (k, 1, 1))),
        cupy.asarray(x),
    )
    triangle = n * k * d * (d + 1) / 2
    densities = seconds(lambda: gmm.log_prob(x))
    step = seconds(lambda: fastot.fit_gmm(x, gmm, tol=0, max_iter=1))
    show(f"log-densities, {n} x {d}, K={k}", densities, triangle, "float64 tensor multiply-adds")
    show(
        "the same with moments, and an M-step",
        step - densities,
        2 * triangle,
        "float64 tensor multiply-adds",
    )


if __name__ == "__main__":
    main()
