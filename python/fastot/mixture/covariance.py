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
    floor: Array = DEFAULT_FLOOR  # One number, or for full covariances one each.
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

    def least(self, covariances: Array) -> Array:
        """(K, 1): the floor under full covariances."""
        # Float64 cannot factorise a matrix whose eigenvalues span much more than this.
        # The two bounds meet smoothly, as a step could not follow a kink.
        return np.hypot(self.floor, 1e-13 * (diagonals(covariances) / self.spread**2).sum(1))[
            :, None
        ]

    def holds(self, covariances: Array) -> bool:
        """Whether full covariances are above the floor."""
        lowered = covariances.copy()
        np.einsum("kii->ki", lowered)[...] -= self.least(covariances) * self.spread**2
        try:
            np.linalg.cholesky(lowered)
        except np.linalg.LinAlgError:
            return False
        return True

    def floored(self, covariances: Array) -> Array:
        """With no variance, in units of the columns' spreads, below the floor.

        Raising the eigenvalues is the exact M-step under that constraint, so EM still climbs.
        """
        if covariances.ndim == 2:
            units = (self.spread**2).mean() if self.kind == "spherical" else self.spread**2
            return np.maximum(covariances, self.floor * units)
        if self.holds(covariances):
            return covariances
        eigenvalues, vectors = np.linalg.eigh(covariances / np.outer(self.spread, self.spread))
        lacking = (self.least(covariances) - eigenvalues).clip(0)
        lift = self.spread[:, None] * vectors * np.sqrt(lacking)[:, None]
        return covariances + lift @ lift.mT
