"""A transport problem or a divergence as an operation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastot.arrays import float_type, to_host
from fastot.autodiff.call import STATE, Call, batch_of, outputs_of
from fastot.autodiff.envelope import value_gradients
from fastot.autodiff.operation import Arrays, Operation, Spec, home_of
from fastot.errors import check_finite
from fastot.transport import divergence_parts, running
from fastot.transport.auto_reg import auto_reg
from fastot.transport.divergence_result import SUMMARY, Divergence
from fastot.transport.inputs import sizes_of, tight_tolerance
from fastot.transport.result import READING_TYPES, Transport


@dataclass(frozen=True, eq=False)
class Solve(Operation):
    """From x (or the cost), y, a, b and the first column potentials, to SUMMARY and the state."""

    call: Call
    ranks = (2, 2, 1, 1, 1)
    constants = (1,)
    kept = (STATE,)

    @property
    def takes_batches(self) -> bool:
        return self.call.reg is not None

    def specs(self, inputs: Sequence[Any]) -> list[Spec]:
        batch, dtype = batch_of(inputs, self.ranks), float_type(*inputs[:2])
        state = Spec((*batch, 2 * self.call.state_size(*sizes_of(*inputs[:2]))), np.int32)
        return [*(Spec(batch, READING_TYPES.get(name, dtype)) for name in SUMMARY), state]

    def forward(self, inputs: Arrays) -> Arrays:
        call, (x, y, a, b, init), home = self.call, inputs, home_of(inputs[0])
        problem, backend = call.problem(x, y, a, b, call.reg)
        tol: Any = call.tol
        if tol == "tight":
            problem.reg = auto_reg(problem, backend) if math.isnan(problem.reg) else problem.reg
            tol = tight_tolerance(to_host(x), problem.reg)
        result: Transport | Divergence
        if call.debias:
            result = divergence_parts.solve_divergence(
                problem, backend, home, tol, call.max_iter, call.progress
            )
        else:
            start = None if init is None else backend.put(init)
            if init is not None:
                check_finite("init[1]", to_host(init))
                problem.batch = batch_of(inputs, self.ranks)
            result = running.solve_problem(
                problem, backend, home, tol, call.max_iter, start, call.progress
            )
        return outputs_of(result, home)

    def backward(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, needed: Sequence[bool]
    ) -> Arrays:
        if cotangents[0] is None:
            return [None] * 5
        result = self.call.rebuild(inputs, outputs[STATE], cotangents[0].shape)
        return [*value_gradients(result, inputs, cotangents[0], needed), None]
