"""The Sinkhorn divergence, from the values of its three problems."""

from typing import Any

import numpy as np

from fastot.arrays import Array


def debiased(
    values: tuple[Any, Any, Any], masses: tuple[Any, Any], reg: float, balanced: bool, doubt: float
) -> Array:
    """`values` are between a and b, a and a, and b and b.

    A result that is negative by less than `doubt` times the last two says nothing of the cost, and
    becomes 0.
    """
    (cross, first, second), (mass, other) = values, masses
    bound = np.inf if doubt == np.inf else doubt * (abs(first) + abs(second)) * (reg > 0)
    if balanced:
        # b is rescaled to a's mass, and so must its own term be.
        second = mass / other * second + reg * mass * (mass - other - np.log(mass / other))
    else:
        second = second - reg * (mass - other) ** 2
    value = cross - first / 2 - second / 2
    return np.where((value < 0) & (value > -bound), 0, value)
