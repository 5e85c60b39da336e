"""The backends: the same few primitives each."""

from fastot.arrays import Origin
from fastot.backends.cpu import CpuBackend
from fastot.backends.cuda import CudaBackend
from fastot.backends.interface import Backend
from fastot.backends.numpy import NumpyBackend

CPU = CpuBackend()
NUMPY = NumpyBackend()


def choose_backend(name: str | None, origin: Origin) -> Backend:
    """The backend that was asked for, or else the one where the data is."""
    if name == "cpu" or (name is None and origin.gpu is None):
        return CPU
    if name == "cuda" or name is None:
        return CudaBackend(origin)
    if name == "numpy":
        return NUMPY
    raise ValueError(f"backend must be 'cpu', 'cuda', 'numpy' or None, not {name!r}")
