"""One matrix of divergences on two single-threaded Dask workers, and on two local threads."""

from typing import Any

import numpy as np

from checks import sampled_error
from contest import Contest, Entry
from distance_contests import TOL
from workloads import sqdist

REG = 0.05


def stack(seed: int, scale: float) -> np.ndarray:
    rng, count = np.random.default_rng(seed), round(1200 * scale)
    return np.float32(rng.random((count, 100, 3)) * rng.uniform(0.5, 1.5, (count, 1, 3)))


def entry(clouds: np.ndarray, given: Any) -> Entry:
    import fastot

    def cost_at(place: int) -> tuple:
        return sqdist(*np.float64(clouds[[*divmod(place, len(clouds))]])), None, None

    return Entry(
        lambda: np.asarray(fastot.pairwise_sample(given, reg=REG, tol=TOL).value_linear),
        lambda found: sampled_error(cost_at, REG, found),
    )


def on_workers(clouds: np.ndarray) -> Entry:
    import dask.array as da
    from distributed import Client

    Client(n_workers=2, threads_per_worker=1, dashboard_address=None)
    return entry(clouds, da.from_array(clouds, (len(clouds) // 8 + 1, -1, -1)))


_CONTENDERS = {"fastot": on_workers, "local threads": lambda clouds: entry(clouds, clouds)}
CPU = {"cluster": Contest(stack, _CONTENDERS, TOL, target_ratio=0.8)}
GPU: dict[str, Contest] = {}
