"""Run the benchmarks of speed one after another, and sum them up: make bench"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

FOLDER = pathlib.Path(__file__).parent
# The ranks to launch (None: one process on the free wire), and the script with its arguments.
RUNS = {
    "tiny": (None, "small_ops.py"),
    "free-wire": (None, "llama_step.py --free-wire --hidden=64 --batch=2 --sequence=16 --rounds=240"),
    "small-free-wire": (None, "llama_step.py --free-wire --hidden=256 --batch=2 --sequence=32 --rounds=120"),
    "small": (2, "llama_step.py --hidden=256 --batch=2 --sequence=32 --rounds=480"),
    "large": (2, "llama_step.py --memory"),
    "compiled-free-wire": (None, "compiled_step.py --free-wire --hidden=64 --batch=2 --sequence=16 --rounds=240"),
    "compiled-small": (2, "compiled_step.py --hidden=256 --batch=2 --sequence=32 --rounds=120"),
    "compiled-large": (2, "compiled_step.py --rounds=24"),
    "compiled-zero3": (2, "compiled_step.py --work=zero3 --hidden=256 --rounds=24"),
    "compile-time": (None, "compiled_step.py --work=compile --free-wire --hidden=256"),
    "four-ranks": (4, "transport.py --hidden=256 --batch=2 --sequence=32 --rounds=40"),
    "data-parallel": (2, "data_parallel.py --hidden=256 --rounds=120"),
    "generate": (2, "generate_token.py"),
    "lora": (2, "lora_step.py"),
    "divided": (2, "divided.py"),
    "pipeline": (2, "pipeline_step.py"),
    "pipeline-idle": (4, "pipeline_idle.py"),
    "strategies": (2, "strategies.py"),
    "scaling": (None, "scaling.py"),
}
# These run with shared memory off, as between hosts.
ON_GLOO = {f"{name}-gloo": RUNS[name] for name in ("small", "large", "compiled-small", "compiled-large")}
ON_GLOO["checks"] = (2, "transport.py --hidden=256 --batch=2 --sequence=32 --rounds=600")
RUNS |= ON_GLOO


def measure(names: list[str], passed_on: list[str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        record = pathlib.Path(scratch, "ratios.jsonl")
        for name in names:
            ranks, (script, *arguments) = RUNS[name][0], RUNS[name][1].split()
            launcher = ["-m", "shardwise", "run", "-n", str(ranks)] if ranks else []
            command = [sys.executable, *launcher, FOLDER / script, *arguments, f"--record={record}", *passed_on]
            print(f"\n== {name}", flush=True)
            environment = {**os.environ, "SHARDWISE_SHARED_MEMORY": "0"} if name in ON_GLOO else None
            if status := subprocess.run(command, env=environment).returncode:
                raise SystemExit(f"the run {name!r} failed with status {status}; --only picks the others")
        return [json.loads(line) for line in record.read_text().splitlines()]


def cell(quartiles: list[float] | None) -> str:
    if quartiles is None:
        return ""
    low, median, high = quartiles
    return f"{median:.3f}" + (f" ({low:.3f} to {high:.3f})" if low < high else "")


def ours(row: dict[str, Any]) -> list[float]:
    return next(quartiles for name, quartiles in row["ratios"].items() if name != "DTensor")


def summary(rows: list[dict[str, Any]]) -> str:
    width = 2 + max(len(row["title"]) for row in rows)
    lines = [f"{'':{width}}{'over':15}{'shardwise':26}DTensor"]
    lines += [f"{r['title']:{width}}{r['base']:15}{cell(ours(r)):26}{cell(r['ratios'].get('DTensor'))}" for r in rows]
    return "\n".join(line.rstrip() for line in lines)


def plot(rows: list[dict[str, Any]], path: pathlib.Path) -> None:
    """The rows in which both libraries meet a third contender."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if "DTensor" in row["ratios"]]
    figure = Figure(figsize=(8, 1 + 0.6 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, name, colour in ((-0.2, "shardwise", "#1f6fb2"), (0.2, "DTensor", "#b0b0b0")):
        low, median, high = zip(*(row["ratios"][name] for row in rows))
        spread = [[m - a for m, a in zip(median, low)], [b - m for m, b in zip(median, high)]]
        bars = axes.barh([i + shift for i in range(len(rows))], median, 0.4, xerr=spread, color=colour, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["title"] for row in rows])
    axes.set_xlabel("over hand-written code (median and quartiles; lower is better)")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, such as --device, go to each script.")
    parser.add_argument("--only", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--plot", type=pathlib.Path, help="an image file to draw the ratios in")
    options, passed_on = parser.parse_known_args()
    rows = measure(options.only, passed_on)
    print(f"\n{summary(rows)}")
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
