"""The result of a pairwise call."""

from typing import Any

from fastot.arrays import Array, Origin, export, stored_origin, to_host
from fastot.backends.pairs import PairResults
from fastot.storage import Stored


class Distances(Stored):
    """The values of many pairs. Each array is (sources, targets), or (sources,) if `paired`.

    With `debias`, the last three attributes are the worst of each pair's three problems.

    Attributes:
        reg: The `reg` that was used.
        value: As in `Transport`, or with `debias` as in `Divergence`.
        value_linear: Each pair's transport cost alone, ``<plan, cost>``. It is never debiased.
        converged: Whether `marginal_error` reached `tol`.
        marginal_error: The two marginals' L1 errors, added, over the plan's mass.
        n_iter: The steps taken.

    Example:
        >>> fastot.pairwise(np.eye(3), points=[0, 1, 2], reg=0.1)
        Distances(shape=(3, 3), converged=9/9, reg=0.1)
    """

    value: Array
    value_linear: Array
    converged: Array
    marginal_error: Array
    n_iter: Array

    def __init__(self, results: PairResults, reg: float, origin: Origin):
        self.reg = reg
        self._results = results
        self._origin = origin

    def __getattr__(self, name: str) -> Array:
        """Moves an array to the caller's library on first use, as that may be a copy."""
        if name not in PairResults._fields:
            raise AttributeError(f"Distances has no {name!r}, and keeps no plan or potential")
        return vars(self).setdefault(name, export(getattr(self._results, name), self._origin))

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *PairResults._fields})

    def __repr__(self) -> str:
        converged = to_host(self._results.converged)
        state = f"converged={converged.sum()}/{converged.size}"
        return f"Distances(shape={converged.shape}, {state}, reg={self.reg:.4g})"

    def _state(self) -> dict[str, Any]:
        results = {name: to_host(array) for name, array in self._results._asdict().items()}
        return {"results": results, "reg": self.reg, "library": self._origin.library}

    def _restore(self, **state: Any) -> None:
        self.reg, self._origin = state["reg"], stored_origin(state["library"])
        self._results = PairResults(**state["results"])
