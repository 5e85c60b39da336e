"""The pictures show the numbers that they are given."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastot
from fastot import plot


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_a_plan_with_its_marginals(ax):
    result = fastot.solve(np.eye(2, 3), [0.3, 0.7], reg=1)
    assert plot.plan(result, ax=ax) is ax
    assert_allclose(ax.images[0].get_array(), result.plan)
    assert_allclose(ax.child_axes[0].patches[0].get_data().values, [0.3, 0.7])


def test_matches_join_each_point_to_its_target(ax, rng):
    x = rng.normal(size=(6, 3))
    lines = plot.matches(
        fastot.solve_sample(x, x[::-1] + 1, reg=0), columns=(2, 0), ax=ax
    ).collections[0]
    assert_allclose(lines.get_segments(), np.stack([x, x + 1], 1)[..., [2, 0]])


def test_ellipses_and_their_coupling(ax):
    first = fastot.GaussianMixture([1], [[1, 2]], [[[2.5, 1.5], [1.5, 2.5]]])
    second = fastot.GaussianMixture([0.25, 0.75], [[0, 6], [5, 6]], np.ones((2, 2)))
    ellipse = plot.coupling(fastot.solve_gmm(first, second, reg=0), ax=ax).patches[0]
    assert_allclose([ellipse.width, ellipse.height, ellipse.angle % 180], [4, 8, 135])
    assert_allclose(ax.collections[-1].get_linewidths(), [2, 6])


def test_histories(ax, rng):
    x = rng.normal(size=(100, 2))
    single, pair = fastot.fit_gmm(x, 2, rng=0), fastot.fit_gmm_pair(x, x + 1, 1, reg=1)
    assert plot.history(single, ax=ax).lines[0].get_ydata()[-1] == single.log_likelihood
    assert plot.history(pair, ax=ax).lines[1].get_ydata()[-1] == pair.objective


def test_refusals(ax):
    with pytest.raises(ValueError, match="batch"):
        plot.plan(fastot.solve(np.ones((2, 2, 2)), reg=1), ax=ax)
    with pytest.raises(ValueError, match="on a line"):
        plot.mixture(fastot.GaussianMixture([1], [0], [1]), ax=ax)
