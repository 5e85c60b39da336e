"""scikit-learn's GaussianMixture, on fastot's EM."""

import warnings
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from sklearn import mixture
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import fastot
from fastot.arrays import Array
from fastot.errors import as_count, as_positive
from fastot.mixture.covariance import KINDS
from fastot.mixture.draws import draw_points
from fastot.mixture.parameters import Parameters
from fastot.mixture.start import start_around

_STARTS = ("kmeans", "k-means++", "random", "random_from_data")
# Each estimator's last mixture, and what it was built from. Predicting may not change an estimator.
_BUILT: WeakKeyDictionary[Any, tuple[Any, list[Array], fastot.GaussianMixture]] = (
    WeakKeyDictionary()
)


def _generator(random_state: Any) -> np.random.Generator:
    return np.random.default_rng(check_random_state(random_state).randint(2**31 - 1))


class GaussianMixture(mixture.GaussianMixture):  # type: ignore[misc]
    """`sklearn.mixture.GaussianMixture`, faster, and with `sample_weight`.

    The arguments, methods and fitted attributes are scikit-learn's. Three defaults differ:

    Args:
        tol: Bounds the estimated remaining gain in mean log-likelihood, not the last step's.
        reg_covar: None keeps every variance above 1e-8 of its column's squared spread, which does
            not depend on units. A number is added to the diagonals as well, as in scikit-learn.
        max_iter: It is high enough for that `tol`.

    Example:
        >>> from fastot.sklearn import GaussianMixture
        >>> x = np.array([[0.0], [1.0], [10.0], [11.0]])
        >>> model = GaussianMixture(2, random_state=0).fit(x, sample_weight=[1, 1, 3, 3])
        >>> print(np.sort(model.weights_))
        [0.25 0.75]
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-6,
        reg_covar: float | None = None,
        max_iter: int = 10_000,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ):
        given = dict(locals())
        super().__init__(**{name: given[name] for name in self._get_param_names()})

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to points X of shape (n, d), with weights of shape (n,). `y` is ignored."""
        if self.covariance_type not in KINDS:
            raise ValueError(
                f"covariance_type must be one of {KINDS}, not {self.covariance_type!r}"
            )
        if self.init_params not in _STARTS:
            raise ValueError(f"init_params must be one of {_STARTS}, not {self.init_params!r}")
        is_warm = self.warm_start and hasattr(self, "converged_")
        x = validate_data(
            self,
            X,
            dtype="numeric",
            ensure_all_finite=False,
            ensure_min_samples=2,
            reset=not is_warm,
        )
        rng = _generator(self.random_state)
        starts = [self._mixture()] if is_warm else self._starts(x, sample_weight, rng)
        if self.max_iter == 0:
            self._keep(starts[0], np.empty(0), False)
            return self
        options = {
            "sample_weight": sample_weight,
            "covariance": self.covariance_type,
            "tol": self.tol,
            "max_iter": self.max_iter,
            "n_init": self.n_init,
            "rng": rng,
            "covariance_ridge": as_positive("reg_covar", self.reg_covar or 0, or_zero=True),
            "keep_outliers": True,
            "progress": bool(self.verbose),
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", fastot.ConvergenceWarning)
            fits = [fastot.fit_gmm(x, start, **options) for start in starts or [self.n_components]]
        fit = max(fits, key=lambda fit: fit.log_likelihood)
        self._keep(fit.gmm, fit.history, fit.converged)
        if self.tol > 0 and not fit.converged:
            message = f"EM did not converge in {self.max_iter} steps: raise max_iter or tol"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """(n,): the most probable component of each point, after a fit to them."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> Array:
        """(n,): the most probable component of each point."""
        return self._mixture().predict(self._points(X))

    def predict_proba(self, X: Any) -> Array:
        """(n, K): the probability of each component, given the point."""
        return self._mixture().responsibilities(self._points(X))

    def score_samples(self, X: Any) -> Array:
        """(n,): the log-density at each point."""
        return self._mixture().log_prob(self._points(X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The weighted mean of the log-density. `y` is ignored."""
        return float(np.average(np.float64(self.score_samples(X)), weights=sample_weight))

    def sample(self, n_samples: int = 1) -> tuple[Array, Array]:
        """(n, d) random points and their (n,) components, in the order of those."""
        gmm, state = self._mixture(), check_random_state(self.random_state)
        counts = state.multinomial(as_count("n_samples", n_samples), gmm.weights)
        return draw_points(counts, gmm.means, gmm._factors[0], _generator(state), shuffled=False)

    @property
    def gmm_(self) -> fastot.GaussianMixture:
        """The fitted mixture, for `fastot.solve_gmm`."""
        return self._mixture()

    def _points(self, X: Any) -> Array:
        return validate_data(self, X, dtype="numeric", ensure_all_finite=False, reset=False)

    def _mixture(self) -> fastot.GaussianMixture:
        """From the attributes as they are now, since scripts set them by hand."""
        check_is_fitted(self, "means_")
        shapes = "covariances_" if hasattr(self, "covariances_") else "precisions_cholesky_"
        kind, arrays = (
            (shapes, self.covariance_type),
            (self.weights_, self.means_, getattr(self, shapes)),
        )
        last = _BUILT.get(self)
        if not (last and last[0] == kind and all(map(np.array_equal, last[1], arrays))):
            last = _BUILT[self] = kind, [np.array(array) for array in arrays], self._build_mixture()
        return last[2]

    def _build_mixture(self) -> fastot.GaussianMixture:
        shape, weights = np.shape(self.means_), np.asarray(self.weights_)
        if hasattr(self, "covariances_"):
            covariances = self._stacked(np.asarray(self.covariances_), *shape)
        else:
            factors = self._stacked(np.asarray(self.precisions_cholesky_), *shape)
            covariances = (
                factors**-2.0 if factors.ndim == 2 else np.linalg.inv(factors @ factors.mT)
            )
        return fastot.GaussianMixture(weights / weights.sum(), self.means_, covariances)

    def _stacked(self, matrices: Array, k: int, d: int) -> Array:
        """From scikit-learn's shape for this kind, to (K, d, d) or (K, d)."""
        shapes = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}
        if matrices.shape != (shape := shapes[self.covariance_type]):
            raise ValueError(
                f"{self.covariance_type} covariances and precisions must have shape {shape}, "
                f"not {matrices.shape}"
            )
        if self.covariance_type == "spherical":
            return np.repeat(matrices[:, None], d, 1)
        return np.repeat(matrices[None], k, 0) if self.covariance_type == "tied" else matrices

    def _unstacked(self, matrices: Array) -> Array:
        index = {"tied": 0, "spherical": (slice(None), 0)}.get(self.covariance_type, ...)
        return np.array(matrices[index])

    def _starts(
        self, x: Array, weights: Any, rng: np.random.Generator
    ) -> list[fastot.GaussianMixture]:
        """No mixtures, if the start is left to `fit_gmm`."""
        k, d = as_count("n_components", self.n_components), x.shape[1]
        given = {
            "weights": self.weights_init,
            "means": self.means_init,
            "covariances": self.precisions_init,
        }
        given = {
            name: np.asarray(value, float) for name, value in given.items() if value is not None
        }
        if not given and self.max_iter != 0 and self.init_params in _STARTS[:2]:
            return []
        if "means" in given and check_array(given["means"]).shape != (k, d):
            raise ValueError(f"means_init must have shape {(k, d)}, not {given['means'].shape}")
        if "covariances" in given:
            precisions = self._stacked(given["covariances"], k, d)
            if (
                not (precisions if precisions.ndim == 2 else np.linalg.eigvalsh(precisions)).min()
                > 0
            ):
                raise ValueError("precisions_init must be positive definite")
            given["covariances"] = (
                1 / precisions if precisions.ndim == 2 else np.linalg.inv(precisions)
            )
        means = given.get("means", self.init_params.startswith("random"))
        if "means" in given and len(given) < 3 and len(np.unique(means, axis=0)) < k:
            means = False  # Equal means would get equal shapes, and EM could never part them.
        starts = (
            start_around(x, weights, k, means, self.covariance_type, rng)._replace(**given)
            if len(given) < 3
            else Parameters(**given)
            for _ in range(1 if "means" in given else as_count("n_init", self.n_init))
        )
        return [fastot.GaussianMixture(*start) for start in starts]

    def _keep(self, gmm: fastot.GaussianMixture, history: Array, converged: bool) -> None:
        whiteners = gmm._components.whiteners
        factors = whiteners if whiteners.ndim == 2 else whiteners.mT
        self.weights_, self.means_ = np.array(gmm.weights), np.array(gmm.means)
        self.covariances_ = self._unstacked(gmm.covariances)
        self.precisions_cholesky_ = self._unstacked(factors)
        self.precisions_ = self._unstacked(factors**2 if factors.ndim == 2 else factors @ whiteners)
        self.converged_, self.n_iter_ = converged, len(history)
        self.lower_bounds_ = history.tolist()
        self.lower_bound_ = self.lower_bounds_[-1] if len(history) else -np.inf
