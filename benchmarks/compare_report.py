"""What a comparison's runs show: their statistics, as a table and a picture."""

import itertools
import math
import re
import statistics
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy import stats

Runs = list[dict[str, Any]]
Interval = tuple[float, float, float]  # an estimate, and the ends of its 95% interval


def mean_of(scores: Any) -> Interval:
    """By Student's t. One score says nothing of the spread, so its interval is endless."""
    mean = float(np.mean(scores))
    half = stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores) if len(scores) > 1 else math.inf
    return mean, mean - half, mean + half


def difference(scores: list[float], baseline: list[float]) -> Interval:
    """By Welch's t, which allows the two to have different spreads."""
    gap = statistics.mean(scores) - statistics.mean(baseline)
    if min(len(scores), len(baseline)) < 2:
        return gap, -math.inf, math.inf
    with warnings.catch_warnings(action="ignore"):  # about scores that are all the same
        low, high = stats.ttest_ind(scores, baseline, equal_var=False).confidence_interval(0.95)
    return gap, low, high


def verdict(gap: Interval) -> str:
    return "better" if gap[1] > 0 else "worse" if gap[2] < 0 else "these seeds cannot tell"


def grouped(results: dict[str, Any]) -> dict[str, dict[str, Runs]]:
    """The runs by task, then by variant."""
    groups: dict[str, dict[str, Runs]] = {}
    for run in results["runs"]:
        groups.setdefault(run["task"], {}).setdefault(run["variant"], []).append(run)
    return groups


def table(results: dict[str, Any]) -> str:
    rows = [["task", "variant", "score (95%)", "minus the first (95%)", "verdict", "to target"]]
    tags = dict.fromkeys(tag for run in results["runs"] for tag in run.get("others", ()))
    others = [tag for tag in tags if re.search("^sum/|/sum/|/episodic_return$", tag)]
    rows[0] += [tag.replace("|", r"\|") + " (95%)" for tag in others]
    for task, variants in grouped(results).items():
        baseline, *_ = variants.values()
        for variant, runs in variants.items():
            name = "`" + " ".join(variant.split()).replace("|", r"\|") + "`"
            cells = cells_of(runs, baseline, results["targets"][task])
            cells += [mean_of_other(runs, tag) for tag in others]
            rows.append([task if runs is baseline else "", name, *cells])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = [f"| {' | '.join(row)} |" for row in zip(*padded, strict=True)]
    rule = "|" + "".join("-" * (len(column[0]) + 2) + "|" for column in padded)
    return "\n".join([lines[0], rule, *lines[1:]])


def cells_of(runs: Runs, baseline: Runs, target: float | None) -> list[str]:
    """A variant with a failed run gets no mean: that of the others would flatter it."""
    if failed := sum("error" in run for run in runs):
        return [f"{failed} of {len(runs)} runs failed", "", "", ""]
    scores = [run["score"] for run in runs]
    against = ["", ""]
    if runs is not baseline and not any("error" in run for run in baseline):
        gap = difference(scores, [run["score"] for run in baseline])
        against = [shown(gap, "+"), verdict(gap)]
    return [shown(mean_of(scores)), *against, "" if target is None else to_target(runs, target)]


def mean_of_other(runs: Runs, tag: str) -> str:
    values = [run.get("others", {}).get(tag) for run in runs]
    return "" if None in values else shown(mean_of(values))


def shown(interval: Interval, sign: str = "") -> str:
    """Every number gets the decimals that give the largest of them four digits."""
    largest = max(abs(x) for x in interval if math.isfinite(x))
    decimals = max(0, 3 - math.floor(math.log10(largest))) if largest else 0
    mean, low, high = (f"{x:{sign}z.{decimals}f}" for x in interval)
    return f"{mean} ({low} to {high})" if math.isfinite(interval[1]) else f"{mean} (one seed)"


def to_target(runs: Runs, target: float) -> str:
    """The median of the steps at which each run's evaluation first reached the target."""
    firsts = [min([x[0] for x in run["curve"] if x[2] >= target] or [math.inf]) for run in runs]
    median = statistics.median(firsts)
    reached = f"{sum(map(math.isfinite, firsts))} of {len(runs)} reach {target:g}"
    return f"{median / 1000:,.0f}k steps; {reached}" if math.isfinite(median) else reached


def plot(results: dict[str, Any], path: Path) -> None:
    """A row for each task: the mean score and its interval, against steps and against seconds."""
    groups = grouped(results)
    count = len(next(iter(groups.values())))
    figure = Figure(figsize=(9, 2.6 * len(groups) + 0.25 * count + 0.6), layout="constrained")
    grid = figure.subplots(len(groups), 2, sharey="row", squeeze=False)
    for (task, variants), row in zip(groups.items(), grid, strict=True):
        row[0].set_title(task, loc="left", parse_math=False)
        row[0].set(xlabel="steps", ylabel="evaluation score")
        row[0].xaxis.set_major_formatter(EngFormatter(sep=""))
        row[1].set(xlabel="seconds of training")
        for (place, runs), axis in itertools.product(enumerate(variants.values()), range(2)):
            if any("error" in run for run in runs):
                row[0].set_title("a variant with a failed run is left out", loc="right", size=8)
            else:
                draw(row[axis], runs, axis, f"C{place}")
    lines = [grid[0, 0].plot([], [], color=f"C{place}")[0] for place in range(count)]
    title = "mean of the seeds, with its 95% interval within their range"
    legend = figure.legend(lines, list(variants), title=title, loc="outside lower center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=100)


def draw(axes: Any, runs: Runs, axis: int, colour: str) -> None:
    points = min(len(run["curve"]) for run in runs)  # an edited script may stop early
    curves = np.array([run["curve"][:points] for run in runs])
    scores = curves[:, :, 2]
    mean, low, high = np.transpose([mean_of(column) for column in scores.T])
    x = curves[:, :, axis].mean(0)
    axes.plot(x, mean, ".-", color=colour)
    band = np.maximum(low, scores.min(0)), np.minimum(high, scores.max(0))
    axes.fill_between(x, *band, color=colour, alpha=0.12, linewidth=0)
