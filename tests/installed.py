"""The main job, for an installed fastot. The arguments are modules to import first, in order."""

import importlib
import sys

import numpy as np

modules = {name: importlib.import_module(name) for name in [*sys.argv[1:], "fastot"]}
fastot = modules["fastot"]
assert fastot.__file__.startswith(sys.prefix), fastot.__file__
x = np.random.default_rng(0).normal(size=(3000, 3))

# Each library's OpenMP runs between calls to fastot's.
for _ in range(2):
    assert abs(fastot.divergence_sample(x, x + 1, reg=0.1).value - 3) < 1e-4
    if torch := modules.get("torch"):
        assert torch.ones(1 << 20).exp().sum() > 0
    if cluster := modules.get("sklearn.cluster"):
        assert cluster.KMeans(3).fit(x).n_iter_ > 0
assert abs(fastot.solve_sample(x[:200], x[:200] + 1, reg=0).value - 3) < 1e-9
assert fastot.fit_gmm_pair(x, x + 1, 1, reg="auto").converged
fastot.show_config()
