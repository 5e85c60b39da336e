"""The weighted points that a mixture is fitted to."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastot.arrays import Array, as_floats, to_host
from fastot.backends.interface import Backend, Components, PointOutputs
from fastot.errors import check_finite, check_weights
from fastot.mixture.parameters import Statistics
from fastot.sampling import draw, fixed_levels
from fastot.transport.inputs import as_cloud

_SPREAD_SAMPLE = 2048
_NORMAL_IQR = 1.3489795


class _Cloud(NamedTuple):
    name: str
    x: Array
    weights: Array | None
    host_weights: Array | None
    mass: float


class Points:
    """One cloud, or several pooled with equal shares, where the backend can read them."""

    def __init__(self, clouds: list[_Cloud], backend: Backend):
        self._clouds = clouds
        self.backend = backend
        self.d = int(clouds[0].x.shape[1])
        self.name = " and ".join(cloud.name for cloud in clouds)

    @classmethod
    def from_arrays(
        cls, name: str, x: Any, weight_name: str, weights: Any, backend: Backend
    ) -> "Points":
        x = as_cloud(name, x, backend)
        if x.ndim > 2:
            raise ValueError(f"{name} has shape {x.shape}, but must be (n, d): reshape it")
        if weights is None:
            return cls([_Cloud(name, x, None, None, len(x))], backend)
        weights = as_floats(weight_name, weights)
        if weights.shape != (len(x),):
            raise ValueError(f"{weight_name} has shape {weights.shape}, but must be ({len(x)},)")
        on_host = to_host(weights)
        mass = check_weights(weight_name, on_host)
        if not 1e-100 < mass < 1e100:
            raise ValueError(
                f"{weight_name} has mass {mass:g}, outside 1e-100 to 1e100: rescale it"
            )
        return cls([_Cloud(name, x, backend.put(weights), on_host, mass)], backend)

    def pooled_with(self, other: "Points") -> "Points":
        if self.d != other.d:
            raise ValueError(
                f"{self.name} has dimension {self.d} and {other.name} has {other.d}: "
                "they must agree"
            )
        return Points(self._clouds + other._clouds, self.backend)

    def check_enough_for(self, components: int) -> None:
        count = sum(
            len(cloud.x) if cloud.host_weights is None else np.count_nonzero(cloud.host_weights)
            for cloud in self._clouds
        )
        if components > count:
            raise ValueError(
                f"init has {components} components, more than the {count} points with weight "
                f"in {self.name}: ask for fewer"
            )

    def _sums(self, components: Components, centres: Array | None) -> Array:
        total = 0.0
        for cloud in self._clouds:
            sums = self.backend.evaluate_mixture(
                cloud.x, cloud.weights, components, PointOutputs(), centres
            )
            if not np.isfinite(sums).all():
                check_finite(cloud.name, to_host(cloud.x))
                raise ValueError(f"the squares of {cloud.name} overflow: scale the points down")
            total = total + sums / (cloud.mass * len(self._clouds))
        return total

    def statistics(self, components: Components) -> Statistics:
        """The E-step."""
        found = Statistics.from_sums(self._sums(components, components.means), components.means)
        # A mean that moves by very many deviations leaves too few digits in its scatter.
        moves = (found.centres - components.means) ** 2
        lost = found.mass[:, None] * moves > 1e6 * np.diagonal(found.scatter, axis1=1, axis2=2)
        if lost.any() and (lost & (moves > self.spread**2)).any():
            return Statistics.from_sums(self._sums(components, found.centres), found.centres)
        return found

    def log_likelihood(self, components: Components) -> float:
        return float(self._sums(components, None)[0])

    def sample(self, size: int) -> Array:
        """About `size` points on the host, drawn by weight, and the same on every call."""
        levels = fixed_levels(math.ceil(size / len(self._clouds)))
        parts = []
        for cloud in self._clouds:
            parts.append(self.backend.take(cloud.x, draw(levels, len(cloud.x), cloud.host_weights)))
            if not np.isfinite(parts[-1]).all():
                check_finite(cloud.name, to_host(cloud.x))
        return np.concatenate(parts, dtype=np.float64)

    @cached_property
    def _summary(self) -> tuple[Array, Array]:
        """Each column's median, and its deviation estimated so that outliers do not count."""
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
            flat = Components(np.ones(1), middle[None], np.zeros((1, self.d, self.d)), np.zeros(1))
            squares = self._sums(flat, flat.means)[2 + self.d :: self.d + 1]
            deviation = np.where(deviation > 0, deviation, np.sqrt(squares))
        return middle, deviation

    @cached_property
    def spread(self) -> Array:
        """(d,): each column's robust deviation; for a constant one, a small part of its value."""
        middle, deviation = self._summary
        spread = np.where(deviation > 0, deviation, np.where(middle != 0, 1e-4 * np.abs(middle), 1))
        if spread.min() < 1e-140:
            raise ValueError(f"{self.name} has a spread below 1e-140: rescale the columns")
        return spread

    @property
    def total_variance(self) -> float:
        """Robustly estimated; 1 if all points are equal."""
        return float((self._summary[1] ** 2).sum()) or 1.0
