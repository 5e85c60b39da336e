"""The same calls on Dask arrays. Each task is a local call on one block."""
