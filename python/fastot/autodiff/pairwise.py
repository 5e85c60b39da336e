"""Distances between many measures, as an operation.

The forward pass keeps no potentials, so the backward pass solves the pairs again, a block at a
time, and only those whose cotangent is not zero.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastot.arrays import Array, float_type, is_sparse, to_host
from fastot.autodiff.call import Call
from fastot.autodiff.envelope import value_gradients
from fastot.autodiff.operation import Arrays, Operation, Spec, hidden, home_of, namespace, revealed
from fastot.autodiff.readings import reading_gradients
from fastot.backends.pairs import PairResults
from fastot.transport import divergence, solve
from fastot.transport.divergence import Divergence
from fastot.transport.pair_job import PairJob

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
    kept = (5,)
    takes_batches = False

    def specs(self, inputs: Sequence[Any]) -> list[Spec]:
        kinds = PairResults.types(float_type(*inputs[:2]))
        return [*(Spec(self.shape, kind) for kind in kinds), Spec((2,), np.int32)]

    def _rows(self, inputs: Arrays) -> list[Any]:
        widths = inputs[0].shape if self.call.metric == "given" else [len(inputs[0])] * 2
        return [
            s if w is None else w.reshape(-1, width)
            for w, s, width in zip(inputs[2:], self.sparse_rows, widths, strict=True)
        ]

    def forward(self, inputs: Arrays) -> Arrays:
        call, xp = self.call, namespace(inputs[0])
        rest = call.metric, len(self.shape) == 1, call.options()
        if self.sizes is None:
            cost, points = (inputs[0], None) if call.metric == "given" else (None, inputs[0])
            sources, targets = self._rows(inputs)
            job = PairJob.of_histograms(sources, targets, cost, points, *rest)
        else:
            cuts = [np.cumsum(sizes[:-1]).tolist() for sizes in self.sizes] * 2
            x, y, a, b = (
                v if v is None else xp.split(v, own) for v, own in zip(inputs, cuts, strict=True)
            )
            job = PairJob.of_clouds(x, a, y, b, *rest)
        found = job._replace(mass_tolerance=call.mass_tolerance).solve(call.debias)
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
            problem.are_bins = self.sizes is None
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
            result, tol = self.call.sharpened(result)
            yield reading_gradients(
                result, "value_linear", given, cotangents[1], [*wanted, False], tol
            )
