"""Distances and maps between Gaussians and between mixtures."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import fastot
from fastot import GaussianMixture


def random_gaussians(rng, shape, d):
    factors = rng.normal(size=(*shape, d, d + 2))
    return rng.normal(size=(*shape, d)), factors @ factors.mT


@pytest.mark.parametrize("d", [1, 2, 3, 7, 16, 60])
def test_w2_and_map_follow_their_formulas(api, rng, d):
    (m0, c0), (m1, c1) = random_gaussians(rng, (3, 1), d), random_gaussians(rng, (5,), d)
    squares, (linear, shift) = (
        api.gaussian_w2_squared(m0, c0, m1, c1),
        api.gaussian_map(m0, c0, m1, c1),
    )
    for i, j in np.ndindex(3, 5):
        root = scipy.linalg.sqrtm(c0[i, 0])
        middle = scipy.linalg.sqrtm(root @ c1[j] @ root)
        expected = ((m0[i, 0] - m1[j]) ** 2).sum() + np.trace(c0[i, 0] + c1[j] - 2 * middle)
        assert squares[i, j] == pytest.approx(expected, rel=1e-10)
        assert_allclose(root @ linear[i, j] @ root, middle, atol=1e-8)
        assert_allclose(linear[i, j] @ m0[i, 0] + shift[i, j], m1[j], atol=1e-10)


def test_singular_and_ill_conditioned_covariances(api, rng, dtype):
    singular = np.cov(rng.normal(size=(3, 5)).T).astype(dtype)
    for covariance in (singular, np.diag([1, 1e-4]), np.diag([1e7, 1e-7, 0]), np.zeros((2, 2))):
        zero = np.zeros(len(covariance), dtype)
        found = api.gaussian_w2_squared(zero, covariance, zero, 4 * covariance)
        assert found == pytest.approx(
            np.trace(covariance), rel=1e-6 if dtype == np.float32 else 1e-13
        )


@pytest.mark.parametrize("unit", [1e-100, 1, 1e100])
def test_a_gaussian_is_at_zero_from_itself_in_any_units(api, rng, unit):
    means, covariances = random_gaussians(rng, (50,), 6)
    pair = (100 + means) * unit, covariances * unit**2
    assert not api.gaussian_w2_squared(*pair, *pair).any()


@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        ([[1, 0.5], [0.2, 1]], "cov1 is not symmetric"),
        ([np.eye(2), [[1, 2], [2, 1]]], r"cov1\[1\] has a negative eigenvalue"),
        (np.diag([1e6, -1e-3]), "negative eigenvalue"),
        ([[1, np.nan], [np.nan, 1]], r"cov1\[0, 1\] is NaN"),
        (np.eye(3), "must be"),
    ],
)
def test_bad_covariances(covariance, message):
    with pytest.raises(ValueError, match=message):
        fastot.gaussian_w2_squared([0, 0], np.eye(2), [0, 0], covariance)


def test_a_map_needs_a_regular_source(api):
    assert_allclose(
        api.gaussian_map([0, 0], np.eye(2), [0, 0], np.diag([4, 0]))[0], np.diag([2, 0])
    )
    with pytest.raises(ValueError, match="cov0 is singular"):
        api.gaussian_map([0, 0], np.diag([4, 0]), [0, 0], np.eye(2))


@pytest.fixture
def mixtures(rng):
    return [
        GaussianMixture(rng.dirichlet([4] * k), *random_gaussians(rng, (k,), 2)) for k in (3, 4)
    ]


def test_mixture_transport_is_transport_between_the_components(api, mixtures):
    first, second = mixtures
    cost = fastot.gaussian_w2_squared(
        first.means[:, None], first.covariances[:, None], second.means, second.covariances
    )
    result = api.solve_gmm(first, second, reg="auto", unbalanced=5)
    expected = fastot.solve(
        cost, first.weights, second.weights, reg="auto", unbalanced=5, tol=1e-10
    )
    assert result.value == pytest.approx(expected.value)
    assert_allclose(result.plan, expected.plan, atol=1e-8)


def test_maps_and_interpolation_arrive_at_the_target(mixtures):
    first, second = mixtures
    result, x = fastot.solve_gmm(first, second, reg=0.1), first.sample(100_000, rng=0)
    drawn, expected = result.map(x, rng=1), second.sample(100_000, rng=2)
    assert_allclose(np.cov(drawn.T), np.cov(expected.T), atol=0.15)
    assert_allclose(result.map(x).mean(0), second.weights @ second.means, atol=0.03)
    for t, end in enumerate(mixtures):
        assert_allclose(result.interpolate(t).log_prob(x[:50]), end.log_prob(x[:50]), atol=1e-6)


def test_the_map_is_right_far_from_every_component():
    first, second = (GaussianMixture([0.5, 0.5], means, [0.01, 0.01]) for means in ([0, 1], [1, 2]))
    assert_allclose(fastot.solve_gmm(first, second, reg=0.01).map([[50.0]]), [[51]])


@pytest.mark.parametrize("units", [np.logspace(0, 9, 6), np.logspace(4, -5, 6)[[3, 0, 5, 1, 4, 2]]])
def test_maps_keep_the_columns_in_small_units(rng, units):
    shapes = [np.cov(rng.normal(size=(6, 30))) for _ in range(2)]
    source, target = (shape * np.outer(units, units) for shape in shapes)
    linear = (
        fastot.gaussian_map(np.zeros(6), source, np.zeros(6), target)[0] * units / units[:, None]
    )
    assert_allclose(linear @ shapes[0] @ linear.T, shapes[1], atol=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_a_source_that_is_singular_but_for_rounding_is_refused(seed):
    factor = np.random.default_rng(seed).normal(size=(3, 2))
    with pytest.raises(ValueError, match="cov0 is singular"):
        fastot.gaussian_map(np.zeros(3), factor @ factor.T, np.zeros(3), np.eye(3))


@pytest.mark.parametrize("block", [[[0.04, 0.1], [0.1, 0.04]], [[1, 1], [0, 1]]])
def test_a_wide_column_does_not_hide_a_bad_narrow_one(block):
    with pytest.raises(ValueError, match=r"negative eigenvalue|not symmetric"):
        GaussianMixture([1], np.zeros((1, 3)), np.float32([scipy.linalg.block_diag(1.6e7, block)]))


@pytest.mark.parametrize("d", [2, 5, 60])
def test_a_difference_in_the_narrowest_direction_is_seen(native, d):
    variances, zero = np.logspace(7, -7, d), np.zeros(d)
    wider = np.diag(variances * np.r_[np.ones(d - 1), 4])
    assert native.gaussian_w2_squared(zero, np.diag(variances), zero, wider) == pytest.approx(
        1e-7, rel=1e-9, abs=0
    )


def test_nearly_equal_singular_covariances(api):
    found = api.gaussian_w2_squared([0, 0], np.diag([1, 0]), [0, 0], np.diag([1, 1e-10]))
    assert found == pytest.approx(1e-10, rel=1e-9, abs=0)


@pytest.mark.parametrize("condition", [1e2, 1e14])
def test_high_dimensions(rng, condition):
    turn, zero = np.linalg.qr(rng.normal(size=(300, 300)))[0], np.zeros(300)
    first, second = np.geomspace(1, 1 / condition, 300) * rng.uniform(0.5, 2, (2, 300))
    found = fastot.gaussian_w2_squared(zero, turn * first @ turn.T, zero, turn * second @ turn.T)
    assert found == pytest.approx(((first**0.5 - second**0.5) ** 2).sum(), rel=1e-10)


def test_mw2_and_its_map_agree_with_pot(api, mixtures):
    ot = pytest.importorskip("ot")
    theirs = [
        np.array(getattr(g, name)) for name in ("means", "covariances", "weights") for g in mixtures
    ]
    result, x = api.solve_gmm(*mixtures, reg=0), mixtures[0].sample(20, rng=0)
    assert result.value == pytest.approx(ot.gmm.gmm_ot_loss(*theirs), rel=1e-9)
    assert_allclose(result.plan, ot.gmm.gmm_ot_plan(*theirs), atol=1e-12)
    assert_allclose(
        result.map(x, backend=api.backend), ot.gmm.gmm_ot_apply_map(x, *theirs), atol=1e-8
    )
    assert result.interpolate(0.5).n_components == 6


def test_a_float32_mixture_far_from_the_origin_is_at_zero_from_itself(api, rng):
    means, covariances = random_gaussians(rng, (5,), 4)
    gmm = GaussianMixture(*map(np.float32, (rng.dirichlet([3] * 5), 100 + means, covariances)))
    assert api.solve_gmm(gmm, gmm, reg=0).value == 0


@pytest.mark.parametrize("seed", [None, 5])
def test_maps_of_diagonal_mixtures_on_each_backend(backend, rng, dtype, seed):
    diagonal = [
        GaussianMixture(rng.dirichlet([4] * k), rng.normal(size=(k, 11)), rng.random((k, 11)) + 1)
        for k in (3, 4)
    ]
    full = [
        GaussianMixture(g.weights, g.means, g.covariances[:, None] * np.eye(11)) for g in diagonal
    ]
    x = dtype(rng.normal(size=(2, 11, 30))).mT
    found = fastot.solve_gmm(*diagonal, reg=2).map(x, seed, backend=backend)
    assert found.dtype == dtype
    assert_allclose(found, fastot.solve_gmm(*full, reg=2).map(x, seed, backend="numpy"), atol=1e-5)
