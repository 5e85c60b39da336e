"""Optimal transport and Gaussian mixtures on hand-written kernels."""

from fastot.config import __version__, show_config
from fastot.errors import ConvergenceWarning
from fastot.mixture.fit import GmmFit, fit_gmm
from fastot.mixture.gaussians import gaussian_map, gaussian_w2_squared
from fastot.mixture.model import GaussianMixture
from fastot.mixture.pair import PairFit, fit_gmm_pair
from fastot.mixture.transport import MixtureTransport, solve_gmm
from fastot.transport.distances import Distances
from fastot.transport.divergence import divergence, divergence_sample
from fastot.transport.divergence_result import Divergence
from fastot.transport.pairwise import pairwise, pairwise_sample
from fastot.transport.result import Transport
from fastot.transport.solve import solve, solve_sample

__all__ = [
    "ConvergenceWarning",
    "Distances",
    "Divergence",
    "GaussianMixture",
    "GmmFit",
    "MixtureTransport",
    "PairFit",
    "Transport",
    "__version__",
    "divergence",
    "divergence_sample",
    "fit_gmm",
    "fit_gmm_pair",
    "gaussian_map",
    "gaussian_w2_squared",
    "pairwise",
    "pairwise_sample",
    "show_config",
    "solve",
    "solve_gmm",
    "solve_sample",
]
