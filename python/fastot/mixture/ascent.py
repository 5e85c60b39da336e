"""Accelerated EM, with a stop that looks at the gain that is left.

In each component's whitened coordinates, the EM step is the gradient, scaled by the inverse of the
curvature that complete data would have. L-BFGS learns the rest of the curvature from the last few
steps. What it proposes is kept only if the objective rose, and the plain step is the fallback.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np

from fastot.arrays import Array
from fastot.mixture.parameters import Parameters, factorise, transform

_NEAR = 0.01  # While a plain step promises more, no quadratic model holds.
_MOST_MEMORIES = 12
_MOST_REMEMBERED_BYTES = 1 << 28


class State(Protocol):
    @property
    def parameters(self) -> Parameters: ...
    @property
    def whiteners(self) -> Array: ...


S = TypeVar("S", bound=State)


class Landscape(Protocol[S]):
    @property
    def is_exact(self) -> bool:
        """Whether the M-step is a true maximum, so that only rounding keeps it from climbing."""

    def evaluate(self, parameters: Parameters) -> S:
        """The E-step."""

    def improve(self, state: S) -> Parameters:
        """The M-step."""

    def admit(self, parameters: Parameters) -> Parameters:
        """The nearest parameters that are allowed."""

    def rise(self, state: S, trial: S) -> float:
        """How much higher the objective is at `trial`."""


def _change(state: State, to: Parameters) -> Array:
    """A row for each component: the change in its weight, whitened mean and whitened covariance."""
    start, whiteners = state.parameters, state.whiteners
    shapes = to.covariances - start.covariances
    shapes = whiteners**2 * shapes if shapes.ndim == 2 else whiteners @ shapes @ whiteners.mT
    means = transform(whiteners, to.means - start.means)
    weights = (to.weights - start.weights)[:, None]
    return np.concatenate([weights, means, shapes.reshape(len(means), -1)], 1)


def _moved(start: Parameters, change: Array) -> Parameters:
    """With no variance multiplied or divided by more than 4, and no weight divided by more."""
    d, factors = start.means.shape[1], factorise(start.covariances)
    means = start.means + transform(factors, change[:, 1 : 1 + d])
    shapes = change[:, 1 + d :]
    shapes = shapes / (2 * np.sqrt(np.maximum(np.einsum("ij,ij->i", shapes, shapes), 1)))[:, None]
    if factors.ndim == 2:
        covariances = (factors * (1 + shapes)) ** 2
    else:
        factors += factors @ shapes.reshape(factors.shape)
        covariances = factors @ factors.mT
    return Parameters(
        np.maximum(start.weights + change[:, 0], start.weights / 4), means, covariances
    )


def _curvature(parameters: Parameters, width: int) -> Array:
    """Of the complete log-likelihood, for each entry of a change."""
    weights, d = np.maximum(parameters.weights, 1e-12), parameters.means.shape[1]
    curvature = np.empty((len(weights), width))
    curvature[:] = weights[:, None]
    curvature[:, 0] = 1 / weights
    curvature[:, 1 + d :] /= 2
    return curvature


class _Secants:
    """The last few steps, and how far the gradient fell along each."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Array, Array, float]] = []

    def add(self, step: Array, before: Array, after: Array) -> None:
        fall = before - after
        slope, bend = np.vdot(step, before), np.vdot(step, fall)
        if not slope > 0:
            return
        if bend < 0.2 * slope:
            # Powell's damping: where the objective is flat or convex, steps grow five times.
            fall += (0.2 - bend / slope) * before
            bend = 0.2 * slope
        most = min(max(_MOST_REMEMBERED_BYTES // (2 * step.nbytes), 2), _MOST_MEMORIES)
        self.pairs = [*self.pairs[1 - most :], (step, fall, 1 / bend)]

    def direction(self, gradient: Array, curvature: Array) -> Array:
        shares, left = [], gradient
        for step, fall, inverse in reversed(self.pairs):
            shares.append(inverse * np.vdot(step, left))
            left = left - shares[-1] * fall
        direction = left / curvature
        for _, fall, inverse in self.pairs[-1:]:
            direction *= min(max(1 / (inverse * np.vdot(fall, fall / curvature)), 1), 8)
        for (step, fall, inverse), share in zip(self.pairs, reversed(shares), strict=True):
            direction += (share - inverse * np.vdot(fall, direction)) * step
        return direction


def _between(start: Parameters, end: Parameters, share: float) -> Parameters:
    return Parameters(*(p + share * (q - p) for p, q in zip(start, end, strict=True)))


def ascend(
    landscape: Landscape[S], state: S, tol: float, max_iter: int, record: Callable[[S], object]
) -> tuple[S, bool]:
    """Returns the last state, and whether it converged. `record` gets the best after each E-step.

    With tol=0 there are exactly `max_iter` steps, all plain.
    """
    secants, last, gain, steps = _Secants(), None, np.inf, 0
    while True:
        plain = landscape.improve(state)
        step = _change(state, plain)
        curvature = _curvature(state.parameters, step.shape[1])
        gradient = curvature * step
        slope = np.vdot(gradient, step)
        if slope > _NEAR or tol == 0:
            secants.pairs.clear()
        elif last is not None:
            secants.add(_change(last[0], state.parameters), last[1], gradient)
        direction = secants.direction(gradient, curvature)
        # Directions that it has yet to meet may hold far more than it promises, hence the margins.
        promise = np.vdot(gradient, direction)
        if steps > 0 and tol > 0 and (slope < 1e-16 or max(300 * gain, 1000 * promise) < tol):
            return state, True

        leaps = [1, 0.3] if secants.pairs else []
        retreats = [] if landscape.is_exact else [0.4, 0.1, 0.02, 0.002]
        for attempt, share in enumerate((*leaps, 1, *retreats)):
            if steps == max_iter:
                return state, False
            if is_leap := attempt < len(leaps):
                proposal = landscape.admit(_moved(plain, share * (direction - step)))
            else:
                secants.pairs.clear()
                proposal = plain if share == 1 else _between(state.parameters, plain, share)
            trial, steps = landscape.evaluate(proposal), steps + 1
            gain = landscape.rise(state, trial)
            if has_risen := gain > (slope / 8 if is_leap else 0):
                last, state = (state, gradient), trial
            record(state)
            if has_risen:
                break
            if not is_leap and 1000 * slope < tol:
                return state, True
        else:
            if tol > 0:
                return state, landscape.is_exact or slope < tol
