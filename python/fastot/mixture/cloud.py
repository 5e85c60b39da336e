"""One weighted cloud, of which a fit may leave out a few rows."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastot.arrays import Array
from fastot.backends.interface import Backend
from fastot.errors import check_finite, check_signs
from fastot.mixture.rows import Rows, spans
from fastot.sampling import draw
from fastot.transport.inputs import shaped_as_cloud


class Cloud:
    """Attributes:
    mass: The sum of the weights.
    size: The number of points with weight.
    count: How many observations they stand for: the mass if the weights are whole numbers.
    left_out: The rows that `blocks` passes over, in order.
    """

    def __init__(self, name: str, x: Any, weight_name: str, weights: Any, backend: Backend):
        self.name = name
        self.x = Rows(name, x, backend)
        self.x.array = shaped_as_cloud(name, self.x.array)
        if self.x.array.ndim > 2:
            raise ValueError(
                f"{name} has shape {self.x.array.shape}, but must be (n, d): reshape it"
            )
        self.length, self.d = map(int, self.x.array.shape)
        self.mass = self.count = float(self.length)
        self.size = self.length
        self.left_out = np.empty(0, np.int64)
        self.weights = None if weights is None else Rows(weight_name, weights, backend)
        if self.weights is not None:
            self._weigh(self.weights)

    def _weigh(self, weights: Rows) -> None:
        if weights.array.shape != (self.length,):
            raise ValueError(
                f"{weights.name} has shape {weights.array.shape}, but must be ({self.length},)"
            )
        self.mass, self.size, are_whole = 0.0, 0, True
        for first, block in weights.host_blocks():
            self.mass += check_signs(weights.name, block, first=first)
            self.size += int(np.count_nonzero(block))
            are_whole = are_whole and bool((block == block.round()).all())
        if self.mass == 0:
            raise ValueError(f"{weights.name} has no mass: not all weights can be zero")
        if not 1e-100 < self.mass < 1e100:
            raise ValueError(
                f"{weights.name} has mass {self.mass:g}, outside 1e-100 to 1e100: rescale it"
            )
        self.count = self.mass if are_whole else float(self.size)

    def blocks(self, most_rows: int | None = None) -> Iterator[tuple[slice, Array, Array | None]]:
        """The rows' span, their points and their weights, where the backend can read them."""
        arrays = [self.x] if self.weights is None else [self.x, self.weights]
        lengths = [rows.block_length for rows in arrays if not rows.is_ready]
        length, begin = min([most_rows or self.length, *lengths]), 0
        for end in (*self.left_out.tolist(), self.length):
            for span in spans(begin, end, length):
                yield span, self.x[span], None if self.weights is None else self.weights[span]
            begin = end + 1

    def weights_at(self, rows: Array) -> Array:
        return np.ones(len(rows)) if self.weights is None else self.weights.take(rows).astype(float)

    def count_of(self, weights: Array) -> float:
        return float(weights.sum() if self.count == self.mass else np.count_nonzero(weights))

    def without(self, rows: Array) -> "Cloud":
        rest, weights = copy.copy(self), self.weights_at(rows)
        rest.left_out = np.union1d(self.left_out, rows)
        rest.mass = self.mass - float(weights.sum())
        rest.count = self.count - self.count_of(weights)
        return rest

    def draw(self, levels: Array) -> Array:
        """The points, on the host, in which the running weight passes each of the sorted levels."""
        if self.weights is None:
            rows = draw(levels, self.length, None)
        else:
            marks = levels * math.fsum(
                block.sum(dtype=float) for _, block in self.weights.host_blocks()
            )
            rows, before = np.zeros(len(levels), np.int64), 0.0
            for _, block in self.weights.host_blocks():
                running = before + np.cumsum(block, dtype=float)
                rows += np.searchsorted(running, marks, side="right")
                before = running[-1]
        points = self.x.take(rows[~np.isin(rows, self.left_out)])
        if not np.isfinite(points).all():
            self.check_finite()
        return points

    def check_finite(self) -> None:
        for first, block in self.x.host_blocks():
            check_finite(self.name, block, first=first)
