"""The weighted points that a mixture is fitted to."""

import copy
import math
from functools import cached_property, partial
from typing import Any

import numpy as np

from fastot.arrays import Array, is_lazy
from fastot.backends.interface import Backend, Components, PointOutputs
from fastot.mixture.cloud import Cloud
from fastot.mixture.parameters import Statistics, diagonals
from fastot.sampling import fixed_levels

_SPREAD_SAMPLE = 2048
_NORMAL_IQR = 1.3489795


def _block_sums(
    components: Components, centres: Array, backend: Backend, first: int, x: Array, weights: Array
) -> Array:
    return backend.evaluate_mixture(x, weights, components, PointOutputs(), centres)


class Points:
    """One cloud, or several pooled with equal shares."""

    def __init__(self, clouds: list[Cloud], backend: Backend):
        self.clouds = clouds
        self.backend = backend
        self.d = clouds[0].d
        self.name = " and ".join(cloud.name for cloud in clouds)

    @classmethod
    def from_arrays(
        cls, name: str, x: Any, weight_name: str, weights: Any, backend: Backend
    ) -> "Points":
        if is_lazy(x, weights):
            from fastot.cluster.cloud import ChunkedCloud

            return cls([ChunkedCloud(name, x, weight_name, weights, backend)], backend)
        return cls([Cloud(name, x, weight_name, weights, backend)], backend)

    @property
    def count(self) -> float:
        return sum(cloud.count for cloud in self.clouds)

    def pooled_with(self, other: "Points") -> "Points":
        if self.d != other.d:
            raise ValueError(
                f"{self.name} has dimension {self.d} and {other.name} has {other.d}: "
                "they must agree"
            )
        return Points(self.clouds + other.clouds, self.backend)

    def with_clouds(self, clouds: list[Cloud]) -> "Points":
        """Other points, which keep the columns' units of these."""
        other = copy.copy(self)
        other.clouds, other.spread, other._summary = clouds, self.spread, self._summary
        return other

    def thinned(self, components: int) -> "Points | None":
        """A sample large enough for a rough fit; or None, if it would not be much smaller."""
        size = max(1 << 14, 40 * components * (self.d + 1))
        if self.count < 4 * size or sum(cloud.length for cloud in self.clouds) < size:
            return None
        return self.with_clouds([Cloud(self.name, self.sample(size), "", None, self.backend)])

    def check_enough_for(self, components: int) -> None:
        if components > (size := sum(cloud.size for cloud in self.clouds)):
            raise ValueError(
                f"init has {components} components, more than the {size} points with weight "
                f"in {self.name}: ask for fewer"
            )

    def _sums(self, components: Components, centres: Array | None) -> Array:
        total = 0
        for cloud in self.clouds:
            sums = cloud.total(partial(_block_sums, components, centres))
            if not np.isfinite(sums).all():
                cloud.check_finite()
                raise ValueError(f"the squares of {cloud.name} overflow: scale the points down")
            total += sums / (cloud.mass * len(self.clouds))
        return total

    def statistics(self, components: Components) -> Statistics:
        """The E-step."""
        means, diagonal = components.means, components.whiteners.ndim == 2
        found = Statistics.from_sums(self._sums(components, means), means, diagonal)
        # A mean that moves by very many deviations leaves too few digits in its scatter.
        moves = (found.centres - means) ** 2
        lost = found.mass[:, None] * moves > 1e6 * diagonals(found.scatter)
        if lost.any() and (lost & (moves > self.spread**2)).any():
            sums = self._sums(components, found.centres)
            return Statistics.from_sums(sums, found.centres, diagonal)
        return found

    def log_likelihood(self, components: Components) -> float:
        return float(self._sums(components, None)[0])

    def sample(self, size: int) -> Array:
        """About `size` points on the host, drawn by weight, and the same on every call."""
        levels = fixed_levels(math.ceil(size / len(self.clouds)))
        return np.concatenate([cloud.draw(levels) for cloud in self.clouds], dtype=np.float64)

    @cached_property
    def _summary(self) -> tuple[Array, Array, Array]:
        """Each column's median, its deviation without outliers, and whether quartiles gave that."""
        columns = np.sort(np.ascontiguousarray(self.sample(_SPREAD_SAMPLE).T))
        low, middle, high = (columns[:, columns.shape[1] * quarter // 4] for quarter in (1, 2, 3))
        deviation = (high - low) / _NORMAL_IQR
        if not deviation.all():
            deviation = np.where(
                deviation > 0, deviation, np.abs(columns - middle[:, None]).mean(1)
            )
        if not (deviation.max() < 1e140 and np.abs(middle).max() < 1e140):
            raise ValueError(f"{self.name} has values beyond 1e140: rescale the columns")
        if not deviation.all():
            # The sample can miss a rare value, which a pass over all points does not.
            flat = Components(np.ones(1), middle[None], np.zeros((1, self.d)), np.zeros(1))
            squares = self._sums(flat, flat.means)[2 + self.d :]
            deviation = np.where(deviation > 0, deviation, np.sqrt(squares))
        return middle, deviation, high > low

    @property
    def median(self) -> Array:
        return self._summary[0]

    @property
    def has_quartiles(self) -> Array:
        """(d,): False for a column whose middle half is one value."""
        return self._summary[2]

    @cached_property
    def spread(self) -> Array:
        """(d,): each column's robust deviation; for a constant one, a small part of its value."""
        middle, deviation, _ = self._summary
        spread = np.where(deviation > 0, deviation, 1e-4 * np.abs(middle))
        spread[spread == 0] = spread[spread > 0].min() if spread.any() else 1
        if spread.min() < 1e-140:
            raise ValueError(f"{self.name} has a spread below 1e-140: rescale the columns")
        return spread

    @property
    def total_variance(self) -> float:
        """Robustly estimated; 1 if all points are equal."""
        return float((self._summary[1] ** 2).sum()) or 1.0
