"""Puts idle components to use: those that are spare, and those that repeat another."""

import numpy as np

from fastot.arrays import Array
from fastot.backends import CPU
from fastot.backends.interface import PointOutputs
from fastot.mixture.parameters import Parameters, diagonals
from fastot.mixture.points import Points

_SAMPLE = 2048


def _widest_way(points: Points, parameters: Parameters, k: int) -> Array:
    """One deviation of a component's points, along the axis on which two halves would fit best.

    A diagonal shape does not show that axis, and halves that lie any other way are at a saddle.
    """
    if parameters.covariances.ndim == 3:
        units, shape = points.spread, parameters.covariances[k]
        variances, axes = np.linalg.eigh(shape / np.outer(units, units))
        return np.sqrt(variances[-1]) * axes[:, -1] * units
    units, sample = np.sqrt(parameters.covariances[k]), points.sample(_SAMPLE)
    shares = np.empty((len(sample), len(parameters.weights)))
    outputs = PointOutputs(responsibilities=shares)
    CPU.evaluate_mixture(sample, None, parameters.components(), outputs, None)
    pulls = np.sqrt(shares[:, k, None] / max(shares[:, k].sum(), 1))
    _, deviations, axes = np.linalg.svd(pulls * (sample - parameters.means[k]) / units, False)
    return deviations[0] * axes[0] * units


def respawned(parameters: Parameters, spare: list[int], points: Points) -> Parameters:
    """Each spare component takes half of the heaviest one."""
    weights, means, covariances = parameters = Parameters(*map(np.array, parameters))
    weights[spare] = 0
    for k in spare:
        heaviest = int(weights.argmax())
        shift = 0.5 * _widest_way(points, parameters, heaviest)
        weights[[k, heaviest]] = weights[heaviest] / 2
        means[[k, heaviest]] = means[heaviest] + shift, means[heaviest] - shift
        covariances[k] = covariances[heaviest]
    return Parameters(weights / weights.sum(), means, covariances)


def with_twins_parted(parameters: Parameters, points: Points) -> Parameters | None:
    """Two equal components are a saddle, at which accelerated EM can stop. None if none are."""
    weights, means, covariances = map(np.array, parameters)
    order = np.argsort((means / points.spread).sum(1))
    places, deviations = means[order], np.sqrt(diagonals(covariances))[order]
    gaps = np.abs(places[1:] - places[:-1]) + np.abs(deviations[1:] - deviations[:-1])
    found = np.flatnonzero((gaps < 0.01 * deviations[1:]).all(1))
    for twins in (order[k : k + 2] for k in found):
        shift = 0.3 * _widest_way(points, parameters, twins[0])
        means[twins] += [shift, -shift]
        covariances[twins[0]] *= 0.5
        covariances[twins[1]] *= 1.5
    return Parameters(weights, means, covariances) if len(found) else None
