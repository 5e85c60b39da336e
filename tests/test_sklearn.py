"""fastot.sklearn.GaussianMixture stands in for scikit-learn's."""

import inspect

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastot.sklearn import GaussianMixture
from random_clouds import clusters

PRECISIONS = {
    "full": [np.eye(2)] * 3,
    "tied": np.eye(2),
    "diag": np.ones((3, 2)),
    "spherical": np.ones(3),
}


@pytest.fixture
def x(rng):
    return clusters(rng, 400, 2)


@parametrize_with_checks([GaussianMixture(), GaussianMixture(2, covariance_type="diag")])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_it_takes_the_same_arguments():
    theirs, ours = (
        inspect.signature(c).parameters for c in (mixture.GaussianMixture, GaussianMixture)
    )
    assert list(ours) == list(theirs)
    assert {name for name in ours if ours[name].default != theirs[name].default} == {
        "tol",
        "reg_covar",
        "max_iter",
    }


@pytest.mark.filterwarnings("ignore:Best performing")
@pytest.mark.parametrize("kind", PRECISIONS)
@pytest.mark.parametrize(("tol", "steps", "within"), [(0, 4, 1e-9), (1e-13, 5000, 1e-4)])
def test_the_same_start_gives_the_same_model(x, kind, tol, steps, within):
    options = {
        "covariance_type": kind,
        "tol": tol,
        "max_iter": steps,
        "reg_covar": 0.05,
        "random_state": 0,
    }
    options |= {
        "weights_init": [0.2, 0.3, 0.5],
        "means_init": x[:3],
        "precisions_init": np.array(PRECISIONS[kind]),
    }
    ours, theirs = (
        GaussianMixture(3, **options).fit(x),
        mixture.GaussianMixture(3, **options).fit(x),
    )
    assert {name for name in vars(theirs) if name.endswith("_")} <= set(vars(ours))
    for name in ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=within, strict=True)
    for name in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        assert_allclose(getattr(ours, name)(x), getattr(theirs, name)(x), atol=within, rtol=within)
    assert_array_equal(ours.sample(50)[1], theirs.sample(50)[1])
    (own, labels), (peers, _) = ours.sample(20_000), theirs.sample(20_000)
    for moment in np.mean, np.std:
        assert_allclose(*(moment(p[labels == 1], 0) for p in (own, peers)), atol=0.1)


@pytest.mark.parametrize("kind", PRECISIONS)
def test_every_start_leads_to_a_fit(x, kind):
    single = GaussianMixture(covariance_type=kind).fit(x).score(x)
    starts = [
        {"init_params": name, "n_init": 2} for name in ("k-means++", "random", "random_from_data")
    ]
    starts += [
        {"means_init": x[:3]},
        {"weights_init": [0.2, 0.3, 0.5]},
        {"precisions_init": PRECISIONS[kind]},
    ]
    for start in starts:
        model = GaussianMixture(
            3, covariance_type=kind, random_state=np.random.RandomState(0), **start
        ).fit(x)
        assert (
            model.converged_
            and model.lower_bound_ == pytest.approx(model.score(x))
            and model.score(x) > single
        )
    unmoved = GaussianMixture(3, covariance_type=kind, means_init=x[:3], max_iter=0).fit(x)
    assert_array_equal(unmoved.means_, x[:3])


def test_weights_are_repeats(x, rng):
    counts = rng.integers(3, size=len(x))
    model, repeated = GaussianMixture(3, random_state=0), x.repeat(counts, 0)
    labels = model.fit_predict(x, sample_weight=counts)
    assert_array_equal(labels, GaussianMixture(3, random_state=0).fit(repeated).predict(x))
    assert model.score(x, sample_weight=counts) == pytest.approx(model.score(repeated))


def test_a_warm_start_goes_on(x):
    model = GaussianMixture(4, max_iter=1, warm_start=True, random_state=0)
    with pytest.warns(ConvergenceWarning):
        bounds = [model.fit(x).lower_bound_ for _ in range(3)]
    assert bounds[0] < bounds[1] < bounds[2] and not model.converged_


def test_pipelines_and_grid_search(x):
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(random_state=0))
    search = GridSearchCV(pipeline, {"gaussianmixture__n_components": [1, 3]}, cv=2)
    assert (
        search.fit(pd.DataFrame(x, columns=["p", "q"])).best_estimator_[-1].gmm_.n_components == 3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance_type": "round"}, "covariance_type"),
        ({"init_params": "best"}, "init_params"),
        ({"means_init": [[0, 0]]}, "means_init"),
        ({"precisions_init": -np.array(PRECISIONS["full"])}, "positive definite"),
        ({"precisions_init": np.eye(2)}, "must have shape"),
        ({"reg_covar": -1}, "zero or positive"),
    ],
)
def test_refusals(x, options, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(3, **options).fit(x)


def test_bic_counts_an_outlier_as_scikit_learn_does(rng):
    x = np.r_[rng.normal(size=(600, 2)) + 8 * np.eye(3, 2).repeat(200, 0), [[1e3, -1e3]]]
    fits = [GaussianMixture(k, random_state=0).fit(x) for k in range(1, 7)]
    assert np.argmin([fit.bic(x) for fit in fits]) + 1 >= 3
    assert_allclose([fit.lower_bound_ for fit in fits], [fit.score(x) for fit in fits])


def test_attributes_set_by_hand_need_only_what_scikit_learn_reads(rng):
    x, theirs, ours = clusters(rng, 300, 2), mixture.GaussianMixture(3), GaussianMixture(3)
    theirs.fit(x)
    for name in "weights_", "means_", "precisions_cholesky_":
        setattr(ours, name, getattr(theirs, name))
    assert_allclose(ours.score_samples(x), theirs.score_samples(x))
    ours.weights_[0] = 0
    assert 0 not in ours.predict(x)


def test_equal_starting_means_come_apart(rng):
    fit = GaussianMixture(3, means_init=np.zeros((3, 2)), random_state=0).fit(clusters(rng, 300, 2))
    assert len(np.unique(fit.means_.round(2), axis=0)) == 3


def test_predictions_follow_attributes_that_are_changed_in_place():
    model = GaussianMixture(1).fit([[0.0], [2.0]])
    before = model.score_samples([[1.0]])
    model.means_ += 3
    assert model.score_samples([[4.0]]) == pytest.approx(before)
