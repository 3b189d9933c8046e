#!/usr/bin/env python3
"""kvrouterd beside KVCR, Mooncake Store and Redis, in one run. Run setup.sh once, then this, as root.

Each system runs in a network namespace that has only loopback. The last line is JSON.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
PEERS = Path(os.environ.get("KVROUTERD_PEERS", Path.home() / ".cache/kvrouterd-peers"))
WORKLOADS = {
    "W1": "--pages 66 --page-bytes 16777216 --segments 128 --repeat 5 --warmup 1",
    "W2": "--pages 256 --page-bytes 1835008 --segments 56 --repeat 5 --warmup 1",
    "W3": "--pages 4096 --page-bytes 65536 --segments 1 --repeat 7 --lookups 300 --idle-seconds 3",
    "W4": "--pages 1 --page-bytes 65536 --segments 1 --repeat 1000 --warmup 50",
}
LOOKS = {
    "kvrouterd": ("kvrouterd", "#0b63c5"),
    "kvrouterd-tcp": ("with --transport tcp", "#063a73"),
    "kvrouterd-numpy": ("kvrouterd without its kernel", "#8db8e8"),
    "kvcr": ("KVCR", "#e08a1e"),
    "mooncake": ("Mooncake Store", "#4f9d69"),
    "redis": ("bare socket", "#b5b5b5"),
}
ISOLATE = ["timeout", "-k", "2", "120", "unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run(system, workload):
    system, _, variant = system.partition("-")
    python = HERE.parents[1] / ".venv/bin/python" if system == "kvrouterd" else PEERS / system / "bin/python"
    if not python.exists():
        sys.exit(f"no environment for {system}: run `make install` and setup.sh")
    environment = os.environ | {
        "REDIS_SERVER": str(PEERS / "redis-server/bin/redis-server"),
        "DO_NOT_TRACK": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "KVROUTERD_DISABLE_KERNELS": "native" if variant == "numpy" else "",
        "KVROUTERD_TRANSPORT": "tcp" if variant == "tcp" else "ucx",
    }
    command = [
        *ISOLATE,
        str(python),
        str(HERE / f"with_{system}.py"),
        *WORKLOADS.get(workload, workload).split(),
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-2000:]}\n{system} failed on {workload}")
    result = json.loads(done.stdout.splitlines()[-1])
    if result["loopback_bytes_per_payload_byte"] < 0.99:
        sys.exit(f"{system} did not move the pages over TCP on {workload}")
    return result


def draw(table, path):
    from matplotlib.figure import Figure

    figure, workloads = Figure(figsize=(7, 3), layout="constrained"), [name for name in table if name != "W4"]
    axes, systems = figure.subplots(), list(table[workloads[0]])
    width = 0.8 / len(systems)
    for index, system in enumerate(systems):
        label, color = LOOKS[system]
        places = [number + (index - (len(systems) - 1) / 2) * width for number in range(len(workloads))]
        bars = axes.bar(
            places,
            [table[name][system]["gb_per_s"] for name in workloads],
            0.95 * width,
            label=label,
            color=color,
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set_ylabel("GB/s over loopback TCP")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(systems), frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=list(WORKLOADS), help="W1..W4, or harness options in quotes"
    )
    parser.add_argument(
        "--systems", default="kvrouterd,kvrouterd-tcp,kvcr,mooncake,redis", help="also kvrouterd-numpy"
    )
    parser.add_argument("--rounds", type=int, default=1, help="interleaved rounds; medians are reported")
    parser.add_argument("--chart", type=Path, help="draw the throughputs into this file")
    args = parser.parse_args()
    table = {}
    for workload in args.workloads:
        runs = {system: [] for system in args.systems.split(",")}
        for _ in range(args.rounds):
            for system, results in runs.items():
                results.append(run(system, workload))
        for system, results in runs.items():
            row = {
                k: round(statistics.median(r[k] for r in results), 3)
                for k in ("gb_per_s", "cpu_s_per_gb", "p50_ms", "p99_ms", "store_ms", "lookup_256_p50_ms")
                if results[0][k] is not None
            }
            if idle := results[-1]["idle_cpu_percent"]:
                row["idle_cpu_percent"] = idle
            table.setdefault(workload, {})[system] = row
            print(f"{workload} {system:10}", *(f"{k}={v}" for k, v in row.items()), flush=True)
    print(json.dumps(table))
    if args.chart:
        draw(table, args.chart)


if __name__ == "__main__":
    main()
