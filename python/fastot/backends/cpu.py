"""The SIMD and OpenMP kernels."""

import numpy as np

from fastot import _cpu
from fastot.arrays import Array, Shape
from fastot.backends.native import NativeBackend
from fastot.memory import cost_budget, host_memory

# Beyond this dimension LAPACK on each pair is faster than Jacobi rotations across pairs.
_MOST_JACOBI_DIMENSIONS = 48


def _nuclear_norms(first: Array, second: Array, shape: Shape) -> Array:
    """Of each first' second. Eigenvalues are quicker than an SVD, but square the condition."""
    norms, d = np.empty(shape), first.shape[-1]
    first, second = (np.broadcast_to(roots, (*shape, d, d)) for roots in (first, second))
    for index in np.ndindex(shape):
        product = first[index].T @ second[index]
        scale = max(np.abs(product).max(), 1e-300)
        product /= scale
        values = np.sqrt(np.linalg.eigvalsh(product.T @ product).clip(1e-60))
        if (values[-1] ** 2 / values).sum() > 1e3 * values.sum():
            values = np.linalg.svd(product, compute_uv=False)
        norms[index] = scale * values.sum()
    return norms


class CpuBackend(NativeBackend):
    name = "cpu"
    module = _cpu

    def cost_budget(self) -> int:
        return cost_budget(min(1 << 30, host_memory() // 8))

    def align(self, first: Array, second: Array, rotate: bool) -> tuple[Array, Array]:
        d = first.shape[-1]
        shape = np.broadcast(first[..., 0, 0], second[..., 0, 0]).shape
        if d > _MOST_JACOBI_DIMENSIONS and not rotate and 0 not in shape:
            return _nuclear_norms(first, second, shape), None
        if d > _MOST_JACOBI_DIMENSIONS or 0 in shape:
            return super().align(first, second, rotate)
        overlaps = np.empty(shape)
        rotations = np.empty((*shape, d, d)) if rotate else None
        _cpu.align(shape, first, second, overlaps, rotations)
        return overlaps, rotations
