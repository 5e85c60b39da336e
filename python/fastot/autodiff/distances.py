"""Pairwise calls on arrays that are being tracked, and their result."""

from collections.abc import Sequence
from typing import Any

from fastot.arrays import Array, borrow, common_origin, is_half, is_sparse, to_host
from fastot.autodiff.call import Call
from fastot.autodiff.dispatch import Adapter, adapter
from fastot.autodiff.operation import revealed
from fastot.autodiff.pairwise import Pairwise
from fastot.backends.pairs import PairResults
from fastot.transport import inputs, measures
from fastot.transport.distances import Distances


class TrackedDistances(Distances):
    def __init__(self, library: str, reg: float | None, outputs: Sequence[Any]):
        self._library, self._given_reg, self._outputs = library, reg, outputs

    def __getattr__(self, name: str) -> Array:
        if name in PairResults._fields:
            return self._outputs[PairResults._fields.index(name)]
        raise AttributeError(f"Distances has no {name!r}, and keeps no plan or potential")

    @property
    def reg(self) -> float:  # type: ignore[override]
        return self._plain().reg if self._given_reg is None else self._given_reg

    def _plain(self) -> Distances:
        arrays = [adapter(self._library).constant(array) for array in self._outputs]
        origin = common_origin(value=arrays[0])
        found = [borrow(array, origin) for array in arrays]
        reg = self._given_reg
        reg = float(to_host(revealed(found[-1]))[0]) if reg is None else reg
        return Distances(PairResults(*found[: len(PairResults._fields)]), reg, origin)

    def __repr__(self) -> str:
        return f"Distances(shape={tuple(self.value.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (Distances,), self._plain().__getstate__()


def _run(framework: Adapter, operation: Pairwise, *arrays: Any) -> Distances:
    return TrackedDistances(
        framework.LIBRARY, operation.call.reg, framework.apply(operation, *arrays)
    )


def _shape(counts: list[int], paired: bool) -> tuple[int, ...]:
    return (counts[0],) if paired else (counts[0], counts[-1])


def pairwise_tracked(
    framework: Adapter,
    rows: dict[str, Any],
    bins: Any,
    metric: str,
    debias: bool,
    paired: bool,
    options: inputs.Options,
) -> Distances:
    """`rows` are the sources and the targets, and `bins` the cost or the points."""
    call = Call.of(metric, debias, any(map(is_half, rows.values())), options)
    sparse_rows = [value if is_sparse(value) else None for value in rows.values()]
    dense = {name: None if is_sparse(value) else value for name, value in rows.items()}
    bins, *weights = framework.as_arrays(
        **{"cost" if metric == "given" else "points": bins}, **dense
    )
    bins = bins if metric == "given" else inputs.shaped_as_cloud("points", bins)
    sides: list[Any] = [
        s if w is None else w
        for w, s in zip(weights, sparse_rows, strict=True)
        if w is not None or s is not None
    ]
    widths = tuple(bins.shape) if metric == "given" else (bins.shape[0],) * 2
    if (
        bins.ndim != 2
        or any(side.ndim not in (1, 2) for side in sides)
        or (sides[0].shape[-1], sides[-1].shape[-1]) != widths
    ):
        shapes = " and ".join(str(tuple(side.shape)) for side in sides)
        raise ValueError(
            f"histograms of shape {shapes} do not fit bins of shape {tuple(bins.shape)}"
        )
    shape = _shape([side.shape[0] if side.ndim == 2 else 1 for side in sides], paired)
    operation = Pairwise(call, shape, len(sides) == 1, None, (sparse_rows[0], sparse_rows[1]))
    return _run(
        framework, operation, bins, None, *(w if w is None else w.reshape(-1) for w in weights)
    )


def pairwise_sample_tracked(
    framework: Adapter,
    given: dict[str, Any],
    metric: str,
    debias: bool,
    paired: bool,
    options: inputs.Options,
) -> Distances:
    """`given` are the sources, their weights, the targets and theirs, each a list or an array."""
    _, a, y, b = given.values()
    call = Call.of(
        metric, debias, measures.mass_tolerance(a, b) > inputs.mass_tolerance(False), options
    )
    named: dict[str, Any] = {}
    for name, value in given.items():
        named |= (
            {f"{name}[{k}]": item for k, item in enumerate(value)}
            if isinstance(value, list)
            else {name: value}
        )
    converted, flat, sizes = iter(framework.as_arrays(**named)), [], []
    for name, value in given.items():
        is_points = "weights" not in name
        if isinstance(value, list):
            items = [next(converted) for _ in value]
            items = (
                [inputs.shaped_as_cloud(f"{name}[{k}]", v) for k, v in enumerate(items)]
                if is_points
                else items
            )
            if len({item.shape[1:] for item in items}) != 1 or items[0].ndim != 1 + is_points:
                raise ValueError(f"{name} must be arrays that differ only in their first axis")
            flat.append(framework.concatenate(items))
            sizes.append(tuple(len(item) for item in items))
        else:
            stack = next(converted)
            flat.append(None if stack is None else stack.reshape(-1, *stack.shape[2:]))
            sizes.append(() if stack is None else (stack.shape[1],) * len(stack))
        if not is_points and value is not None and sizes[-1] != sizes[-2]:
            raise ValueError(f"{name} must have an entry for each point of each cloud")
    shape = _shape([len(own) for own in sizes[::2] if own], paired)
    operation = Pairwise(call, shape, y is None, (sizes[0], sizes[2]))
    return _run(framework, operation, flat[0], flat[2], flat[1], flat[3])
