"""The calls that the two compiled modules have in common."""

import abc
from typing import Any

from fastot.arrays import Array
from fastot.backends.interface import (
    METRICS,
    Backend,
    Components,
    PlanRequest,
    PointOutputs,
    Problem,
    Solution,
    Stopping,
    Summary,
)
from fastot.progress import Progress


def _spec(p: Problem) -> tuple[Any, ...]:
    sizes = (p.batch, p.n, p.m, p.d, METRICS.index(p.metric))
    return (*sizes, p.x, p.y, p.a, p.b, p.reg, p.rho_a, p.rho_b, p.normalize, p.mass_tolerance)


class NativeBackend(Backend):
    module: Any
    context: Any = None  # What the module needs to know of its device.

    @abc.abstractmethod
    def cost_budget(self) -> int:
        """The bytes that may hold a cost matrix built from points."""

    def solve(
        self,
        problem: Problem,
        stopping: Stopping,
        init: Array | None,
        out: Solution,
        progress: Progress | None,
    ) -> Summary:
        budget = 0 if problem.y is None else self.cost_budget()
        with self.scope():
            found = self.module.solve(
                self.context, _spec(problem), *stopping, init, budget, out, progress
            )
        return Summary(*found)

    def read_plan(self, problem: Problem, request: PlanRequest) -> Summary:
        with self.scope():
            return Summary(*self.module.read_plan(self.context, _spec(problem), *request))

    def evaluate_mixture(
        self,
        x: Array,
        weights: Array | None,
        components: Components,
        out: PointOutputs,
        centres: Array | None,
    ) -> Array:
        with self.scope():
            return self.module.evaluate_mixture(
                self.context, x, weights, *components, *out, centres
            )
