"""Distances between many measures, for arrays that are being tracked.

The forward pass keeps no potentials, so the backward pass solves the pairs again, a block at a
time, and only those whose cotangent is not zero.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastot.arrays import Array, borrow, common_origin, float_type, is_half, is_sparse, to_host
from fastot.autodiff.dispatch import Adapter, adapter
from fastot.autodiff.envelope import value_gradients
from fastot.autodiff.operation import Arrays, Operation, Spec, hidden, home_of, namespace, revealed
from fastot.autodiff.transport import Call, reading_gradients
from fastot.backends.pairs import PairResults
from fastot.transport import divergence, inputs, measures, solve
from fastot.transport.distances import Distances
from fastot.transport.divergence import Divergence
from fastot.transport.pairwise import pairwise, pairwise_sample

_BLOCK_ENTRIES = 1 << 21


class _Side(NamedTuple):
    """Measure k has the entries from starts[k] on. Entry e is weights[e], on row rows[e]."""

    starts: Array
    rows: Array
    weights: Array  # Or None for uniform.
    places: Array  # Of the entries, in the flattened weights that were given.

    def padded(self, chosen: Array, xp: Any) -> tuple[Array, Array, Array, Array]:
        """The chosen measures' rows, weights and places, and where they are not padding."""
        first, sizes = self.starts[chosen, None], np.diff(self.starts)[chosen, None]
        is_entry = np.arange(sizes.max()) < sizes
        entries = first + np.arange(sizes.max()) * is_entry
        weights = (
            xp.asarray(1 / sizes) if self.weights is None else self.weights[xp.asarray(entries)]
        )
        found = map(xp.asarray, (self.rows[entries], self.places[entries], is_entry))
        rows, places, is_entry = found
        return rows, weights * is_entry, places, is_entry


def _histograms(rows: Any, keeps_empty_bins: bool, xp: Any) -> _Side:
    if is_sparse(rows):
        rows = rows.reshape(-1, rows.shape[-1]).tocsr()
        return _Side(rows.indptr, rows.indices, xp.asarray(rows.data.astype(float)), rows.indices)
    width = rows.shape[-1]
    places = np.arange(rows.size) if keeps_empty_bins else np.flatnonzero(to_host(rows))
    starts = np.searchsorted(places, np.arange(0, rows.size + 1, width))
    return _Side(starts, places % width, rows.reshape(-1)[xp.asarray(places)], places)


@dataclass(frozen=True, eq=False)
class Pairwise(Operation):
    """From each side's points (or the cost) and each side's weights, to PairResults and reg.

    Histograms have no second points. Clouds are one after the other, with these `sizes`.
    """

    call: Call
    shape: tuple[int, ...]
    same: bool
    sizes: tuple[tuple[int, ...], tuple[int, ...]] | None
    sparse_rows: tuple[Any, Any] = (None, None)
    ranks = (2, 2, 1, 1)
    constants = (2,)
    takes_batches = False

    def specs(self, inputs: Sequence[Any]) -> list[Spec]:
        dtype = float_type(*inputs[:2])
        kinds = dtype, dtype, dtype, np.int32, bool
        return [*(Spec(self.shape, kind) for kind in kinds), Spec((2,), np.int32)]

    def _rows(self, inputs: Arrays) -> list[Any]:
        widths = inputs[0].shape if self.call.metric == "given" else [len(inputs[0])] * 2
        return [
            s if w is None else w.reshape(-1, width)
            for w, s, width in zip(inputs[2:], self.sparse_rows, widths, strict=True)
        ]

    def forward(self, inputs: Arrays) -> Arrays:
        call, xp = self.call, namespace(inputs[0])
        options = {**call.keywords(), "debias": call.debias, "paired": len(self.shape) == 1}
        if self.sizes is None:
            bins = (
                {"cost": inputs[0]}
                if call.metric == "given"
                else {"points": inputs[0], "metric": call.metric}
            )
            sources, targets = self._rows(inputs)
            found = pairwise(sources, targets, **bins, **options)
        else:
            cuts = [np.cumsum(sizes[:-1]).tolist() for sizes in self.sizes] * 2
            x, y, a, b = (
                v if v is None else xp.split(v, own) for v, own in zip(inputs, cuts, strict=True)
            )
            found = pairwise_sample(
                x, y, source_weights=a, target_weights=b, metric=call.metric, **options
            )
        return [
            *(getattr(found, name) for name in PairResults._fields),
            hidden(xp.full(1, found.reg)),
        ]

    def _sides(self, inputs: Arrays, needed: Sequence[bool]) -> list[_Side]:
        xp, count = namespace(inputs[0]), 1 if self.same else 2
        if self.sizes is None:
            return [
                _histograms(rows, wanted, xp)
                for rows, wanted in zip(self._rows(inputs)[:count], needed[2:], strict=False)
            ]
        entries = [np.arange(sum(sizes)) for sizes in self.sizes]
        return [
            _Side(np.cumsum([0, *self.sizes[k]]), entries[k], inputs[2 + k], entries[k])
            for k in range(count)
        ]

    def _blocks(
        self, sides: list[_Side], cotangents: Arrays, depth: int
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Places in the result, with their sources and targets, in blocks of similar sizes."""
        wanted = np.zeros(self.shape, bool)
        for cotangent in cotangents:
            wanted |= False if cotangent is None else to_host(cotangent) != 0
        places = np.flatnonzero(wanted)
        pairs = (places, places) if len(self.shape) == 1 else np.divmod(places, self.shape[1])
        n, m = (
            np.frexp(np.diff(side.starts)[k])[1]
            for side, k in zip((sides[0], sides[-1]), pairs, strict=True)
        )
        for rows, columns in {*zip(n.tolist(), m.tolist(), strict=True)}:
            alike = np.flatnonzero((n == rows) & (m == columns))
            size = 2 ** (rows + columns) if depth == 0 else (2**rows + 2**columns) * depth
            for block in np.array_split(
                alike, min(len(alike) * size // _BLOCK_ENTRIES + 1, len(alike))
            ):
                yield places[block], pairs[0][block], pairs[1][block]

    def backward(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, needed: Sequence[bool]
    ) -> Arrays:
        xp, call, home = namespace(inputs[0]), self.call, home_of(inputs[0])
        reg, is_given = float(to_host(revealed(outputs[-1]))[0]), call.metric == "given"
        sides, found = (
            self._sides(inputs, needed),
            [v if v is None else xp.zeros(v.shape) for v in inputs],
        )
        # Where each of a problem's x, y, a and b comes from.
        owners = 0, 0 if inputs[1] is None else 1, 2, 2 if self.same else 3
        wanted = [needed[owner] and not (k == 1 and is_given) for k, owner in enumerate(owners)]
        for places, sources, targets in self._blocks(
            sides, cotangents[:2], 0 if is_given else inputs[0].shape[1]
        ):
            (i, a, a_places, in_a), (j, b, b_places, in_b) = (
                sides[0].padded(sources, xp),
                sides[-1].padded(targets, xp),
            )
            if is_given and call.debias:
                # A divergence needs one set of bins, so each side is empty on the other's.
                i = j = xp.concatenate([i, j], 1)
                a, b = xp.concatenate([a, 0 * b], 1), xp.concatenate([0 * a, b], 1)
            spots = [(i[:, :, None], j[:, None]), None] if is_given else [i, j]
            given = [inputs[0][spots[0]], None if is_given else inputs[owners[1]][j], a, b, None]
            problem, backend = call.problem(given[0], given[1], a, b, reg)
            problem = dataclasses.replace(problem, are_bins=self.sizes is None)
            options = backend, home, call.tol, call.max_iter
            result: Any = (
                divergence.solve_problem(problem, *options, False)
                if call.debias
                else solve.solve_problem(problem, *options, None, False)
            )
            for slopes in self._slopes(
                result,
                given,
                [c if c is None else c.reshape(-1)[xp.asarray(places)] for c in cotangents[:2]],
                wanted,
            ):
                for k in range(2):
                    if wanted[k]:
                        xp.add.at(found[owners[k]], spots[k], slopes[k])
                for k, entries, is_entry in ((2, a_places, in_a), (3, b_places, in_b)):
                    if wanted[k]:
                        own = (
                            slopes[k][:, : entries.shape[1]]
                            if k == 2
                            else slopes[k][:, -entries.shape[1] :]
                        )
                        if problem.balanced and not call.normalize and self.sizes is None:
                            own = own - own.mean(1, keepdims=True)
                        xp.add.at(found[owners[k]], entries, own * is_entry)
        return found

    def _slopes(
        self, result: Any, given: Arrays, cotangents: Arrays, wanted: list[bool]
    ) -> Iterator[Arrays]:
        if cotangents[0] is not None:
            yield value_gradients(result, given, cotangents[0], wanted)
        if cotangents[1] is None:
            return
        if isinstance(result, Divergence):
            result = result._parts[0]
            result._origin = home_of(given[0])
        if result.reg == 0:
            yield value_gradients(result, given, cotangents[1], wanted)
        else:
            tol = self.call.accuracy(result._problem.dtype)
            yield reading_gradients(
                result, "value_linear", given, cotangents[1], [*wanted, False], tol
            )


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
        *results, reg = (borrow(array, origin) for array in arrays)
        return Distances(
            PairResults(*results), self._given_reg or float(to_host(revealed(reg))[0]), origin
        )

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
