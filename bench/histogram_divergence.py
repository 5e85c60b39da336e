"""The divergence between histograms on one cost, and its gradient in the second.

The error is that of the first pair's value and weighted gradient, relative to the largest cost.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from checks import Task, tight_solution
from contest import Entry, on_host, place


def _from_potentials(a: Any, b: Any, solve: Any) -> tuple:
    """`solve(a, b)` gives the two potentials."""
    (f, g), (f_a, g_a), (f_b, g_b) = solve(a, b), solve(a, a), solve(b, b)
    slopes = g - (f_b + g_b) / 2
    return a @ (f - (f_a + g_a) / 2) + b @ slopes, slopes


def _error(task: Task, values: Any, gradients: Any) -> float:
    cost, (a, b) = on_host(task.x), (on_host(w[0]) / w[0].sum(dtype=float) for w in task[2:4])

    value, slopes = _from_potentials(a, b, lambda a, b: tight_solution(cost, a, b, task.reg)[1:])
    gaps = on_host(gradients[0]) - slopes
    errors = abs(float(values[0]) - value), b @ np.abs(gaps - b @ gaps)
    return float(np.nan_to_num(np.max(errors) / cost.max(), nan=np.inf))


def fastot_entries(task: Task) -> Iterator[Entry]:
    import fastot

    arrays = [place(array, task.library) for array in (task.x, task.a, task.b)]

    def entry(tol: float) -> Entry:
        def call() -> tuple:
            result = fastot.divergence(*arrays, reg=task.reg, tol=tol)
            return result.value, result.grad_b

        return Entry(call, lambda found: _error(task, *found))

    return map(entry, (task.tol, task.tol / 10))


def pot_entries(task: Task) -> Iterator[Entry]:
    import ot

    def entry(dtype: type) -> Entry:
        cost, options = task.x.astype(dtype), {"numItermax": 100_000, "log": True}

        def solve(a: Any, b: Any) -> tuple:
            _, log = ot.sinkhorn(a, b, cost, task.reg, stopThr=task.tol / len(b) ** 0.5, **options)
            return task.reg * np.log(log["u"] / a), task.reg * np.log(log["v"] / b)

        pairs = list(zip(task.a.astype(dtype), task.b.astype(dtype), strict=True))
        return Entry(
            lambda: [_from_potentials(*pair, solve) for pair in pairs],
            lambda found: _error(task, *zip(*found, strict=True)),
        )

    return map(entry, dict.fromkeys((task.x.dtype.type, np.float64)))


def ott_entries(task: Task) -> Iterator[Entry]:
    import jax

    jax.config.update("jax_enable_x64", task.x.dtype == np.float64)
    from ott.geometry.geometry import Geometry
    from ott.solvers import linear

    def entry(in_logs: bool) -> Entry:
        def one(cost: Any, a: Any, b: Any) -> tuple:
            def solve(a: Any, b: Any) -> tuple:
                options = {"threshold": task.tol, "max_iterations": 10_000, "lse_mode": in_logs}
                out = linear.solve(Geometry(cost, epsilon=task.reg), a, b, **options)
                return out.f - task.reg * jax.numpy.log(a), out.g - task.reg * jax.numpy.log(b)

            return _from_potentials(a, b, solve)

        arrays = jax.device_put((task.x, task.a, task.b))
        compiled = jax.jit(jax.vmap(one, (None, 0, 0))).lower(*arrays).compile()
        return Entry(
            lambda: jax.block_until_ready(compiled(*arrays)), lambda found: _error(task, *found)
        )

    return map(entry, (False, True))


CONTENDERS = {"fastot": fastot_entries, "POT": pot_entries, "OTT": ott_entries}
