"""Takes back the components that EM has spent on a few far points.

The likelihood grows without bound as a component closes in on points too few to give it a
covariance, so EM can end there from any start. Such a fit says nothing of the data. Those points
are left out, and the component is put to use again.
"""

import numpy as np

from fastot.arrays import Array, to_host
from fastot.backends.interface import PointOutputs
from fastot.mixture.parameters import Parameters, diagonals, in_full
from fastot.mixture.points import Points

MOST_ROUNDS = 20
_FAR = 10  # Spreads from a column's median.
_LABELS_AT_A_TIME = 1 << 18


def without_captors(
    points: Points, parameters: Parameters, mass: Array
) -> tuple[Points, list[int]]:
    """The points less those that have a component to themselves, and those components."""
    few = min(max(points.d, 2) + 0.5, points.count / (10 * len(mass)))
    offsets = (parameters.means - points.median) ** 2 + diagonals(parameters.covariances)
    is_far = (offsets > (_FAR * points.spread) ** 2).any(1)
    # Pooled clouds have equal shares, so a point of the smallest weighs the most.
    least_count = mass * len(points.clouds) * min(cloud.count for cloud in points.clouds)
    suspects = np.flatnonzero(is_far & (mass > 0) & (least_count < few))
    if not len(suspects):
        return points, []
    components, backend = parameters.components(), points.backend
    found, counts = [], np.zeros(len(mass))
    for cloud in points.clouds:
        rows, owners = [], []
        for span, x, _ in cloud.blocks(_LABELS_AT_A_TIME):
            labels = backend.empty((len(x),), np.int64)
            backend.evaluate_mixture(x, None, components, PointOutputs(labels=labels), None)
            labels = to_host(labels)
            held = np.flatnonzero(np.isin(labels, suspects))
            rows.append(span.start + held)
            owners.append(labels[held])
        found.append((np.concatenate(rows), np.concatenate(owners)))
        for k in np.unique(found[-1][1]):
            counts[k] += cloud.count_of(cloud.weights_at(found[-1][0][found[-1][1] == k]))
    captors = np.flatnonzero((counts > 0) & (counts < few))
    clouds = [
        cloud.without(rows[np.isin(owners, captors)])
        for cloud, (rows, owners) in zip(points.clouds, found, strict=True)
    ]
    return points.with_clouds(clouds), captors.tolist()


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
