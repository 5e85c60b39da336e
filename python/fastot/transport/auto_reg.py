"""reg="auto": a twentieth of the interquartile range of the costs."""

import math

import numpy as np

from fastot.arrays import Array, Shape, to_host
from fastot.backends.interface import Backend, Problem
from fastot.sampling import draw, fixed_levels
from fastot.transport.metrics import paired_costs
from fastot.transport.refusals import check_problem_weights

_PAIRS = 4096
_MOST_PROBLEMS = 32
_MOST_COORDINATES = 1 << 18  # Gathered at a time.


def _sample_costs(problem: Problem, backend: Backend, index: Shape, which: slice) -> Array:
    check_problem_weights(problem, index)
    a, b = (w if w is None else to_host(problem.part(w, index, 1)) for w in (problem.a, problem.b))
    i = draw(fixed_levels(_PAIRS)[which], problem.n, a)
    j = draw(fixed_levels(_PAIRS, shuffled=True)[which], problem.m, b)
    x = problem.part(problem.x, index, 2)
    if problem.y is None:
        return backend.take(x, i, j).astype(float)
    y, run = problem.part(problem.y, index, 2), max(_MOST_COORDINATES // problem.d, 1)
    runs = [slice(start, start + run) for start in range(0, len(i), run)]
    pairs = ((backend.take(x, i[r]).astype(float), backend.take(y, j[r])) for r in runs)
    return np.concatenate([paired_costs(p, q.astype(float), problem.metric) for p, q in pairs])


@np.errstate(all="ignore")
def auto_reg(problem: Problem, backend: Backend) -> float:
    count = math.prod(problem.batch)
    used = min(count, _MOST_PROBLEMS)
    samples = [
        _sample_costs(problem, backend, problem.index(number), slice(k, None, used))
        for k, number in enumerate(draw(fixed_levels(used), count, None) if used else [])
    ]
    costs = np.concatenate([[], *samples])
    costs = costs[np.isfinite(costs)]
    if not costs.size:
        return 0.05
    low, middle, high = np.quantile(costs, [0.25, 0.5, 0.75])
    # A spread that is only the costs' rounding counts as none.
    rounding = 1e-13 * (abs(middle) + (problem.metric == "cosine"))
    for spread in (high - low, costs.std()):
        if rounding < spread < math.inf:
            return 0.05 * float(spread)
    # Equal costs have the same plan at any reg that float64 can resolve beside them.
    return 0.05 * max(1, 1e-5 * abs(float(middle)))
