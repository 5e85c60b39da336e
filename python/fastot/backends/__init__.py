"""The backends: the same few primitives each."""

from fastot.arrays import Origin
from fastot.backends.cpu import CpuBackend
from fastot.backends.interface import Backend
from fastot.backends.numpy import NumpyBackend

CPU = CpuBackend()
NUMPY = NumpyBackend()


def choose_backend(name: str | None, origin: Origin) -> Backend:
    """The backend that was asked for, or else the one where the data is."""
    if name is None or name == "cpu":
        return CPU
    if name == "numpy":
        return NUMPY
    if name == "cuda":
        raise RuntimeError(
            "backend='cuda' is not available: this build of fastot has no CUDA module"
        )
    raise ValueError(f"backend must be 'cpu', 'cuda', 'numpy' or None, not {name!r}")
