"""The Sinkhorn divergence: the transport value, less what the blur alone would cost."""

from typing import Any

from fastot.transport import inputs
from fastot.transport.divergence_result import Divergence
from fastot.transport.inputs import Options
from fastot.transport.routing import route
from fastot.transport.solve import Reg, Unbalanced


def divergence(
    cost: Any,
    a: Any,
    b: Any,
    *,
    reg: Reg,
    unbalanced: Unbalanced = None,
    normalize: bool = False,
    tol: float | None = None,
    max_iter: int | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Divergence:
    """The Sinkhorn divergence between two histograms on the same bins, or each pair of a batch.

    Unlike `solve`'s value it is 0 when a equals b, so it is the loss for fitting one to the other.
    It can be negative if ``exp(-cost / reg)`` is not positive definite.

    Args:
        cost: (..., n, n).
        a: (..., n) weights.
        b: (..., n) weights.
        unbalanced: None, or one rho for both sides.

    The other arguments are those of `solve`.

    Example:
        >>> cost = abs(np.arange(4.0)[:, None] - np.arange(4.0))
        >>> result = fastot.divergence(cost, [0.1, 0.2, 0.3, 0.4], [0.4, 0.2, 0.3, 0.1], reg=0.1)
        >>> print(f"{result.value:.4f}")
        0.8023
    """
    options = Options(reg, unbalanced, normalize, tol, max_iter, backend, progress)
    result: Divergence = route(True, "given", cost, None, a, b, options)
    return result


def divergence_sample(
    x: Any,
    y: Any,
    a: Any = None,
    b: Any = None,
    *,
    reg: Reg,
    metric: str = "sqeuclidean",
    unbalanced: Unbalanced = None,
    normalize: bool = False,
    tol: float | None = None,
    max_iter: int | None = None,
    backend: str | None = None,
    progress: bool = False,
) -> Divergence:
    """The Sinkhorn divergence between two point clouds, or between each pair of a batch.

    The arguments are those of `solve_sample`, with one rho for both sides.

    Example:
        >>> x, y = [0, 1, 2], [0.5, 2.5]
        >>> print(f"{fastot.divergence_sample(x, y, [0.2, 0.3, 0.5], [0.6, 0.4], reg=1).value:.4f}")
        0.1991
    """
    inputs.check_metric(metric)
    options = Options(reg, unbalanced, normalize, tol, max_iter, backend, progress)
    result: Divergence = route(True, metric, x, y, a, b, options)
    return result
