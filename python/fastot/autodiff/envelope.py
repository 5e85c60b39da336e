"""The gradients of a value. It is a minimum, so the plan's own change does not count."""

from collections.abc import Sequence

from fastot.arrays import FLOAT64, Array, export
from fastot.autodiff.operation import home_of, namespace
from fastot.transport.divergence_result import Divergence
from fastot.transport.result import Transport


def _in_weights(result: Transport | Divergence, side: str, weights: Array) -> Array:
    problem, slopes = result._problem, getattr(result, f"grad_{side}")
    if not (problem.normalize and problem.balanced):
        return slopes
    # These sum to zero, but here the scale of the weights is free, and must not matter.
    level = (weights * slopes).sum(-1, keepdims=True, dtype=FLOAT64) / weights.sum(
        -1, keepdims=True
    )
    return slopes - (level * (weights > 0) if problem.has_padding else level)


def _in_cost(result: Transport | Divergence, like: Array) -> Array:
    if isinstance(result, Transport):
        return result.plan
    cross, first, second = (export(part.plan, home_of(like)) for part in result._parts)
    mass, other = result._masses
    scale = namespace(like).asarray(mass / other if result._problem.balanced else 1.0)
    return cross - (first + scale[..., None, None] * second) / 2


def value_gradients(
    result: Transport | Divergence,
    inputs: Sequence[Array],
    cotangent: Array,
    needed: Sequence[bool],
) -> list[Array]:
    """In x (or the cost), y, a and b, which are the first `inputs`."""
    x, y, a, b = inputs[:4]
    for_vectors, for_matrices = cotangent[..., None], cotangent[..., None, None]
    return [
        for_matrices * (_in_cost(result, x) if y is None else result.grad_x) if needed[0] else None,
        for_matrices * result.grad_y if needed[1] else None,
        for_vectors * _in_weights(result, "a", a) if needed[2] else None,
        for_vectors * _in_weights(result, "b", b) if needed[3] else None,
    ]
