"""Whether a call's arrays are being differentiated or traced, and by which framework."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fastot.arrays import is_tracked
from fastot.autodiff.operation import Operation


class Adapter(Protocol):
    LIBRARY: str

    def as_arrays(self, **values: Any) -> list[Any]:
        """The framework's arrays of floats on one device. None stays None."""

    def apply(self, operation: Operation, *arrays: Any) -> Sequence[Any]: ...

    def is_concrete(self, *arrays: Any) -> bool:
        """Whether their numbers can be read now."""

    def versions(self, arrays: Sequence[Any]) -> object:
        """Something that changes when an array is written to."""

    def constant(self, array: Any) -> Any:
        """The array, with no gradient through it."""

    def widest(self, array: Any) -> Any:
        """The array in float64, if the framework has that."""

    def concatenate(self, arrays: Sequence[Any]) -> Any: ...


def adapter(library: str) -> Adapter:
    if library == "torch":
        from fastot.autodiff import torch_adapter

        return torch_adapter
    from fastot.autodiff import jax_adapter

    return jax_adapter


def keeper(*values: Any) -> Adapter | None:
    """For arrays that are kept, and so may be differentiated after no_grad has ended."""
    is_parameter = any(getattr(value, "requires_grad", False) is True for value in values)
    return adapter("torch") if is_parameter else tracker(*values)


def tracker(*values: Any) -> Adapter | None:
    for value in values:
        if value is not None and type(value) is not np.ndarray and (library := is_tracked(value)):
            return adapter(library)
    return None
