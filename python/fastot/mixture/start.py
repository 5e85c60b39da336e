"""A first mixture, from k-means++ on a sample, in units of each column's spread."""

import math
from typing import Any

import numpy as np

from fastot.arrays import Array
from fastot.backends import CPU
from fastot.mixture.covariance import CovarianceRule
from fastot.mixture.parameters import Parameters, in_full
from fastot.mixture.points import Points
from fastot.sampling import draw

_LLOYD_STEPS = 10


class _Sample:
    """Points about their median, in float32: a start needs no more."""

    def __init__(self, points: Points, components: int):
        self.points = points
        scaled = (points.sample(max(2048, 32 * components)) - points.median) / points.spread
        self.x = scaled.clip(-1e12, 1e12).astype(np.float32)
        self.norms = np.einsum("ij,ij->i", self.x, self.x)

    def squared_distances(self, centres: Array) -> Array:
        """(centres, points)."""
        distances = -2 * centres @ self.x.T
        distances += self.norms
        distances += np.einsum("ij,ij->i", centres, centres)[:, None]
        return np.maximum(distances, 0, out=distances)

    def seed(self, k: int, rng: np.random.Generator) -> Array:
        """Greedy k-means++ in which no point counts for more than the 1% farthest."""
        # The first distances are those to the median, which no outlier can be.
        nearest = self.norms
        centres: list[Array] = []
        for _ in range(k):
            cap = _all_but_the_farthest(nearest) or nearest.max()
            odds = np.minimum(nearest, cap) if centres and cap > 0 else None
            candidates = self.x[draw(rng.random(4 + int(2 * math.log(k))), len(self.x), odds)]
            distances = self.squared_distances(candidates)
            distances = np.minimum(distances, nearest) if centres else distances
            best = np.minimum(distances, cap).sum(1).argmin()
            centres.append(candidates[best])
            nearest = distances[best]
        return np.array(centres)

    def members(self, centres: Array) -> Array:
        """(centres, points): whether each point is nearest to each centre, and no outlier."""
        distances = self.squared_distances(centres)
        nearest = distances.min(0)
        return (distances == nearest) & (nearest <= 25 * _all_but_the_farthest(nearest))

    def settle(self, centres: Array) -> Array:
        for _ in range(_LLOYD_STEPS):
            members, previous = self.members(centres).astype(np.float32), centres
            counts = members.sum(1, keepdims=True)
            centres = np.where(counts > 0, members @ self.x / np.maximum(counts, 1), centres)
            if (centres == previous).all():
                break
        return centres

    def mixture(self, centres: Array, diagonal: bool) -> Parameters:
        members, spread = self.members(centres), self.points.spread
        counts = members.sum(1)
        residuals = [
            (self.x[own].astype(float) - centre) * spread
            for own, centre in zip(members, centres, strict=True)
        ]
        squares = np.array([np.einsum("ij,ij->j", r, r) for r in residuals])
        scatter = squares if diagonal else np.array([r.T @ r for r in residuals])
        # Some of the average shape keeps a cluster of few distinct points from starting flat.
        average = squares.sum(0, keepdims=True) / counts.sum()
        shares = 0.01 + 0.99 * (1 if diagonal else len(spread)) / (counts + len(spread))
        own = (scatter.T * (1 - shares) / counts.clip(1)).T
        covariances = own + (shares * (average if diagonal else in_full(average)).T).T
        weights = (counts + 1) / (counts.sum() + len(centres))
        return Parameters(weights, centres * spread + self.points.median, covariances)


def _all_but_the_farthest(distances: Array) -> float:
    rank = len(distances) * 99 // 100
    return float(np.partition(distances, rank)[rank])


def starting_mixture(
    points: Points, k: int, rng: np.random.Generator, diagonal: bool
) -> Parameters:
    sample = _Sample(points, k)
    return sample.mixture(sample.settle(sample.seed(k, rng)), diagonal)


def start_around(
    x: Array, weights: Any, k: int, means: Array | bool, kind: str, rng: np.random.Generator
) -> Parameters:
    """A start around these means; or with True around random points; or with False as usual."""
    points = Points.from_arrays("X", x, "sample_weight", weights, CPU)
    points.check_enough_for(k)
    rule, sample = CovarianceRule(points.spread, kind), _Sample(points, k)
    if isinstance(means, bool):
        distinct = np.unique(sample.x, axis=0)
        centres = (
            rng.choice(distinct, k, replace=len(distinct) < k)
            if means
            else sample.settle(sample.seed(k, rng))
        )
    else:
        centres = ((means - points.median) / points.spread).clip(-1e12, 1e12).astype(np.float32)
    start = sample.mixture(centres, rule.is_diagonal)
    return start._replace(covariances=rule.allowed(start.covariances, start.weights))
