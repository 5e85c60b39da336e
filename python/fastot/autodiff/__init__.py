"""Derivatives for PyTorch and JAX. The operations hold the numerics, and the adapters none."""
