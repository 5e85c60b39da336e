"""Time random workloads beside their fastest peers, worst ratio first: python bench/sweep.py.

A peer is stopped once it is sure to lose by `--enough` times, or at `--limit` if it has lost by
three. A ratio is then a lower bound, shown with ">"; and so it is where no peer reaches the error.
"""

import argparse
import importlib
import json
import statistics
from pathlib import Path
from typing import NamedTuple

from draws import FAMILIES, Dice
from timing import measure_apart, unpin_blas

_ORDER = [name for name, (_, share) in FAMILIES.items() for _ in range(share)]
_LIBRARIES = ("fastot", "geomloss", "ot", "ott", "sklearn.mixture", "dask.array", "scipy.optimize")
_BUDGET = 0.1


class Outcome(NamedTuple):
    number: int
    description: str
    seconds: float  # Infinite if fastot failed.
    peer: str
    peer_seconds: float
    is_bound: bool

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    def __str__(self) -> str:
        ratio = f"{'>' * self.is_bound}{self.ratio:.1f}x"
        timing = f"{1e3 * self.seconds:10.3f} ms  {self.peer:15}"
        return f"{self.number:4} {ratio:>8}{timing}{self.description}"


def run(number: int, options: argparse.Namespace, earlier: Outcome | None) -> Outcome:
    family, dice = _ORDER[number % len(_ORDER)], Dice([options.seed, number], options.gpu)
    contest = FAMILIES[family][0](dice)
    inputs = contest.make(options.seed * 100_000 + number, 1)
    settings = (f"{name}={value}" for name, value in dice.settings.items() if value is not None)
    description = " ".join([family, *settings])
    own = measure_apart(contest, "fastot", inputs, 10 * options.limit, _BUDGET)
    if not own.error <= contest.tolerance:
        failure = own.failure or f"error {own.error:.1e}"
        return Outcome(number, f"{description}: {failure}", float("inf"), "", 0, False)
    if earlier and earlier.peer:
        return earlier._replace(seconds=own.seconds)
    # A first call is slower than the rest, by up to the 50 ms here.
    best = min(options.enough * own.seconds + 0.05, max(options.limit, 3 * own.seconds))
    peer, is_bound = "none", True
    for name in list(contest.contenders)[1:]:
        figures = measure_apart(contest, name, inputs, 1.2 * best + 0.05, _BUDGET)
        if figures.failure not in ("", "stopped"):
            print(f"{number:4} {name} failed: {figures.failure}")
        if figures.error <= contest.tolerance and (figures.seconds < best or is_bound):
            best, peer, is_bound = figures.seconds, name, False
    if is_bound:
        best = min(best, options.enough * own.seconds)
    return Outcome(number, description, own.seconds, peer, best, is_bound)


def summarise(outcomes: list[Outcome]) -> None:
    print("\nWorst first:", *sorted(outcomes, key=lambda outcome: outcome.ratio)[:40], sep="\n")
    print(f"\n{'family':18}{'cases':>6}{'least':>8}{'median':>8}{'under 2x':>10}")
    for family in (*FAMILIES, ""):
        ratios = [o.ratio for o in outcomes if family in ("", o.description.split()[0])]
        if ratios:
            figures = f"{min(ratios):8.1f}{statistics.median(ratios):8.1f}"
            print(f"{family or 'all':18}{len(ratios):6}{figures}{sum(r < 2 for r in ratios):10}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"workloads' numbers, or: {' '.join(FAMILIES)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--gpu", action="store_true", help="give fastot CuPy arrays")
    parser.add_argument("--enough", type=float, default=30)
    parser.add_argument("--limit", type=float, default=10, help="seconds for a peer's call")
    parser.add_argument("--peers", type=Path, help="keep the peers' times here, to profile against")
    options = parser.parse_args()
    unpin_blas()
    for library in _LIBRARIES:  # Once, and not in each contender's process.
        importlib.import_module(library)
    has_earlier = options.peers and options.peers.exists()
    saved = json.loads(options.peers.read_text()) if has_earlier else {}
    outcomes = []
    for number in range(options.count):
        if options.only and not {str(number), _ORDER[number % len(_ORDER)]} & set(options.only):
            continue
        key = f"{options.seed} {number}"
        outcomes.append(run(number, options, Outcome(*saved[key]) if key in saved else None))
        print(outcomes[-1], flush=True)
        if options.peers:
            saved[key] = outcomes[-1]
            options.peers.write_text(json.dumps(saved))
    summarise(outcomes)


if __name__ == "__main__":
    main()
