"""Runs the CUDA backend with no GPU: its kernels on fibres, and a stand-in for CuPy."""

import importlib.util
import sys

from . import cupy


def install(module_path):
    spec = importlib.util.spec_from_file_location("fastot._cuda", module_path)
    sys.modules["fastot._cuda"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules["cupy"] = sys.modules["cupy.cublas"] = cupy
