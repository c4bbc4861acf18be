"""The throughput benchmark's results as Markdown tables and a plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

LABELS = {
    "compiled": "this trainer",
    "torchrun": "this trainer, torchrun",
    "eager": "this trainer, eager float32",
    "stable_baselines3": "Stable-Baselines3",
    "rl_games": "rl_games",
    "pool": "bare pool, no learning",
}


def spread(result: dict[str, Any]) -> str:
    rate, runs = result["steps_per_second"], result["runs"]
    return f"{rate:,.0f} ({min(runs):,.0f} to {max(runs):,.0f})"


def task_lines(name: str, task: dict[str, Any]) -> list[str]:
    ours, lines = task["contenders"]["compiled"], []
    for who, result in task["contenders"].items():
        ratio = ours["steps_per_second"] / result["steps_per_second"]
        cells = [name, LABELS[who], spread(result), f"{ratio:.2f}", f"{result['peak_mb']:.0f}"]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def table(results: dict[str, Any]) -> str:
    lines = [
        "| task | contender | steps/s: median (range) | ours ÷ it | peak MB |",
        "|---" * 5 + "|",
    ]
    for name, task in results["tasks"].items():
        lines += task_lines(name, task)
    lines += ["", "| task | env | policy | update | first update, cold | warm |", "|---" * 6 + "|"]
    for name, task in results["tasks"].items():
        ours = task["contenders"]["compiled"]
        phases = ours["seconds_per_iteration"].values()
        cells = [name, *(f"{seconds / sum(phases):.0%}" for seconds in phases)]
        cells += [
            f"{task['cold_first_update_seconds']:.0f} s",
            f"{ours['first_update_seconds']:.1f} s",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    if "sweep" in results:
        lines += ["", "| environments | steps/s: median (range) | peak MB |", "|---" * 3 + "|"]
        lines += [
            f"| {n} | {spread(r)} | {r['peak_mb']:.0f} |" for n, r in results["sweep"].items()
        ]
    return "\n".join(lines)


def plot(results: dict[str, Any], path: Path) -> None:
    tasks, about = results["tasks"], results["machine"]
    figure = Figure(figsize=(2 + 2.4 * len(tasks), 2.6), layout="constrained")
    panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
    for axes, (name, task) in zip(panels, tasks.items(), strict=True):
        for row, (who, result) in enumerate(task["contenders"].items()):
            rate, runs = result["steps_per_second"] / 1000, [r / 1000 for r in result["runs"]]
            axes.barh(
                -row, rate, color={"compiled": "#1f6fd0", "pool": "#dddddd"}.get(who, "#999999")
            )
            axes.plot([min(runs), max(runs)], [-row, -row], color="black", linewidth=1)
            label = f" {rate:.0f}" if rate > 99 else f" {rate:#.3g}"
            axes.text(max(runs), -row, label, va="center")
        axes.set_yticks(
            range(0, -len(task["contenders"]), -1), [LABELS[w] for w in task["contenders"]]
        )
        axes.set(title=name, xmargin=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    hardware = f"{about['cores']} cores of {about['cpu']}, {about['gpu'] or 'no GPU'}"
    figure.supxlabel(f"thousand steps per second: median and range, on {hardware}", fontsize=10)
    figure.savefig(path, dpi=110)
