"""A mixture's parameters, and the sums over points that EM needs. All are float64, on the host."""

import math
from typing import NamedTuple

import numpy as np

from fastot.arrays import Array
from fastot.backends.interface import Components

LOG_2PI = math.log(2 * math.pi)


class Parameters(NamedTuple):
    weights: Array  # (K,)
    means: Array  # (K, d)
    covariances: Array  # (K, d, d)

    def components(self) -> Components:
        return components_of(self.weights, self.means, np.linalg.cholesky(self.covariances))


def invert_lower(factors: Array) -> Array:
    # Elimination on the transpose never swaps rows, so the result is exactly triangular.
    return np.linalg.inv(factors.mT).mT


def components_of(weights: Array, means: Array, factors: Array) -> Components:
    """From the Cholesky factors of the covariances."""
    half_log_determinants = np.log(np.diagonal(factors, axis1=1, axis2=2)).sum(1)
    with np.errstate(divide="ignore"):
        offsets = np.log(weights) - half_log_determinants - means.shape[1] / 2 * LOG_2PI
    return Components(weights, means, invert_lower(factors), offsets)


class Statistics(NamedTuple):
    """Each component's share of points whose total weight is 1."""

    log_likelihood: float
    mass: Array  # (K,)
    centres: Array  # (K, d)
    scatter: Array  # (K, d, d): the weighted sum of squares about the centres.

    @classmethod
    def from_sums(cls, sums: Array, means: Array) -> "Statistics":
        """From a backend's sums, which are about `means`."""
        k, d = means.shape
        mass, first = sums[1 : 1 + k], sums[1 + k : 1 + k + k * d].reshape(k, d)
        shift = first / np.maximum(mass, 1e-300)[:, None]
        second = sums[1 + k + k * d :].reshape(k, d, d)
        return cls(float(sums[0]), mass, means + shift, second - first[:, :, None] * shift[:, None])
