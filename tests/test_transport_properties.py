"""Seeded properties, awkward sizes and peers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastot
from oracle import METRICS, audit_result, costs
from random_problems import random_case


@pytest.mark.parametrize("seed", range(30))
def test_the_kernels_agree_with_the_reference(native, seed):
    case = random_case(5000 + seed, largest=30)
    result, reference = case.solve(backend=native.backend), case.solve(backend="numpy")
    reach = (case.cost[np.isfinite(case.cost)].max() + result.reg) * reference.mass
    assert result.value == pytest.approx(reference.value, rel=1e-6, abs=case.tol * reach)


@pytest.mark.parametrize(
    ("n", "m"), [(1, 1), (1, 33), (35, 1), (3, 15), (17, 16), (65, 31), (131, 257), (9, 2051)]
)
@pytest.mark.parametrize("d", [0, 1, 2, 3, 8, 9, 67])
@pytest.mark.heavy
def test_awkward_sizes(native, dtype, n, m, d):
    rng = np.random.default_rng(n + m + d)
    x, y = (rng.normal(size=(size, d or 2)).astype(dtype) for size in (n, m))
    metric = METRICS[(n + d) % (4 if d > 1 else 3)]
    cost = costs(x, y, metric)
    reg = 0.012 * cost.mean()
    if d == 0:
        cost = cost.astype(dtype)
        result = native.solve(cost, reg=reg, tol=1e-3)
    else:
        result = native.solve_sample(x, y, reg=reg, metric=metric, tol=1e-3)
    assert result.marginal_error == pytest.approx(
        audit_result(result, cost).marginal_error, abs=1e-4
    )


@pytest.mark.parametrize("metric", METRICS)
def test_streaming_gives_what_a_stored_cost_gives(native, rng, dtype, metric, monkeypatch):
    x, y = rng.normal(size=(141, 37)).astype(dtype), rng.normal(size=(203, 37)).astype(dtype)
    stored = native.solve_sample(x, y, reg="auto", metric=metric)
    monkeypatch.setenv("FASTOT_COST_BUDGET_MB", "0")
    streamed = native.solve_sample(x, y, reg="auto", metric=metric)
    assert streamed.value == pytest.approx(stored.value, rel=1e-6)
    assert audit_result(streamed, costs(x, y, metric)).marginal_error <= 1e-4


@pytest.mark.parametrize(
    ("metric", "d", "sharpness", "unbalanced"),
    [
        ("sqeuclidean", 3, 0.02, None),
        ("sqeuclidean", 2, 0.001, None),
        ("sqeuclidean", 2, 0.002, 0.3),
        ("sqeuclidean", 1, 0.003, (np.inf, 1)),
        ("euclidean", 2, 0.01, None),
        ("cityblock", 3, 0.01, (1, np.inf)),
        ("cosine", 3, 0.003, None),
    ],
)
def test_large_clouds_through_coarse_starts_and_skipped_tiles(
    native, rng, dtype, metric, d, sharpness, unbalanced, request
):
    n, m = 1600, 1777
    if native.backend == "cuda":
        n, m = (400, 1100) if request.config.getoption("--emulate") else (8500, 8700)
    x, y = (
        np.asarray(rng.normal(size=(k, d)) + 3 * rng.integers(2, size=(k, d)), dtype)
        for k in (n, m)
    )
    a, b = (rng.gamma(2, size=k) * (rng.random(k) < 0.9) for k in (n, m))
    a, b, cost = a / a.sum(), b / b.sum(), costs(x, y, metric)
    options = {"reg": sharpness * cost.mean(), "metric": metric, "unbalanced": unbalanced}
    result = native.solve_sample(x, y, a, b, **options)
    tol = 1e-4 if dtype == np.float32 else 1e-6
    assert audit_result(result, cost, a, b, unbalanced).marginal_error <= tol
    again = native.solve_sample(np.stack([x, x]), y, a, b, init=result, **options)
    assert again.n_iter.max() <= 2
    assert_allclose(again.value, result.value, rtol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_invariances(api, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(23, 3)), rng.normal(size=(31, 3))
    a, b, order = rng.dirichlet([1] * 23), rng.dirichlet([1] * 31), rng.permutation(23)
    rhos = np.array([[np.inf, np.inf], [1, 1], [np.inf, 2], [3, 0.5]][seed])

    def value(*arrays, unit=1, rhos=rhos):
        return api.solve_sample(*arrays, reg=0.1 * unit, unbalanced=rhos * unit).value / unit

    same = [
        value(x + 1e3, y + 1e3, a, b),
        value(x * 1e4, y * 1e4, a, b, unit=1e8),
        value(x[order], y, a[order], b),
        value(y, x, b, a, rhos=rhos[::-1]),
        value(np.r_[x, x], y, np.r_[a, a] / 2, b),
        api.solve(costs(x, y), a, b, reg=0.1, unbalanced=rhos).value,
    ]
    assert_allclose(same, value(x, y, a, b), rtol=1e-7)


@pytest.mark.heavy
def test_the_same_call_gives_the_same_bits(native, rng, dtype):
    x, y = rng.normal(size=(2, 400, 3)).astype(dtype)
    for clouds in ((x, y), (x.reshape(20, 20, 3), y.reshape(20, 20, 3))):
        first, second = (native.solve_sample(*clouds, reg=0.1) for _ in range(2))
        assert_array_equal(first.potential_b, second.potential_b)
        assert_array_equal(first.grad_x, second.grad_x)


@pytest.mark.parametrize("metric", METRICS)
def test_plans_agree_with_pot(rng, metric):
    ot = pytest.importorskip("ot")
    x, y = rng.normal(size=(30, 4)), rng.normal(size=(40, 4))
    a, b, cost = rng.dirichlet([2] * 30), rng.dirichlet([2] * 40), ot.dist(x, y, metric=metric)
    balanced = fastot.solve_sample(x, y, a, b, reg=0.5, metric=metric, tol=1e-10)
    assert_allclose(balanced.plan, ot.sinkhorn(a, b, cost, 0.5, stopThr=1e-12), atol=1e-9)
    relaxed = fastot.solve_sample(x, y, a, b, reg=0.5, metric=metric, unbalanced=2, tol=1e-10)
    assert_allclose(
        relaxed.plan, ot.sinkhorn_unbalanced(a, b, cost, 0.5, 2, stopThr=1e-12), atol=1e-9
    )


@pytest.mark.parametrize("tol", [1.5e-6, 2.5e-5])
def test_many_equal_rows_round_alike(native, tol):
    rng = np.random.default_rng(44)
    cost, b = np.tile(np.float32(0.3 * rng.random((1, 2))), (1536, 1)), rng.dirichlet([5, 5])
    assert (
        audit_result(native.solve(cost, None, b, reg=0.1, tol=tol), cost, None, b).marginal_error
        <= tol
    )
