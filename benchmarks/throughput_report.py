"""What throughput.py has measured, as a table and a picture."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure  # envpool brings it

LABELS = {
    "defaults": "ours, defaults",
    "given": "ours, with the given sizes",
    "shared": "the same, each of --at-once runs",
    "adam": "ours, Adam in float32",
    "torchrun": "the same, by the runner under torchrun",
    "other_torchrun": "that, by the scripts of --against",
    "runner": "the first row, by the runner",
    "other": "the first row, by the scripts of --against",
    "jax": "JAX learner",
    "rejax": "Rejax",
    "rl_games": "rl_games",
    "stable_baselines3": "Stable-Baselines3",
    "pool": "bare pool, with random actions",
}
NOT_PLOTTED = ["pool", "shared", "runner", "other", "other_torchrun"]
COLOURS = dict.fromkeys(["defaults", "given", "adam"], "#1f6fd0")


def label(who: str, compiled: bool) -> str:
    is_ours = who in ("defaults", "given", "adam")
    return LABELS[who] + (", --no-compile" if is_ours and not compiled else "")


def table(results: dict[str, Any]) -> str:
    speeds = [
        "| workload | contender | steps/s: median (range) | first row ÷ it |",
        "|---" * 4 + "|",
    ]
    shares = ["| workload | waiting for the pools | acting | updating |", "|---" * 4 + "|"]
    for name, task in results["tasks"].items():
        names = [who for who in LABELS if who in task["contenders"]]
        ours = task["contenders"][names[0]]
        for who in names:
            rate = task["contenders"][who]["steps_per_second"]
            runs = task["contenders"][who]["runs"]
            spread = f"{rate:,.0f}"
            if len(runs) > 1:
                spread += f" ({min(runs):,.0f} to {max(runs):,.0f})"
            cells = [name * (who == names[0]), label(who, task["compiled"]), spread]
            speeds.append(f"| {' | '.join(cells)} | {ours['steps_per_second'] / rate:.2f} |")
        phases = ours["seconds_per_iteration"].values()
        shares.append(f"| {name} | {' | '.join(f'{x / sum(phases):.0%}' for x in phases)} |")
    return "\n".join([*speeds, "", *shares])


def plot(results: dict[str, Any], path: Path) -> None:
    tasks = results["tasks"]
    rows = math.ceil(len(tasks) / 3)
    figure = Figure(figsize=(2 + 2.8 * min(3, len(tasks)), 0.4 + 2.2 * rows), layout="constrained")
    names = [who for who in LABELS if any(who in task["contenders"] for task in tasks.values())]
    names = [who for who in names if who not in NOT_PLOTTED]
    for place, (name, task) in enumerate(tasks.items()):
        axes = figure.add_subplot(rows, min(3, len(tasks)), place + 1)
        for row, who in enumerate(names):
            if result := task["contenders"].get(who):
                rate = result["steps_per_second"] / 1000
                runs = [run / 1000 for run in result["runs"]]
                axes.barh(row, rate, color=COLOURS.get(who, "#999999"))
                axes.plot([min(runs), max(runs)], [row, row], color="black", linewidth=1)
                axes.text(max(runs), row, f" {rate:.3g}", va="center")
        pool = task["contenders"].get("pool")
        caption = f"\nbare pool: {pool['steps_per_second'] / 1000:,.1f}" if pool else ""
        axes.set_title(name + caption, fontsize=10)
        axes.set_yticks(range(len(names)), [LABELS[who] * (place % 3 == 0) for who in names])
        axes.set(xmargin=0.25, ylim=(len(names) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    about = results["machine"]
    hardware = f"{about['cores']} cores of {about['cpu']}, {about['gpu'] or 'no GPU'}"
    figure.supxlabel(f"thousand steps per second: median and range, on {hardware}", fontsize=10)
    figure.savefig(path, dpi=100)
