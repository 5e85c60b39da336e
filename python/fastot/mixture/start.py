"""A first mixture, from k-means++ on a sample, in units of each column's spread."""

import math

import numpy as np

from fastot.arrays import Array
from fastot.mixture.parameters import Parameters
from fastot.mixture.points import Points
from fastot.sampling import draw

_LLOYD_STEPS = 10


def _squared_distances(x: Array, centres: Array) -> Array:
    """(centres, points)."""
    norms = np.einsum("ij,ij->i", centres, centres)[:, None] + np.einsum("ij,ij->i", x, x)
    return np.maximum(norms - 2 * centres @ x.T, 0)


def _seed(x: Array, k: int, rng: np.random.Generator) -> Array:
    """Greedy k-means++ in which no point counts for more than the 1% farthest."""
    # The first distances are those to the median, which no outlier can be.
    nearest = _squared_distances(x, np.zeros((1, x.shape[1])))[0]
    centres: list[Array] = []
    for _ in range(k):
        cap = np.quantile(nearest, 0.99) or nearest.max()
        odds = np.minimum(nearest, cap) if centres and cap > 0 else None
        candidates = x[draw(rng.random(4 + int(2 * math.log(k))), len(x), odds)]
        distances = _squared_distances(x, candidates)
        distances = np.minimum(distances, nearest) if centres else distances
        best = np.minimum(distances, cap).sum(1).argmin()
        centres.append(candidates[best])
        nearest = distances[best]
    return np.array(centres)


def starting_mixture(points: Points, k: int, rng: np.random.Generator) -> Parameters:
    sample = points.sample(max(4096, 64 * k))
    median = np.median(sample, axis=0)
    x = (sample - median) / points.spread
    centres = _seed(x, k, rng)
    labels = np.full(len(x), -1)
    for _ in range(_LLOYD_STEPS):
        distances = _squared_distances(x, centres)
        previous, labels = labels, distances.argmin(0)
        nearest = distances.min(0)
        inliers = nearest <= 25 * np.quantile(nearest, 0.99)
        members = (labels == np.arange(k)[:, None]) & inliers
        counts = members.sum(1)
        centres = np.where(counts[:, None] > 0, members @ x / counts.clip(1)[:, None], centres)
        if (labels == previous).all():
            break
    residuals = [x[own] - centre for own, centre in zip(members, centres, strict=True)]
    scatter = np.array([r.T @ r for r in residuals])
    # A little of the average shape keeps a cluster of few distinct points from starting flat.
    average = np.diag(np.diagonal(scatter.sum(0)) / counts.sum())
    covariances = 0.99 * scatter / counts.clip(1)[:, None, None] + 0.01 * average
    return Parameters(
        (counts + 1) / (counts.sum() + k),
        centres * points.spread + median,
        covariances * np.outer(points.spread, points.spread),
    )
