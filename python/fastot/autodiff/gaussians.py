"""Distances between Gaussians, and between mixtures, for arrays that are being tracked."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastot.arrays import Array, export, float_type, to_host
from fastot.autodiff.dispatch import Adapter, adapter
from fastot.autodiff.operation import Arrays, Operation, Spec, home_of
from fastot.autodiff.results import TrackedTransport, aligned, solve_tracked
from fastot.backends import choose_backend
from fastot.mixture import gaussians
from fastot.mixture.model import GaussianMixture, checked_shapes
from fastot.mixture.transport import MixtureTransport, solve_gmm
from fastot.transport.inputs import Options, broadcast_batches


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
    return framework.apply(operation, *aligned(arrays, operation.ranks))[0]


class TrackedMixture(GaussianMixture):
    """It holds the framework's own arrays. All but `solve_gmm` takes them as they are just then."""

    def __init__(self, library: str, arrays: Sequence[Any]):
        self._library, self._arrays = library, arrays

    weights = property(lambda self: self._arrays[0])
    means = property(lambda self: self._arrays[1])
    covariances = property(lambda self: self._arrays[2])
    n_components = property(lambda self: self.means.shape[-2])
    dimension = property(lambda self: self.means.shape[-1])
    _given = property(lambda self: self._plain()._given)
    _parameters = property(lambda self: self._plain()._parameters)
    _origin = property(lambda self: self._plain()._origin)
    _factors = property(lambda self: self._plain()._factors)
    _components = property(lambda self: self._plain()._components)

    def _plain(self, cut_off: bool = False) -> GaussianMixture:
        """Unless it is cut off, this refuses arrays that want a gradient."""
        plain = object.__new__(GaussianMixture)
        plain._check_and_set(
            *(map(adapter(self._library).constant, self._arrays) if cut_off else self._arrays)
        )
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (GaussianMixture,), self._plain(cut_off=True).__getstate__()


def track_mixture(mixture: GaussianMixture, framework: Adapter, **given: Any) -> None:
    """Makes a mixture under construction a tracked one."""
    weights, means, covariances = framework.as_arrays(**given)
    arrays = [framework.widest(array) for array in checked_shapes(weights, means, covariances)]
    mixture.__class__ = TrackedMixture
    TrackedMixture.__init__(mixture, framework.LIBRARY, arrays)  # type: ignore[arg-type]
    if framework.is_concrete(weights, means, covariances):
        object.__new__(GaussianMixture)._check_and_set(
            *map(framework.constant, framework.as_arrays(**given))
        )


class TrackedMixtureTransport(MixtureTransport):
    _coupling: TrackedTransport

    def _export(self, name: str) -> Array:
        return getattr(self._coupling, name)

    def _plain(self) -> MixtureTransport:
        return solve_gmm(
            *(g._plain() if isinstance(g, TrackedMixture) else g for g in (self.gmm0, self.gmm1)),
            reg=float(self.reg),
            unbalanced=self._coupling._call.rhos,
        )

    def map(self, x: Any, rng: Any = None, *, backend: str | None = None) -> Array:
        return self._plain().map(x, rng, backend=backend)

    def interpolate(self, t: float) -> GaussianMixture:
        return self._plain().interpolate(t)


def solve_gmm_tracked(
    gmm0: GaussianMixture, gmm1: GaussianMixture, reg: Any, unbalanced: Any, backend: str | None
) -> MixtureTransport:
    framework = adapter(
        next(gmm._library for gmm in (gmm0, gmm1) if isinstance(gmm, TrackedMixture))
    )
    named = {
        f"gmm{side}.{name}": getattr(gmm, name)
        if isinstance(gmm, TrackedMixture)
        else getattr(gmm._given, name)
        for side, gmm in enumerate((gmm0, gmm1))
        for name in ("weights", "means", "covariances")
    }
    a, means0, covariances0, b, means1, covariances1 = framework.as_arrays(**named)
    operation = SquaredW2(backend, (covariances0.ndim == 2, covariances1.ndim == 2))
    cost = framework.apply(
        operation, means0[:, None], covariances0[:, None], means1[None], covariances1[None]
    )[0]
    options = Options(reg, unbalanced, False, "tight", None, backend, False)
    return TrackedMixtureTransport(
        gmm0, gmm1, solve_tracked(framework, False, "given", cost, None, a, b, None, options)
    )
