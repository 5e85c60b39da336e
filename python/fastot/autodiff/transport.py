"""Transport problems and divergences as operations.

A solve's outputs include its *state*: reg, and each problem's potentials or exact plan. Every later
operation takes the same inputs and that state, and rebuilds the plain result from them.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastot.arrays import FLOAT64, Array, Origin, Shape, export, float_type, to_host
from fastot.autodiff.envelope import value_gradients
from fastot.autodiff.implicit import Adjoint
from fastot.autodiff.operation import Arrays, Operation, Spec, hidden, home_of, namespace, revealed
from fastot.backends.interface import Backend, Problem, Solution
from fastot.mixture.transport import tight_tolerance
from fastot.transport import divergence, inputs, solve
from fastot.transport.auto_reg import auto_reg
from fastot.transport.divergence import Divergence
from fastot.transport.result import READING_AXES, Transport
from fastot.transport.sparse_plan import spread_over_targets

SUMMARY = ("value", "marginal_error", "n_iter", "converged")


class Call(NamedTuple):
    """All of a call but its arrays."""

    metric: str
    debias: bool
    reg: float | None  # None for "auto".
    rhos: tuple[float, float]
    normalize: bool
    mass_tolerance: float
    tol: Any  # "tight" asks for what `solve_gmm` uses.
    max_iter: int | None
    backend: str | None
    progress: bool

    @classmethod
    def of(
        cls, metric: str, debias: bool, has_half_weights: bool, options: inputs.Options
    ) -> "Call":
        number = inputs.as_reg(options.reg)
        rhos, tolerance = (
            inputs.as_penalties(options.unbalanced, number),
            inputs.mass_tolerance(has_half_weights),
        )
        return cls(
            metric,
            debias,
            None if math.isnan(number) else number,
            rhos,
            bool(options.normalize),
            tolerance,
            options.tol,
            options.max_iter,
            options.backend,
            options.progress,
        )

    def keywords(self) -> dict[str, Any]:
        names = "normalize", "tol", "max_iter", "backend", "progress"
        reg = "auto" if self.reg is None else self.reg
        return {
            "reg": reg,
            "unbalanced": self.rhos,
            **{name: getattr(self, name) for name in names},
        }

    def problem(
        self, x: Array, y: Array, a: Array, b: Array, reg: float | None
    ) -> tuple[Problem, Backend]:
        given = "auto" if reg is None else reg
        backend = inputs.backend_for(self.backend, home_of(x), given)
        x, y = (
            (inputs.as_cost(x, backend), None)
            if y is None
            else inputs.as_clouds(x, y, self.metric, backend)
        )
        problem = inputs.make_problem(
            self.metric, x, y, a, b, given, self.rhos, self.normalize, backend
        )
        problem.mass_tolerance = self.mass_tolerance
        return problem, backend

    def sizes(self, n: int, m: int) -> list[int]:
        """The length of each array of the state."""
        sides = [(n, m), (n, n), (m, m)][
            : 3 if self.debias and (self.reg != 0 or self.metric == "given") else 1
        ]
        return [
            1,
            *(size for p, q in sides for size in (p, q, p + q, p + q)[: 4 if self.reg == 0 else 2]),
        ]

    def rebuild(self, arrays: Arrays, state: Arrays, batch: Shape) -> Transport | Divergence:
        """With `batch` as its batch, though only its state may have all of that."""
        reg, *others = (
            np.unique(to_host(revealed(state[0]))).tolist() if self.reg is None else [self.reg]
        )
        if others:
            raise ValueError(
                'under vmap each problem got its own reg="auto": read this result inside vmap too'
            )
        problem, backend = self.problem(arrays[0], arrays[1], arrays[2], arrays[3], reg)
        problems = divergence.three_problems(problem) if self.debias else [problem]
        parts, each = [], 2 if reg else 4
        for k, own in enumerate(problems):
            kinds = zip(
                state[1 + k * each :], (FLOAT64, FLOAT64, np.int64, FLOAT64)[:each], strict=False
            )
            f, g, *plan = (backend.put(revealed(array, dtype)) for array, dtype in kinds)
            solution = Solution(f, g, None, None, None, None, None, *plan)
            origin = backend.origin if self.debias else home_of(arrays[0])
            parts.append(
                Transport(dataclasses.replace(own, batch=batch), solution, backend, origin)
            )
        return Divergence(parts, {}, home_of(arrays[0])) if self.debias else parts[0]

    def accuracy(self, dtype: Any) -> float:
        tol = 1e-9 if self.tol == "tight" else self.tol
        return inputs.as_stopping(tol, None, dtype, 1).accuracy


def batch_of(arrays: Sequence[Any], ranks: Sequence[int]) -> Shape:
    names = (
        "x" if arrays[1] is not None else "cost",
        "y",
        "a",
        "b",
        *(f"array {k}" for k in range(len(ranks))),
    )
    pairs = zip(names, arrays, ranks, strict=False)
    return inputs.broadcast_batches(
        **{name: tuple(a.shape[: a.ndim - rank]) for name, a, rank in pairs if a is not None}
    )


def sizes_of(x: Any, y: Any) -> tuple[int, int]:
    return x.shape[-2], x.shape[-1] if y is None else y.shape[-2]


def _filled(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else namespace(array).broadcast_to(array, shape).copy()


def outputs_of(result: Transport | Divergence, home: Origin) -> list[Array]:
    """SUMMARY, and the state."""
    parts = result._parts if isinstance(result, Divergence) else [result]
    state = [
        np.full(1, result.reg),
        *(array for part in parts for array in (*part._solution[:2], *part._solution[7:])),
    ]
    kept = (hidden(export(array, home)) for array in state if array is not None)
    summary = result._summary if isinstance(result, Divergence) else result._solution._asdict()
    return [
        *(export(summary[name], home) for name in SUMMARY),
        *(_filled(a, (*result._problem.batch, a.shape[-1])) for a in kept),
    ]


@dataclass(frozen=True, eq=False)
class Solve(Operation):
    """From x (or the cost), y, a, b and the first column potentials, to SUMMARY and the state."""

    call: Call
    ranks = (2, 2, 1, 1, 1)
    constants = (1,)

    @property
    def takes_batches(self) -> bool:
        return self.call.reg is not None

    def specs(self, inputs: Sequence[Any]) -> list[Spec]:
        batch, dtype = batch_of(inputs, self.ranks), float_type(*inputs[:2])
        state = [
            Spec((*batch, 2 * size), np.int32) for size in self.call.sizes(*sizes_of(*inputs[:2]))
        ]
        return [*(Spec(batch, kind) for kind in (dtype, dtype, np.int64, bool)), *state]

    def forward(self, inputs: Arrays) -> Arrays:
        call, (x, y, a, b, init), home = self.call, inputs, home_of(inputs[0])
        problem, backend = call.problem(x, y, a, b, call.reg)
        tol: Any = call.tol
        if tol == "tight":
            problem.reg = auto_reg(problem, backend) if math.isnan(problem.reg) else problem.reg
            tol = tight_tolerance(to_host(x), problem.reg)
        result: Transport | Divergence
        if call.debias:
            result = divergence.solve_problem(
                problem, backend, home, tol, call.max_iter, call.progress
            )
        else:
            start = None if init is None else backend.put(init)
            if init is not None:
                problem.batch = batch_of(inputs, self.ranks)
            result = solve.solve_problem(
                problem, backend, home, tol, call.max_iter, start, call.progress
            )
        return outputs_of(result, home)

    def backward(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, needed: Sequence[bool]
    ) -> Arrays:
        if cotangents[0] is None or not cotangents[0].size:
            return [None] * 5
        result = self.call.rebuild(inputs, outputs[len(SUMMARY) :], cotangents[0].shape)
        return [*value_gradients(result, inputs, cotangents[0], needed), None]


@dataclass(frozen=True, eq=False)
class Read(Operation):
    """From x (or the cost), y, a, b, a matrix if the reading takes one, and the state."""

    call: Call
    name: str
    count: int = 0  # Of top_k.

    @property
    def constants(self) -> tuple[int, ...]:  # type: ignore[override]
        return (0,) if self.name == "reg" else ()

    @property
    def ranks(self) -> tuple[int, ...]:
        return 2, 2, 1, 1, 2, *[1] * len(self.call.sizes(1, 1))

    @property
    def takes_batches(self) -> bool:
        return self.call.reg is not None

    def specs(self, inputs: Sequence[Any]) -> list[Spec]:
        (x, y, _, _, operand), (n, m) = inputs[:5], sizes_of(*inputs[:2])
        p, k = (n, self.count) if operand is None else operand.shape[-2:]
        sizes = {"n": n, "m": m, "d": x.shape[-1], "p": p, "k": k}
        shape = (*batch_of(inputs, self.ranks), *(sizes[axis] for axis in READING_AXES[self.name]))
        dtype = float_type(operand if self.name == "map" and operand is not None else x, y)
        kinds: dict[str, list[Any]] = {"top_k": [np.int64, dtype], "sample_targets": [np.int64]}
        return [
            Spec(shape, kind)
            for kind in kinds.get(
                self.name,
                [FLOAT64 if self.name in ("potential_a", "potential_b", "reg") else dtype],
            )
        ]

    def forward(self, inputs: Arrays) -> Arrays:
        specs, operand = self.specs(inputs), inputs[4]
        result: Any = self.call.rebuild(inputs, inputs[5:], batch_of(inputs, self.ranks))
        match self.name:
            case "top_k":
                return list(result.top_k(self.count))
            case "sample_targets":
                found = result._sample_at(operand[..., 0])
            case "reg":
                found = revealed(inputs[5])[..., 0].copy()
            case "mass":
                found = result.marginal_a.sum(-1, dtype=FLOAT64).astype(specs[0].dtype)
            case "apply" | "apply_transpose" | "average":
                shape = (*result._problem.batch, *operand.shape[-2:])
                found = getattr(result, self.name)(namespace(operand).broadcast_to(operand, shape))
            case "map":
                found = result.map(operand)
            case _:
                found = getattr(result, self.name)
        return [_filled(found, specs[0].shape)]

    def check_differentiable(self, needed: Sequence[bool]) -> None:
        if self.name.startswith("grad_"):
            raise NotImplementedError(
                f"fastot has first derivatives only, and {self.name} is one already: detach it"
            )
        if self.name == "top_k":
            raise NotImplementedError("top_k is not differentiated: detach it, or index the plan")
        if self.call.reg == 0 and ("potential" in self.name or needed[2] or needed[3]):
            what = "" if "potential" in self.name else " in the weights"
            raise NotImplementedError(
                f"at reg=0, {self.name} is not differentiated{what}: use reg > 0"
            )

    def backward(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, needed: Sequence[bool]
    ) -> Arrays:
        cotangent, xp, rest = cotangents[0], namespace(inputs[0]), [None] * len(inputs[5:])
        batch = batch_of(inputs, self.ranks)
        if not cotangent.size:
            return [None] * len(inputs)
        if not xp.isfinite(cotangent).all():
            # As a loss scaler expects, an overflow goes on and is no error.
            return [None if a is None else xp.full(a.shape, np.nan) for a in inputs[:5]] + rest
        result = self.call.rebuild(inputs, inputs[5:], batch)
        assert isinstance(result, Transport)
        tol = self.call.accuracy(result._problem.dtype)
        return reading_gradients(result, self.name, inputs, cotangent, needed, tol) + rest


def reading_gradients(
    result: Transport,
    name: str,
    inputs: Arrays,
    cotangent: Array,
    needed: Sequence[bool],
    tol: float,
) -> list[Array]:
    """In x (or the cost), y, a, b and the operand."""
    y, operand = inputs[1], inputs[4]
    found, in_operand, in_points = [None] * 4, None, None
    if name in ("average", "map") and result.reg == 0:
        in_operand = export(
            spread_over_targets(result._problem, result._solution, to_host(cotangent)),
            result._origin,
        )
    elif name in ("apply", "apply_transpose") and needed[4]:
        in_operand = (result.apply_transpose if name == "apply" else result.apply)(cotangent)
    # An exact plan does not move with a small change in the costs.
    if result.reg > 0 and (any(needed[:4]) or name in ("average", "map")):
        adjoint = Adjoint(result, inputs, needed, tol)
        row_ones, column_ones = adjoint.ones
        match name:
            case "potential_a" | "potential_b":
                adjoint.add_potentials(
                    *((cotangent, 0) if name == "potential_a" else (0, cotangent))
                )
            case "mass" | "value_linear":
                adjoint.add_plan(
                    cotangent[..., None, None] * row_ones, column_ones, name == "value_linear"
                )
            case "marginal_a" | "marginal_b":
                adjoint.add_plan(
                    *(
                        (cotangent[..., None], column_ones)
                        if name == "marginal_a"
                        else (row_ones, cotangent[..., None])
                    )
                )
            case "plan" | "apply":
                adjoint.add_plan(cotangent, operand)
            case "apply_transpose":
                adjoint.add_plan(operand, cotangent)
            case "average":
                in_operand = adjoint.add_averages(cotangent, operand)[0]
            case "map":
                in_operand, in_points = adjoint.add_averages(cotangent, y, operand)
        found = adjoint.gradients() if any(needed[:4]) else found
    if name != "map":
        return [*found, in_operand]
    in_y = in_operand if found[1] is None else in_operand + found[1]
    return [found[0], in_y, *found[2:], in_points]
