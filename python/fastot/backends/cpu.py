"""The SIMD and OpenMP kernels."""

import numpy as np

from fastot import _cpu
from fastot.arrays import Array
from fastot.backends.native import NativeBackend
from fastot.memory import cost_budget, host_memory

# Beyond this dimension LAPACK on each pair is faster than Jacobi rotations across pairs.
_MOST_JACOBI_DIMENSIONS = 48


class CpuBackend(NativeBackend):
    name = "cpu"
    module = _cpu

    def cost_budget(self) -> int:
        return cost_budget(min(1 << 30, host_memory() // 8))

    def align(self, first: Array, second: Array, rotate: bool) -> tuple[Array, Array | None]:
        d = first.shape[-1]
        shape = np.broadcast(first[..., 0, 0], second[..., 0, 0]).shape
        if d > _MOST_JACOBI_DIMENSIONS or 0 in shape:
            return super().align(first, second, rotate)
        overlaps = np.empty(shape)
        rotations = np.empty((*shape, d, d)) if rotate else None
        _cpu.align(shape, first, second, overlaps, rotations)
        return overlaps, rotations
