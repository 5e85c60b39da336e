"""Distances between Gaussians, for arrays that are being tracked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastot.arrays import Array, export, float_type, to_host
from fastot.autodiff.dispatch import Adapter
from fastot.autodiff.operation import Arrays, Operation, Spec, home_of
from fastot.autodiff.results import with_equal_ranks
from fastot.backends import choose_backend
from fastot.mixture import gaussians
from fastot.transport.inputs import broadcast_batches


@dataclass(frozen=True, eq=False)
class SquaredW2(Operation):
    """From two means and covariances, each of which may be the vector of a diagonal."""

    backend: str | None
    are_diagonal: tuple[bool, bool] = (False, False)

    @property
    def ranks(self) -> tuple[int, ...]:
        return 1, 2 - self.are_diagonal[0], 1, 2 - self.are_diagonal[1]

    def specs(self, inputs: Sequence[Any]) -> list[Spec]:
        named = zip(("mean0", "cov0", "mean1", "cov1"), inputs, self.ranks, strict=True)
        batch = broadcast_batches(**{name: a.shape[: a.ndim - rank] for name, a, rank in named})
        return [Spec(batch, float_type(*inputs))]

    def _on_host(self, inputs: Arrays) -> list[Array]:
        arrays = [to_host(array) for array in inputs]
        for k in (1, 3):
            if self.are_diagonal[k // 2]:
                arrays[k] = arrays[k][..., None] * np.eye(
                    arrays[k].shape[-1], dtype=arrays[k].dtype
                )
        return arrays

    def forward(self, inputs: Arrays) -> Arrays:
        squares = gaussians.gaussian_w2_squared(*self._on_host(inputs), backend=self.backend)
        return [export(np.asarray(squares), home_of(inputs[0]))]

    def backward(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, needed: Sequence[bool]
    ) -> Arrays:
        """The gradient in a covariance is 1 less the optimal map's matrix from it."""
        arrays, home = self._on_host(inputs), home_of(inputs[0])
        sides = [
            gaussians.as_gaussians(side, *arrays[2 * side : 2 * side + 2])[0] for side in (0, 1)
        ]
        scale, found = to_host(cotangents[0])[..., None], []
        for side, (own, other) in enumerate((sides, sides[::-1])):
            slopes = None
            if needed[2 * side + 1]:
                gaussians.require_regular(f"cov{side}", arrays[2 * side + 1], "a gradient in it")
                linear = gaussians.affine_maps(
                    own, other, choose_backend(self.backend, home).on_host()
                )[0]
                slopes = scale[..., None] * (np.eye(linear.shape[-1]) - linear)
                slopes = export(
                    slopes.diagonal(0, -2, -1).copy() if self.are_diagonal[side] else slopes, home
                )
            found += [export(2 * scale * (own.means - other.means), home), slopes]
        return found


def w2_tracked(framework: Adapter, given: dict[str, Any], backend: str | None) -> Any:
    arrays = framework.as_arrays(**given)
    for side in (0, 1):
        mean, cov = arrays[2 * side : 2 * side + 2]
        arrays[2 * side : 2 * side + 2] = gaussians.shaped_as_gaussians(side, mean, cov)
    operation = SquaredW2(backend)
    return framework.apply(operation, *with_equal_ranks(arrays, operation.ranks))[0]
