"""The throughput benchmark's results as Markdown tables and a plot."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

LABELS = {
    "adam": "this trainer",
    "torchrun": "this trainer, torchrun",
    "muon": "this trainer with Muon",
    "jax": "JAX learner",
    "rejax": "Rejax",
    "rl_games": "rl_games",
    "stable_baselines3": "Stable-Baselines3",
    "pool": "bare pool",
}
COLOURS = {"adam": "#1f6fd0", "muon": "#8fb7e8"}


def table(results: dict[str, Any]) -> str:
    speeds = ["| work | contender | steps/s: median (range) | ours ÷ it |", "|---" * 4 + "|"]
    shares = ["| work | waiting for the pools | acting | updating |", "|---" * 4 + "|"]
    for name, task in results["tasks"].items():
        ours = task["contenders"]["adam"]
        for who in filter(task["contenders"].__contains__, LABELS):
            rate = task["contenders"][who]["steps_per_second"]
            runs = task["contenders"][who]["runs"]
            spread = f"{rate:,.0f} ({min(runs):,.0f} to {max(runs):,.0f})"
            cells = [name * (who == "adam"), LABELS[who], spread]
            speeds.append(f"| {' | '.join(cells)} | {ours['steps_per_second'] / rate:.2f} |")
        phases = ours["seconds_per_iteration"].values()
        shares.append(f"| {name} | {' | '.join(f'{x / sum(phases):.0%}' for x in phases)} |")
    return "\n".join([*speeds, "", *shares])


def plot(results: dict[str, Any], path: Path) -> None:
    tasks = results["tasks"]
    rows = math.ceil(len(tasks) / 3)
    figure = Figure(figsize=(2 + 2.8 * min(3, len(tasks)), 0.4 + 2.2 * rows), layout="constrained")
    names = [who for who in LABELS if any(who in task["contenders"] for task in tasks.values())]
    names = [who for who in names if who != "pool"]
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
