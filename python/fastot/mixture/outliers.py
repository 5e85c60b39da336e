"""Takes back the components that EM has spent on a few far points.

The likelihood grows without bound as a component closes in on a point or two, so EM can end there
from any start. Such a component says nothing of the data. Its points are left out, and it is put to
use again.
"""

from functools import partial

import numpy as np

from fastot.arrays import Array, to_host
from fastot.backends.interface import Backend, Components, PointOutputs
from fastot.mixture.parameters import Parameters, diagonals
from fastot.mixture.points import Points

MOST_ROUNDS = 20
_FAR = 10  # Spreads from a column's median.


def _held_by(
    chosen: Array, components: Components, backend: Backend, first: int, x: Array, weights: Array
) -> list[Array]:
    """The rows whose likeliest component is among the chosen, above those components."""
    labels = backend.empty((len(x),), np.int64)
    backend.evaluate_mixture(x, None, components, PointOutputs(labels=labels), None)
    labels = to_host(labels)
    held = np.flatnonzero(np.isin(labels, chosen))
    return [np.stack([first + held, labels[held]])]


def _few(points: Points, components: int) -> float:
    """Fewer points cannot give a component its covariance, and are far below its share."""
    return min(max(points.d, 2) + 0.5, points.count / (10 * components))


def collapsed(points: Points, mass: Array) -> list[int]:
    """The components that have closed in on one or two points, far or not."""
    counts = mass * points.count
    return np.flatnonzero((counts > 0.5) & (counts < min(_few(points, len(mass)), 2.5))).tolist()


def without_captors(
    points: Points, parameters: Parameters, mass: Array
) -> tuple[Points, list[int]]:
    """The points less the far ones that have taken a component, and those components.

    Such a component has one or two far points, and too few others to give it a covariance.
    """
    few = _few(points, len(mass))
    # In a column that is mostly one value, as counts and pixels are, any other value is ordinary.
    reach = np.where(points.has_quartiles, _FAR * points.spread, np.inf)
    offsets = (parameters.means - points.median) ** 2 + diagonals(parameters.covariances)
    # Pooled clouds have equal shares, so a point of the smallest weighs the most.
    least_count = mass * len(points.clouds) * min(cloud.count for cloud in points.clouds)
    suspects = np.flatnonzero((offsets > reach**2).any(1) & (mass > 0) & (least_count < few))
    if not len(suspects):
        return points, []
    far_points, counts, far_counts = [], np.zeros(len(mass)), np.zeros(len(mass))
    for cloud in points.clouds:
        rows, owners = np.hstack(cloud.total(partial(_held_by, suspects, parameters.components())))
        offsets = np.abs(cloud.x.take(rows) - points.median) if len(rows) else np.empty((0, 1))
        are_far = (offsets > reach).any(1)
        far_points.append((rows[are_far], owners[are_far]))
        for totals, counted in (counts, True), (far_counts, are_far):
            for k in np.unique(owners[np.broadcast_to(counted, owners.shape)]):
                totals[k] += cloud.count_of(cloud.weights_at(rows[counted & (owners == k)]))
    is_captor = (counts < few) & (far_counts > 0) & (far_counts < 2.5)
    clouds = [
        cloud.without(rows[is_captor[owners]]) if is_captor[owners].any() else cloud
        for cloud, (rows, owners) in zip(points.clouds, far_points, strict=True)
    ]
    return points.with_clouds(clouds), np.flatnonzero(is_captor).tolist()
