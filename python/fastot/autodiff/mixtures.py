"""Mixtures whose parameters are being tracked, and transport between them."""

from collections.abc import Sequence
from typing import Any

from fastot.arrays import Array
from fastot.autodiff.dispatch import Adapter, adapter
from fastot.autodiff.gaussians import SquaredW2
from fastot.autodiff.results import TrackedTransport, solve_tracked
from fastot.mixture.model import GaussianMixture, checked_shapes
from fastot.mixture.parameters import Parameters
from fastot.mixture.transport import MixtureTransport, solve_gmm
from fastot.transport.inputs import Options


class TrackedMixture(GaussianMixture):
    """It holds the framework's own arrays. All but `solve_gmm` takes them as they are just then."""

    def __init__(self, library: str, arrays: Sequence[Any]):
        self._library, self._arrays = library, arrays

    weights = property(lambda self: self._current()[0])
    means = property(lambda self: self._current()[1])
    covariances = property(lambda self: self._current()[2])
    n_components = property(lambda self: self.means.shape[-2])
    dimension = property(lambda self: self.means.shape[-1])
    _given = property(lambda self: self._plain()._given)
    _parameters = property(lambda self: self._plain()._parameters)
    _origin = property(lambda self: self._plain()._origin)
    _factors = property(lambda self: self._plain()._factors)
    _components = property(lambda self: self._plain()._components)

    def _current(self) -> Sequence[Any]:
        """PyTorch's tensors are converted at each use, as an optimiser changes them in place."""
        return (
            _converted(adapter("torch"), self._arrays) if self._library == "torch" else self._arrays
        )

    def _plain(self, cut_off: bool = False) -> GaussianMixture:
        """Unless it is cut off, this refuses arrays that want a gradient."""
        plain = object.__new__(GaussianMixture)
        plain._check_and_set(
            *(map(adapter(self._library).constant, self._arrays) if cut_off else self._arrays)
        )
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (GaussianMixture,), self._plain(cut_off=True).__getstate__()


def _converted(framework: Adapter, given: Sequence[Any]) -> list[Any]:
    arrays = framework.as_arrays(**dict(zip(Parameters._fields, given, strict=True)))
    return [framework.widest(array) for array in checked_shapes(*arrays)]


def track_mixture(mixture: GaussianMixture, framework: Adapter, *given: Any) -> None:
    """Makes a mixture under construction a tracked one."""
    arrays = _converted(framework, given)
    are_tensors = [hasattr(array, "requires_grad") for array in given]
    sides = list(zip(given, arrays, are_tensors, strict=True))
    if framework.is_concrete(*arrays):
        # In the types that were given, which say how much rounding to allow.
        fixed = [framework.constant(own) if is_tensor else own for own, _, is_tensor in sides]
        object.__new__(GaussianMixture)._check_and_set(*fixed)
    kept = [own if is_tensor else new for own, new, is_tensor in sides]
    mixture.__class__ = TrackedMixture
    TrackedMixture.__init__(mixture, framework.LIBRARY, kept)  # type: ignore[arg-type]


class TrackedMixtureTransport(MixtureTransport):
    _coupling: TrackedTransport

    def __init__(self, gmm0: GaussianMixture, gmm1: GaussianMixture, coupling: TrackedTransport):
        super().__init__(gmm0, gmm1, coupling)
        self._solved_at = self._versions()

    def _versions(self) -> list[object]:
        tracked = [gmm for gmm in (self.gmm0, self.gmm1) if isinstance(gmm, TrackedMixture)]
        return [adapter(gmm._library).versions(gmm._arrays) for gmm in tracked]

    def _export(self, name: str) -> Array:
        return getattr(self._coupling, name)

    def _plain(self) -> MixtureTransport:
        if self._versions() != self._solved_at:
            raise RuntimeError("a mixture was changed in place after the solve: solve again")
        return solve_gmm(
            *(g._plain() if isinstance(g, TrackedMixture) else g for g in (self.gmm0, self.gmm1)),
            reg=float(self.reg),
            unbalanced=self._coupling._call.rhos,
            backend=self._coupling._call.backend,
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
