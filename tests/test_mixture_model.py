"""A GaussianMixture's densities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from scipy.stats import kstest, multivariate_normal

from fastot import GaussianMixture, _cpu


@pytest.mark.parametrize(
    ("n", "d", "k"), [(1, 1, 1), (7, 2, 3), (129, 3, 1), (300, 7, 5), (64, 16, 33), (33, 37, 2)]
)
def test_densities_agree_with_scipy(backend, rng, dtype, n, d, k):
    factors, x = rng.normal(size=(k, d, 2 * d)), (3 * rng.normal(size=(n, d))).astype(dtype)
    gmm = GaussianMixture(rng.dirichlet([2] * k), rng.normal(size=(k, d)), factors @ factors.mT)
    each = [multivariate_normal(*p).logpdf(x) for p in zip(gmm.means, gmm.covariances, strict=True)]
    each = np.reshape(each, (k, n)).T
    terms, rtol = each + np.log(gmm.weights), 1e-6 if dtype == np.float32 else 1e-10
    assert_allclose(gmm.component_log_prob(x, backend=backend), each, rtol)
    assert_allclose(gmm.log_prob(x, backend=backend), logsumexp(terms, 1), rtol)
    shares = gmm.responsibilities(x, backend=backend)
    assert_allclose(shares, np.exp(terms - logsumexp(terms, 1)[:, None]), rtol, 1e-30)
    assert shares.dtype == dtype
    assert_array_equal(gmm.predict(x, backend=backend), terms.argmax(1))


def test_high_dimension(backend):
    gmm = GaussianMixture([1], np.zeros((1, 200)), np.full((1, 200), 1e-4))
    assert gmm.log_prob(np.zeros(200), backend=backend) == pytest.approx(737.2463, abs=1e-4)
    assert gmm.covariances.shape == (1, 200)


def test_distant_points_and_empty_components(backend):
    gmm = GaussianMixture([0.5, 0.5, 0], [0, 1, 1e6], [0.01] * 3)
    assert_array_equal(gmm.responsibilities([-1e6, 1e6], backend=backend), [[1, 0, 0], [0, 1, 0]])


def test_shapes_of_points(backend):
    gmm = GaussianMixture([0.5, 0.5], np.eye(2), np.ones((2, 2)))
    assert gmm.responsibilities(np.ones((4, 5, 2)), backend=backend).shape == (4, 5, 2)
    assert gmm.predict(np.ones((0, 2)), backend=backend).shape == (0,)
    with pytest.raises(ValueError, match=r"needs \(..., 2\)"):
        gmm.log_prob(np.ones((4, 3)), backend=backend)
    with pytest.raises(ValueError, match=r"x\[1, 0\] is NaN"):
        gmm.predict([[0, 0], [np.nan, 0]], backend=backend)


def test_samples_have_the_mixtures_moments():
    gmm = GaussianMixture([0.25, 0.75], [[4, 0], [0, 0]], [[[1, 0.8], [0.8, 1]]] * 2)
    x = gmm.sample(100_000, rng=0)
    assert_allclose(x.mean(0), [1, 0], atol=0.02)
    assert_allclose(np.cov(x.T), [[4, 0.8], [0.8, 1]], atol=0.05)


@pytest.mark.parametrize("d", [1, 9, 64, 65])
def test_full_samples_of_any_dimension(rng, d):
    roots = rng.normal(size=(2, d, d)) / np.sqrt(d)
    gmm = GaussianMixture([0.5, 0.5], np.outer([-50, 50], np.ones(d)), roots @ roots.mT)
    x = gmm.sample(100_000, rng)
    assert np.sign(x[:2000, 0]).mean() == pytest.approx(0, abs=0.1)
    for side, mean, covariance in zip((-1, 1), gmm.means, gmm.covariances, strict=True):
        own = x[side * x[:, 0] > 0] - mean
        assert_allclose(own.T @ own / len(own), covariance, atol=0.04)


@pytest.mark.parametrize("d", [1, 3, 17])
def test_diagonal_samples_are_independent_normal_draws(d):
    gmm = GaussianMixture([0.3, 0, 0.7], np.outer([-100, 0, 100], np.ones(d)), [[4] * d] * 3)
    x = gmm.sample(100_001, rng=0)
    sides = np.sign(x[:, :1])
    z = (x - 100 * sides) / 2
    assert sides[:5000].mean() == pytest.approx(0.4, abs=0.05) and np.abs(z).max() < 6
    assert kstest(z.ravel(), "norm").pvalue > 1e-3
    # Each normal number shares its radius with the one 64 points on.
    both = np.c_[z[64:], z[:-64], sides[64:]]
    for powers in both, np.abs(both[:, :-1]):
        assert_allclose(np.corrcoef(powers.T), np.eye(powers.shape[1]), atol=0.015)
    assert gmm.sample(0).shape == (0, d) and (gmm.sample(3, 1) == gmm.sample(3, 1)).all()


@pytest.mark.parametrize("count", [1, 2, 37, 128])
def test_the_cpus_normal_draws_are_the_box_muller_transform(rng, count):
    numbers = rng.random(count + 1)
    numbers[0] = 1 - 2**-53
    radii, angles = numbers[: count + count % 2].reshape(2, -1)
    radii, angles = np.sqrt(-2 * np.log1p(-radii)), 2 * np.pi * (angles - 0.5)
    _cpu.draw(numbers[:-1, None], None, np.ones((1, 1)), np.ones((1, 1)))
    expected = np.r_[radii * np.cos(angles), radii * np.sin(angles)]
    assert_allclose(numbers[:-1], expected[:count], atol=1e-14)


def test_it_is_immutable():
    means = np.zeros((1, 2))
    gmm = GaussianMixture([1], means, np.ones((1, 2)))
    means += 1
    assert not gmm.means.any()
    with pytest.raises(ValueError, match="read-only"):
        gmm.means[0] = 1
    with pytest.raises(AttributeError):
        gmm.means = means


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 1], [0, 1], [1, 1]), "weights sum to 2"),
        (([1.5, -0.5], [0, 1], [1, 1]), r"weights\[1\] is -0.5"),
        (([1], [np.inf], [1]), r"means\[0, 0\] is inf"),
        (([1], [0], [-1]), "negative eigenvalue"),
        (([1], [[0, 0]], [[1, 1, 1]]), "shapes"),
        (([], [], []), "shapes"),
    ],
)
def test_bad_parameters(arguments, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(*arguments)


def test_a_singular_component_has_no_density():
    with pytest.raises(ValueError, match=r"covariances\[1\] is singular"):
        GaussianMixture([0.5, 0.5], [0, 1], [1, 0]).log_prob([0])


def test_a_distant_heavy_component_leaves_the_others_their_digits(backend):
    gmm = GaussianMixture([0.6, 0.4], [1e20, 0], [1, 1])
    assert gmm.log_prob([3.1], backend=backend) == pytest.approx(
        np.log(0.4) + multivariate_normal.logpdf(3.1)
    )
