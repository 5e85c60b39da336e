"""Time fastot beside its peers: python bench/run.py [names].

Each contender runs in a process of its own. Its first call, which holds any compilation, is not
timed. Its time is the median of the later calls, and counts only if the answer passes the check.
A time in brackets is that of an answer that did not.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import cluster_contests
import distance_contests
import mixture_contests
import training_contests
import transport_contests
from contest import Contest

_GROUPS = (
    transport_contests,
    distance_contests,
    training_contests,
    mixture_contests,
    cluster_contests,
)

CPU: dict[str, Contest] = {name: own for group in _GROUPS for name, own in group.CPU.items()}
GPU = {f"gpu_{name}": own for group in _GROUPS for name, own in group.GPU.items()}
CONTESTS = CPU | GPU


def resident_megabytes(field: str) -> float:
    line = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if field in line
    )
    return int(line.split()[1]) / 1024


def measure(contest: Contest, contender: str, seed: int, scale: float) -> dict[str, float]:
    entry = contest.contenders[contender](contest.make(seed, scale))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_megabytes("VmRSS")
    entry.call()
    peak = resident_megabytes("VmHWM") - before
    times: list[float] = []
    while sum(times) < 1 or (len(times) < 3 and sum(times) < 5):
        begin = time.perf_counter()
        answer = entry.call()
        times.append(time.perf_counter() - begin)
    return {"ms": 1e3 * statistics.median(times), "error": float(entry.error(answer)), "peak": peak}


def measure_apart(name: str, contender: str, options: argparse.Namespace) -> dict[str, float] | str:
    """The figures, or why there are none."""
    # These pin OpenBLAS to older kernels, which would slow the peers.
    pinned = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    environment = {key: value for key, value in os.environ.items() if key not in pinned}
    environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if contender != "fastot":
        environment |= CONTESTS[name].environment
    command = [sys.executable, __file__, name, f"--only={contender}"]
    command += [f"--seed={options.seed}", f"--scale={options.scale}"]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=options.limit
        )
    except subprocess.TimeoutExpired:
        return f"over {options.limit:g} s"
    if done.returncode:
        return f"failed: {done.stderr.strip().splitlines()[-1:]}"
    return json.loads(done.stdout.splitlines()[-1])


def report(name: str, options: argparse.Namespace) -> None:
    contest, times = CONTESTS[name], {}
    for contender in ["fastot"] if options.no_peers else contest.contenders:
        figures = measure_apart(name, contender, options)
        if isinstance(figures, str):
            print(f"{name:18}{contender:16}{figures}", flush=True)
            continue
        passed = figures["error"] <= contest.tolerance
        if passed or (contest.peers_may_miss and contender != "fastot"):
            times[contender] = figures["ms"]
        shown = f"{figures['ms']:.3f}" if passed else f"({figures['ms']:.3f})"
        print(
            f"{name:18}{contender:16}{shown:>12}{figures['error']:12.1e}{figures['peak']:10.0f}",
            flush=True,
        )
    if (own := times.pop("fastot", None)) is not None:
        verdict = [f"{min(times.values()) / own:.3g}x {min(times, key=times.get)}"] if times else []
        verdict += [f"target {contest.target_ratio:g}x"] if contest.target_ratio else []
        verdict += [f"target {contest.target_ms:g} ms"] if contest.target_ms else []
        print(f"{name:18}=> {', '.join(verdict) or 'no peer'}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"from: {' '.join(CONTESTS)}")
    parser.add_argument("--gpu", action="store_true", help="with no names, all GPU workloads")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    parser.add_argument("--limit", type=float, default=180, help="seconds for each contender")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--only", help="time this contender in this process, and print JSON")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CONTESTS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if options.only:
        print(
            json.dumps(
                measure(CONTESTS[options.names[0]], options.only, options.seed, options.scale)
            )
        )
        return
    print(f"{'workload':18}{'library':16}{'time, ms':>12}{'error':>12}{'peak, MB':>10}")
    for name in options.names or (GPU if options.gpu else CPU):
        report(name, options)


if __name__ == "__main__":
    main()
