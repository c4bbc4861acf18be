"""The comparison of the algorithms as Markdown tables and plots."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
from common import mean_and_interval
from matplotlib.figure import Figure

Run = dict[str, Any]
COLOURS = {"actor_critic": "#555555", "importance_sampling": "#e07b00", "ppo": "#1f6fd0"}
PAPER = {"no clipping": -0.39, "ε = 0.1": 0.76, "ε = 0.2": 0.82, "ε = 0.3": 0.70}  # its Table 1


def by_rate(results: dict[str, Any], role: str, *variant: Any) -> dict[float, list[Run]]:
    """The "search" or "scored" runs of one (task, algorithm, epochs, ε), for each learning rate."""
    found: dict[float, list[Run]] = {}
    for name, run in sorted(results["runs"].items()):
        *words, rate, seed = name.split()
        if words == list(map(str, variant)) and int(seed) in results["seeds"][role]:
            found.setdefault(float(rate), []).append(run)
    return found


def returns(runs: list[Run]) -> np.ndarray:
    return np.array([run["return"] for run in runs])


def best_rate(results: dict[str, Any], task: str, algorithm: str, epochs: int) -> float:
    runs = by_rate(results, "search", task, algorithm, epochs, 0.2)
    return max(runs, key=lambda rate: returns(runs[rate]).mean())


def best(results: dict[str, Any], task: str, name: str, epochs: int, clip: float) -> list[Run]:
    runs = by_rate(results, "scored", task, name, epochs, clip)
    return runs[best_rate(results, task, name, epochs)]


def with_interval(tasks: list[np.ndarray], digits: int) -> str:
    mean, low, high = mean_and_interval(tasks)
    return f"{mean:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def table(results: dict[str, Any], tasks: list[str], epochs: list[int]) -> str:
    lines = [f"| algorithm | epochs | {' | '.join(tasks)} |", "|---" * (2 + len(tasks)) + "|"]
    for name in COLOURS:
        for count in epochs[:1] if name == "actor_critic" else epochs:
            each = [returns(best(results, task, name, count, 0.2)) for task in tasks]
            cells = [with_interval([scores], digits=0) for scores in each]
            lines.append(f"| `{name}` | {count} | {' | '.join(cells)} |")
    variants = [("importance_sampling", 0.2), ("ppo", 0.1), ("ppo", 0.2), ("ppo", 0.3)]
    scaled = []
    for task in tasks:  # 0 is the untrained policy and 1 the best variant, as in the paper
        floor = returns(by_rate(results, "scored", task, "ppo", 1, 0.2)[0]).mean()
        each = [returns(best(results, task, name, epochs[-1], clip)) for name, clip in variants]
        top = max(scores.mean() for scores in each)
        scaled.append([(scores - floor) / (top - floor or 1) for scores in each])
    lines += ["", "| | here | the paper |", "|---" * 3 + "|"]
    for (label, paper), row in zip(PAPER.items(), zip(*scaled, strict=True), strict=True):
        lines.append(f"| {label} | {with_interval(list(row), digits=2)} | {paper:.2f} |")
    return "\n".join(lines)


def plot_epochs(results: dict[str, Any], tasks: list[str], epochs: list[int], path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    grid = figure.subplots(3, len(tasks), sharex=True, squeeze=False)
    labels = {
        "return": "evaluation return",
        "kl": "median KL an update",
        "largest_ratio": "largest ratio",
    }
    for row, key in zip(grid, labels, strict=True):
        for axes, task in zip(row, tasks, strict=True):
            middle = statistics.mean if key == "return" else statistics.median
            for name, colour in COLOURS.items():
                counts = epochs[:1] if name == "actor_critic" else epochs
                seeds = [[run[key] for run in best(results, task, name, n, 0.2)] for n in counts]
                axes.plot(counts, list(map(middle, seeds)), "o-", color=colour, label=name)
                axes.plot(counts, seeds, ".", color=colour, alpha=0.4)
            axes.set(xscale="log", yscale="linear" if key == "return" else "log")
            axes.set_xticks(epochs, epochs)
            axes.set_xticks([], minor=True)
            axes.set_title(task if key == "return" else "")
        row[0].set_ylabel(labels[key])
    grid[1, 0].legend()
    figure.supxlabel(
        "epochs per batch, each at its best learning rate (faint dots: seeds)", fontsize=10
    )
    figure.savefig(path, dpi=90)


def plot_objective(path: Path) -> None:
    import torch

    from ppo_discrete import Args, objective

    figure, ratio = Figure(figsize=(8, 2.8), layout="constrained"), torch.linspace(0.4, 1.6, 121)
    for axes, advantage in zip(figure.subplots(1, 2), [1.0, -1.0], strict=True):
        for args, style in [(Args(algorithm="importance_sampling"), "--"), (Args(), "-")]:
            value = objective(ratio.log(), ratio, torch.tensor(advantage), args)
            axes.plot(ratio, value, style, color=COLOURS[args.algorithm], label=args.algorithm)
        axes.set(title=f"A = {advantage:+.0f}", xlabel="ratio ω", ylabel="objective")
        axes.set_xticks([0.8, 1, 1.2], ["1 − ε", "1", "1 + ε"])
        axes.legend()
    figure.savefig(path, dpi=100)
