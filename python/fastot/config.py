"""What this installation runs on."""

from fastot import _cpu

__version__ = "0.1.0"


def show_config() -> None:
    """Print the version, the instruction set, the threads and the state of CUDA."""
    print(f"fastot {__version__}")
    print(f"instruction set: {_cpu.isa} (available: {', '.join(_cpu.supported_isas)})")
    print(f"threads: {_cpu.threads()}")
    print("CUDA: not in this build")
