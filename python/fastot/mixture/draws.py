"""Random points of a mixture's components."""

import numpy as np

from fastot import _cpu
from fastot.arrays import Array
from fastot.memory import check_fits, host_memory


def draw_points(
    counts: Array, means: Array, roots: Array, rng: np.random.Generator, shuffled: bool
) -> tuple[Array, Array]:
    """So many points of each component, and their labels: in order, unless `shuffled`."""
    n, d = int(counts.sum()), means.shape[1]
    check_fits("the sample", (n, d), 16, host_memory(), "draw it in parts")
    labels = np.repeat(np.arange(len(counts)), counts)
    # Normal numbers are made in pairs, so there is one to spare.
    points = rng.random(n * d + 1)[:-1].reshape(n, d)
    if roots.ndim == 2 or d <= _cpu.most_drawn_dimensions:
        if shuffled:
            rng.shuffle(labels)
        _cpu.draw(points, labels, means, roots if roots.ndim == 2 else roots.mT)
        return points, labels
    # Large roots do better with all of their points at once.
    _cpu.draw(points, None, means, means)
    for run, mean, root in zip(np.split(points, np.cumsum(counts)), means, roots, strict=False):
        np.add(run @ root.T, mean, out=run)
    if not shuffled:
        return points, labels
    order = rng.permutation(n)
    return points.take(order, 0), labels[order]
