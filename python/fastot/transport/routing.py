"""Sends a transport call or a divergence to the framework, the cluster or the backend."""

from functools import partial
from typing import Any

from fastot.arrays import Array, as_floats, is_lazy, to_host
from fastot.autodiff.dispatch import tracker
from fastot.backends.interface import Backend, Problem
from fastot.errors import check_finite
from fastot.transport import inputs
from fastot.transport.divergence_parts import solve_divergence
from fastot.transport.inputs import Options
from fastot.transport.result import Transport
from fastot.transport.running import solve_problem


def route(
    debias: bool, metric: str, x: Any, y: Any, a: Any, b: Any, options: Options, init: Any = None
) -> Any:
    """If the metric is "given", x is the cost."""
    if framework := tracker(x, y, a, b):
        from fastot.autodiff.results import solve_tracked

        return solve_tracked(framework, debias, metric, x, y, a, b, init, options)
    if is_lazy(x, y, a, b):
        from fastot.cluster.solve import solve_lazy

        if init is not None:
            raise ValueError("init cannot be used with Dask arrays: leave it out")
        return solve_lazy(partial(route, debias, metric), debias, metric, [x, y, a, b], options)
    problem, backend, origin = inputs.prepare(metric, x, y, a, b, options)
    tol, max_iter, progress = options.tol, options.max_iter, options.progress
    if debias:
        return solve_divergence(problem, backend, origin, tol, max_iter, progress)
    start = None if init is None else _as_start(init, problem, backend)
    return solve_problem(problem, backend, origin, tol, max_iter, start, progress)


def _as_start(init: Any, problem: Problem, backend: Backend) -> Array:
    """The column potentials: the first step makes the rows' from them."""
    potentials = init._potentials() if isinstance(init, Transport) else inputs.as_potentials(init)
    starts = [as_floats(f"init[{k}]", potential) for k, potential in enumerate(potentials)]
    inputs.check_start([start.shape for start in starts], (problem.n, problem.m), problem.batch)
    for k, start in enumerate(() if isinstance(init, Transport) else starts):
        check_finite(f"init[{k}]", to_host(start))
    return backend.put(starts[1])
