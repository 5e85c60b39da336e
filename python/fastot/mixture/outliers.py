"""Takes back the components that EM has spent on a few far points.

The likelihood grows without bound as a component closes in on a point or two, so EM can end there
from any start. Such a component says nothing of the data. Its points are left out, and it is put to
use again.
"""

import numpy as np

from fastot.arrays import Array, to_host
from fastot.backends.interface import Backend, PointOutputs
from fastot.mixture.cloud import Cloud
from fastot.mixture.parameters import Parameters, diagonals, in_full
from fastot.mixture.points import Points

MOST_ROUNDS = 20
_FAR = 10  # Spreads from a column's median.
_LABELS_AT_A_TIME = 1 << 18


def _held_by(
    chosen: Array, cloud: Cloud, parameters: Parameters, backend: Backend
) -> tuple[Array, Array]:
    """The rows whose likeliest component is among the chosen, and those components."""
    rows, owners, components = [], [], parameters.components()
    for span, x, _ in cloud.blocks(_LABELS_AT_A_TIME):
        labels = backend.empty((len(x),), np.int64)
        backend.evaluate_mixture(x, None, components, PointOutputs(labels=labels), None)
        labels = to_host(labels)
        held = np.flatnonzero(np.isin(labels, chosen))
        rows.append(span.start + held)
        owners.append(labels[held])
    return np.concatenate(rows), np.concatenate(owners)


def without_captors(
    points: Points, parameters: Parameters, mass: Array
) -> tuple[Points, list[int]]:
    """The points less those that have a component to themselves, and those components."""
    few = min(2.5, points.count / (10 * len(mass)))
    # In a column that is mostly one value, as counts and pixels are, any other value is ordinary.
    reach = np.where(points.has_quartiles, _FAR * points.spread, np.inf)
    offsets = (parameters.means - points.median) ** 2 + diagonals(parameters.covariances)
    is_far = (offsets > reach**2).any(1)
    # Pooled clouds have equal shares, so a point of the smallest weighs the most.
    least_count = mass * len(points.clouds) * min(cloud.count for cloud in points.clouds)
    # A wide component on one outlier also has a small share in many other points.
    suspects = np.flatnonzero(is_far & (mass > 0) & (least_count < few + points.d))
    if not len(suspects):
        return points, []
    found = [_held_by(suspects, cloud, parameters, points.backend) for cloud in points.clouds]
    counts = np.zeros(len(mass))
    for cloud, (rows, owners) in zip(points.clouds, found, strict=True):
        for k in np.unique(owners):
            counts[k] += cloud.count_of(cloud.weights_at(rows[owners == k]))
    captors = np.flatnonzero((counts > 0) & (counts < few))
    clouds, spare = [], set()
    for cloud, (rows, owners) in zip(points.clouds, found, strict=True):
        are_held = np.isin(owners, captors)
        rows, owners = rows[are_held], owners[are_held]
        offsets = np.abs(cloud.x.take(rows) - points.median) if len(rows) else np.empty((0, 1))
        are_far = (offsets > reach).any(1)
        clouds.append(cloud.without(rows[are_far]) if are_far.any() else cloud)
        spare |= set(owners[are_far].tolist())
    return points.with_clouds(clouds), sorted(spare)


def respawned(parameters: Parameters, spare: list[int], spread: Array) -> Parameters:
    """Each spare component takes half of the heaviest one, along its longest axis."""
    weights, means, covariances = (np.array(array) for array in parameters)
    weights[spare] = 0
    for k in spare:
        heaviest = int(weights.argmax())
        shape = in_full(covariances[heaviest : heaviest + 1])[0] / np.outer(spread, spread)
        variances, axes = np.linalg.eigh(shape)
        shift = 0.5 * np.sqrt(variances[-1]) * axes[:, -1] * spread
        weights[[k, heaviest]] = weights[heaviest] / 2
        means[[k, heaviest]] = means[heaviest] + shift, means[heaviest] - shift
        covariances[k] = covariances[heaviest]
    return Parameters(weights / weights.sum(), means, covariances)
