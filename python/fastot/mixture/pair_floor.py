"""Keeps the pair fit's steps on the covariances' floor, where they would pass it."""

from collections.abc import Callable

import numpy as np

from fastot.arrays import Array
from fastot.mixture.covariance import CovarianceRule
from fastot.mixture.parameters import diagonals


class Floor:
    """Attributes:
    descent: The step that goes just to the floor, in the directions in which `step` passes it.
    rounding: How far off the floor is found, relative to itself.
    """

    def __init__(self, rule: CovarianceRule, factors: Array, whiteners: Array, step: Array):
        roots = factors / rule.spread[:, None]
        variances, axes = np.linalg.eigh(roots @ roots.mT)
        variances = np.maximum(variances, least := rule.least(factors @ factors.mT))
        axes = whiteners @ (rule.spread[:, None] * axes * np.sqrt(variances)[:, None])
        self._shape, self._start = factors.shape, step.shape[1] - axes[0].size
        wanted, most = diagonals(axes.mT @ self._shapes(step) @ axes), least / variances - 1
        normals = axes * ((wanted < most) & (most > -0.99))[:, None]
        self.rounding = float(
            1e-16 * (variances[:, -1:] / least * normals.any((1, 2))[:, None]).max()
        )
        self._projectors = normals @ normals.mT
        self.descent = self._with_shapes(np.zeros(step.shape), normals * most[:, None] @ normals.mT)
        # Under a very wide component the floor is a share of the trace, and moves with it.
        follows_trace = (1 - (rule.floor / least[:, 0]) ** 2) / variances.sum(1)
        self._drift = follows_trace[:, None, None] * (roots.mT @ roots)

    def _shapes(self, vector: Array) -> Array:
        return vector[:, self._start :].reshape(self._shape)

    def _with_shapes(self, vector: Array, shapes: Array) -> Array:
        return np.concatenate([vector[:, : self._start], shapes.reshape(len(vector), -1)], 1)

    def _projected(self, vector: Array, measure: Array, direction: Array) -> Array:
        shapes = self._shapes(vector)
        carried = np.einsum("kij,kij->k", measure, shapes)[:, None, None] * direction
        across = self._projectors @ shapes @ self._projectors
        return self._with_shapes(vector, shapes - across + carried)

    def felt(self, gradient: Array) -> Array:
        """The gradient along the floor."""
        return self._projected(gradient, self._projectors, self._drift)

    def confine(self, divide: Callable[[Array], Array]) -> Callable[[Array], Array]:
        """From gradients to steps along the floor."""
        return lambda gradient: self._projected(
            divide(self.felt(gradient)), self._drift, self._projectors
        )
