"""Give one photograph the colours of another: python examples/colour_transfer.py [picture.png].

The photographs are scikit-learn's samples, by danielbuechele and vultilion (CC BY 2.0).
"""

import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

import fastot


def palette(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The colours in use, at 64 levels a channel, and how many pixels have each."""
    levels, counts = np.unique((pixels * 63).round() @ [64**2, 64, 1], return_counts=True)
    return np.float32(np.transpose(np.unravel_index(levels.astype(int), (64,) * 3)) / 63), counts


def main(path: Path, stride: int = 1) -> tuple[np.ndarray, np.ndarray]:
    target, source = (image[::stride, ::stride] / 255 for image in load_sample_images().images)
    x0, x1 = source.reshape(-1, 3), target.reshape(-1, 3)
    fastot.show_config()

    (colours0, counts0), (colours1, counts1) = palette(x0), palette(x1)
    begin = time.perf_counter()
    result = fastot.solve_sample(colours0, colours1, counts0, counts1, reg=0.01, normalize=True)
    print(
        f"Sinkhorn distance between {len(colours0):,} and {len(colours1):,} colours: "
        f"{result.value:.4f} ({time.perf_counter() - begin:.2f} s)"
    )

    # Spreading each pixel over its 8-bit step keeps components off the planes of saturated colours.
    rng = np.random.default_rng(0)
    spread = [x + rng.uniform(-0.5, 0.5, x.shape) / 255 for x in (x0, x1)]
    begin = time.perf_counter()
    starts = [fastot.fit_gmm(x, 8, tol=1e-2, rng=0).gmm for x in spread]
    fit = fastot.fit_gmm_pair(*spread, starts, reg=0.01, weight_transport=0.1, tol=1e-3)
    print(
        f"Distance between the coupled mixtures of all {len(x0):,} pixels of each: "
        f"{fit.transport.value:.4f} ({time.perf_counter() - begin:.2f} s)"
    )

    recoloured = fit.transport.map(source).clip(0, 1)
    Image.fromarray(np.uint8(np.hstack([source, target, recoloured]) * 255 + 0.5)).save(path)
    print(f"Saved {path}: the source, the target, and the source in the target's colours")
    return recoloured, target


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "colour_transfer.png"))
