"""Draw the README's chart from the figures in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
LABELS = {
    "colours": "Sinkhorn, 8,000² colours",
    "batch": "Sinkhorn, 5,000 problems of 32²",
    "dense": "Sinkhorn, 4,000² cost",
    "training": "Divergence and gradient, 8 \N{MULTIPLICATION SIGN} 1,024²",
    "em": "EM, 200,000 points",
    "exact": "Exact, 5,000 problems of 30²",
    "digits": "Distances of 400² digits",
    "exact_random1000": "Exact, 1,000² random cost",
}


def main() -> None:
    rows = re.findall(
        r"^\| `(\w+)` \|.*?\| ([\d.]+)x \|", (DOCS / "performance.md").read_text(), re.M
    )
    bars = sorted((float(ratio), LABELS[name]) for name, ratio in rows if name in LABELS)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fastot"}
    figure, ax = plt.subplots(figsize=(7.5, 2.8), layout="tight")
    ax.bar_label(ax.barh([label for _, label in bars], [r for r, _ in bars]), fmt=" %gx")
    ax.set(xscale="log", xlim=(1, 500), xlabel="Speed over the fastest peer, on 2 CPU cores")
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
