"""Batches of transport problems and divergences, block by block."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from fastot.arrays import Array, float_type
from fastot.cluster.tasks import LazyResult, as_lazy, meta_like, one_thread, renumbering
from fastot.transport import inputs
from fastot.transport.auto_reg import SHARE, auto_reg, sampled_problems
from fastot.transport.result import READING_AXES, READING_TYPES

_SUMMARY = ["value", "marginal_error", "n_iter", "converged", "grad_a", "grad_b"]
_OF_A_PLAN = [
    "mass",
    "value_linear",
    "potential_a",
    "potential_b",
    "marginal_a",
    "marginal_b",
    "plan",
]


def _naming(locate: Callable[[list[int]], list[int]]) -> Any:
    def replace(match: re.Match[str]) -> str:
        index = tuple(map(int, locate([int(k) for k in re.findall(r"\d+", match[0])])))
        return f"in problem {index[0] if len(index) == 1 else index}"

    return renumbering(r"in problem (\d+|\([\d, ]+\))", replace)


def _solve_block(solve: Callable[..., Any], *arrays: Array) -> Any:
    """After x (or the cost), y, a and b come the block's numbers along each axis of the batch."""
    with (
        one_thread(),
        _naming(lambda index: [axis[k] for axis, k in zip(arrays[4:], index, strict=True)]),
    ):
        return solve(*arrays[:4])


def _read(name: str, result: Any) -> Array:
    with one_thread():
        return getattr(result, name)


def _auto_reg(metric: str, arrays: list[Any], batch: tuple[int, ...], options: Any) -> float:
    index = np.unravel_index(sampled_problems(math.prod(batch)), batch) if batch else ()
    places = list(zip(*index, strict=True)) or [()]

    def sample(array: Any, rank: int) -> Any:
        if array is None or array.ndim == rank:
            return array
        whole = da.broadcast_to(array, (*batch, *array.shape[-rank:]))
        return da.stack([whole[place] for place in places])

    x, y, a, b = dask.compute(*map(sample, arrays, (2, 2, 1, 1)))
    with _naming(lambda index: list(places[index[0]])):
        return auto_reg(*inputs.prepare(metric, x, y, a, b, options)[:2])


def solve_lazy(
    solve: Callable[..., Any], debias: bool, metric: str, given: list[Any], options: inputs.Options
) -> Any:
    """`solve` takes x (or the cost), y, a, b and `options`."""
    names = "cost" if metric == "given" else "x", "y", "a", "b"
    x, y, a, b = map(as_lazy, names, given)
    if y is not None:
        x, y = inputs.shaped_as_cloud("x", x), inputs.shaped_as_cloud("y", y)
    inputs.check_shapes(x, y, a, b)
    cores = dict(zip(names, ("nm" if y is None else "nd", "md", "n", "m"), strict=True))
    arrays = {
        name: array.rechunk({-1 - k: -1 for k in range(len(cores[name]))})
        for name, array in zip(names, (x, y, a, b), strict=True)
        if array is not None
    }
    leading = {name: array.shape[: -len(cores[name])] for name, array in arrays.items()}
    batch, reg = inputs.broadcast_batches(**leading), inputs.as_reg(options.reg)
    inputs.as_penalties(options.unbalanced, reg)
    if math.isnan(reg):
        reg = _auto_reg(metric, [*map(arrays.get, names)], batch, options) if all(batch) else SHARE

    axes = tuple(f"batch{axis}" for axis in range(len(batch)))
    operands: list[Any] = []
    for name in names:
        index = (*axes[len(axes) - len(leading.get(name, ())) :], *cores[name])
        operands += [arrays[name], index] if name in arrays else [None, None]
    for axis, size in zip(axes, batch, strict=True):
        operands += [da.arange(size, chunks=-1), (axis,)]
    local = partial(solve, options=options._replace(reg=reg, progress=False))
    results = da.blockwise(
        partial(_solve_block, local),
        axes,
        *operands,
        concatenate=True,
        meta=np.empty(0, object),
        token="solve",
    )

    sizes = dict(zip("nmd", (*inputs.sizes_of(x, y), x.shape[-1]), strict=True))

    def field(name: str) -> Any:
        tail, dtype = (
            READING_AXES.get(name, ""),
            READING_TYPES.get(name, float_type(x, y)),
        )
        meta = meta_like([*arrays.values()], len(axes) + len(tail), dtype)
        new_axes = {axis: sizes[axis] for axis in tail}
        return da.blockwise(
            partial(_read, name),
            (*axes, *tail),
            results,
            axes,
            new_axes=new_axes,
            meta=meta,
            token=name,
        )

    fields = _SUMMARY + ([] if debias else _OF_A_PLAN) + ([] if y is None else ["grad_x", "grad_y"])
    return LazyResult("Divergence" if debias else "Transport", reg, {n: field(n) for n in fields})
