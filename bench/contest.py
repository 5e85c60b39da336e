"""What a benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """A contender, ready to be timed. `call` returns once the answer is complete."""

    call: Callable[[], Any]
    error: Callable[[Any], float]


@dataclass
class Contest:
    """`make(seed, scale)` gives the inputs. `contenders[name](inputs)` gives an Entry."""

    make: Callable[[int, float], Any]
    contenders: dict[str, Callable[[Any], Entry]]
    tolerance: float
    target_ratio: float | None = None
    target_ms: float | None = None
    peers_may_miss: bool = False  # Their time counts whatever their error.
    environment: dict[str, str] = field(default_factory=dict)


def place(array: Any, gpu: bool) -> Any:
    """The array where fastot is to find it."""
    if array is None or not gpu:
        return array
    import cupy

    return cupy.asarray(array)


def finished(result: Any, gpu: bool) -> Any:
    if gpu:
        import cupy

        cupy.cuda.get_current_stream().synchronize()
    return result
