"""The scores as Markdown tables and a plot."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from common import mean_and_interval
from matplotlib.figure import Figure
from suite import SUITE

Runs = dict[str, dict[str, Any]]  # by task, then by seed


def kept(run: dict[str, Any]) -> float:
    """The share of its best evaluation's gain over the untrained policy that a run ends with."""
    untrained, *later = (score for _, score in run["curve"])
    return (later[-1] - untrained) / (max(later) - untrained) if max(later) > untrained else 1.0


def aggregate(tasks: Runs) -> str:
    """The mean over tasks, with 0 the untrained policy and 1 the target."""
    scaled = []
    for task, seeds in tasks.items():
        floor = np.mean([run["curve"][0][1] for run in seeds.values()])
        scores = np.array([run["score"] for run in seeds.values()])
        scaled.append((scores - floor) / (SUITE[task].target - floor))
    mean, low, high = mean_and_interval(scaled)
    return f"{mean:.3f} (95% interval {low:.3f} to {high:.3f}) on {len(tasks)} tasks"


def table(results: dict[str, Any]) -> str:
    lines = []
    for flags, tasks in results["flags"].items():
        lines += [f"With {flags or 'the defaults'}: {aggregate(tasks)}", ""]
        lines += ["| task | steps | target | mean | seeds | least gain kept |", "|---" * 6 + "|"]
        for task in filter(tasks.__contains__, SUITE):
            runs = [run for _, run in sorted(tasks[task].items())]
            scores = [round(run["score"], 4) + 0.0 for run in runs]  # −0.0 + 0.0 is 0.0
            cells = [task, f"{runs[0]['steps'] / 1e6:.2g}M", f"{SUITE[task].target:g}"]
            cells += [f"{np.mean(scores):.4g}", ", ".join(f"{score:.4g}" for score in scores)]
            lines.append(f"| {' | '.join(cells)} | {min(map(kept, runs)):.0%} |")
        lines.append("")
    return "\n".join(lines)


def ablation(results: dict[str, Any]) -> str:
    """A row for each set of flags, on the tasks that ran with any: the mean (lowest to highest)."""
    flagged = {task for flags, tasks in results["flags"].items() if flags for task in tasks}
    names = [task for task in SUITE if task in flagged]
    lines = [f"| flags | {' | '.join(names)} |", "|---" * (len(names) + 1) + "|"]
    for flags, tasks in results["flags"].items():
        cells = [f"`{flags}`" if flags else "none"]
        for task in names:
            scores = sorted(round(run["score"], 2) + 0.0 for run in tasks.get(task, {}).values())
            spread = f" ({scores[0]:.4g} to {scores[-1]:.4g})" if len(scores) > 1 else ""
            cells.append(f"{np.mean(scores):.4g}{spread}" if scores else "")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(tasks: Runs, path: Path) -> None:
    rows = math.ceil(len(tasks) / 4)
    figure = Figure(figsize=(11, 0.5 + 2 * rows), layout="constrained")
    for place, task in enumerate(filter(tasks.__contains__, SUITE), 1):
        axes = figure.add_subplot(rows, min(4, len(tasks)), place)
        for run in tasks[task].values():
            steps, scores = np.transpose(run["curve"])
            axes.plot(steps / 1e6, scores, ".-", color="#1f6fd0", linewidth=1)
        axes.axhline(SUITE[task].target, color="grey", linestyle=":")
        axes.set_title(task, fontsize=10)
    figure.supxlabel("million steps (a line for each seed's evaluations; dotted: target)", size=10)
    figure.savefig(path, dpi=90)
