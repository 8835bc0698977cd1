"""Draw the curves of one run, or of several side by side. It needs `pip install matplotlib`.

python plot.py runs/dpo runs/dpo-lora --metrics loss reward_accuracy --output curves.png
"""

import argparse
import json
import math
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

USUAL = ("loss", "token_accuracy", "reward_accuracy", "reward_margin", "chosen_win", "reward", "kl")
Lines = list[dict[str, float]]


def read(run: Path) -> Lines:
    """A line of metrics for each step, after the validation before training if there was one."""
    try:
        whole_lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]  # it may be running
        before = json.loads((run / "run.json").read_text()).get("before_training", {})
        return [{"step": 0} | before, *map(json.loads, whole_lines)]
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read {run} as a run's output folder ({error})")


def curve(lines: Lines, name: str) -> tuple[list[float], list[float]]:
    found = [line for line in lines if name in line]
    return [line["step"] for line in found], [line[name] for line in found]


def smoothed(values: list[float]) -> list[float]:
    reach = len(values) // 30
    return [float(np.mean(values[max(0, i - reach) : i + reach + 1])) for i in range(len(values))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="output folders")
    parser.add_argument(
        "--metrics", nargs="+", help="names from metrics.jsonl (default: the main ones)"
    )
    parser.add_argument("--output", type=Path, help="(default: curves.png in the first run)")
    args = parser.parse_args()
    if not find_spec("matplotlib"):
        sys.exit("error: plot.py needs `pip install matplotlib`")
    from matplotlib.figure import Figure

    runs = {run: read(run) for run in args.runs}
    logged = {name for lines in runs.values() for line in lines for name in line}
    names = args.metrics or [name for name in USUAL if name in logged] or ["loss"]
    for name in set(names) - logged:
        sys.exit(f"error: no run has logged {name}; there are {', '.join(sorted(logged))}")

    columns, rows = min(3, len(names)), math.ceil(len(names) / 3)
    figure = Figure(figsize=(4.5 * columns, 3 * rows), layout="constrained")
    for place, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, place, title=name, xlabel="step")
        axes.spines[["top", "right"]].set_visible(False)
        for number, (run, lines) in enumerate(runs.items()):
            (steps, values), colour = curve(lines, name), f"C{number}"
            axes.plot(steps, values, color=colour, alpha=0.2)
            axes.plot(steps, smoothed(values), color=colour, label=str(run))
            if (validation := curve(lines, f"eval_{name}"))[0]:
                axes.plot(*validation, "o:", color=colour, label=f"{run}, held out")
    figure.axes[0].legend(frameon=False, fontsize="small")
    output = args.output or args.runs[0] / "curves.png"
    try:
        figure.savefig(output, dpi=120)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot write {output} ({error})")
    print(f"saved {output}")


if __name__ == "__main__":
    main()
