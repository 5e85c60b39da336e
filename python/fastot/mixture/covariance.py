"""What a fit allows a covariance to be: its kind, and its floor."""

from typing import NamedTuple

import numpy as np

from fastot.arrays import Array
from fastot.mixture.parameters import diagonals, in_full

KINDS = ("full", "diag", "spherical", "tied")
DEFAULT_FLOOR = 1e-8


class CovarianceRule(NamedTuple):
    spread: Array  # Of each column.
    kind: str = "full"
    floor: float = DEFAULT_FLOOR
    ridge: float = 0.0

    @property
    def is_diagonal(self) -> bool:
        return self.kind in ("diag", "spherical")

    def _of_kind(self, covariances: Array, weights: Array) -> Array:
        """The likeliest covariances of this kind, for components with these."""
        if self.kind == "full":
            return in_full(covariances)
        if self.kind == "tied":
            shared = np.tensordot(weights / weights.sum(), in_full(covariances), 1)
            return np.repeat(shared[None], len(weights), 0)
        variances = diagonals(covariances)
        if self.kind == "diag":
            return variances
        return np.repeat(variances.mean(1, keepdims=True), variances.shape[1], 1)

    def widen(self, covariances: Array, which: Array) -> None:
        """Adds the ridge, in place."""
        if self.ridge:
            identity = 1 if covariances.ndim == 2 else np.eye(covariances.shape[1])
            covariances[which] += self.ridge * identity

    def allowed(self, covariances: Array, weights: Array) -> Array:
        return self.floored(self._of_kind(covariances, weights))

    def floored(self, covariances: Array) -> Array:
        """With no variance, in units of the columns' spreads, below the floor.

        Raising the eigenvalues is the exact M-step under that constraint, so EM still climbs.
        """
        variance = self.spread**2
        if covariances.ndim == 2:
            least = variance.mean() if self.kind == "spherical" else variance
            return np.maximum(covariances, self.floor * least)
        # Float64 cannot factorise a matrix whose eigenvalues span much more than this.
        least = np.maximum(self.floor, 1e-13 * (diagonals(covariances) / variance).sum(1))[:, None]
        lowered = covariances.copy()
        np.einsum("kii->ki", lowered)[...] -= least * variance
        try:
            np.linalg.cholesky(lowered)
        except np.linalg.LinAlgError:
            eigenvalues, vectors = np.linalg.eigh(covariances / np.outer(self.spread, self.spread))
            lift = self.spread[:, None] * vectors * np.sqrt((least - eigenvalues).clip(0))[:, None]
            return covariances + lift @ lift.mT
        return covariances
