"""What is lost without each rule that the trainers add to plain PPO.

    python benchmarks/ablations.py --rules pace bound_penalty

Each rule is switched off by a flag, or by editing one line in a copy of the script. That variant
and the defaults then train on a task that is likely to need it. Finished runs are kept.
"""

import dataclasses
import shlex
import statistics
import sys
from pathlib import Path
from typing import Any

import compare
import tyro
from common import ROOT, load, machine, save, script_for


@dataclasses.dataclass
class Rule:
    task: str
    flags: str = ""  # that switch the rule off
    edit: tuple[str, str] | None = None  # or a piece of the script, and what replaces it
    steps: float | None = None  # None: the task's budget in suite.toml
    evaluations: int = 2
    counted: int = 1  # a run's score is the lowest of its last so many evaluations


RULES = {
    "muon": Rule("LunarLander-v3", "--optimizer adam"),
    "adaptive_rate": Rule("Acrobot-v1", edit=("lr_scale * change", "lr_scale")),
    "pace": Rule(
        "CartPole-v1",
        "--no-actor-pace",
        steps=5e6,
        evaluations=20,
        counted=19,
    ),
    "constants": Rule("untidy:Salary-v0", edit=("share * mean", "0 * mean")),
    "bound_penalty": Rule("MountainCarContinuous-v0", "--fence-coef 0"),
    "one_hot_entropy": Rule("Taxi-v3", "--ent-coef 0.01"),
    "standard_inputs": Rule("MountainCar-v0", edit=("self.obs_norm(vector)", "vector")),
    "standard_values": Rule(
        "untidy:Salary-v0",
        edit=("fast.run(networks.critic.rescale, networks.value_norm, rollout)", "pass"),
    ),
    "outliers": Rule("untidy:Glitch-v0", edit=("100 * old_std", "math.inf")),
    "first_batch": Rule(
        "untidy:BadStart-v0", edit=("self.batches.clamp(min=1)", "(self.batches + 1)")
    ),
    "never_moved": Rule(
        "untidy:Spare-v0",
        edit=("F.threshold(self.std, 0, math.inf)", "(self.std + 1e-8)"),
    ),
}


@dataclasses.dataclass
class Options:
    rules: tuple[str, ...] = tuple(RULES)
    seeds: int = 3  # how many, counted from 1
    jobs: int | None = None  # runs at a time. None: one for each GPU, or else for each core
    out: Path = Path("runs/ablations")  # gets ablations.json, and a folder for each run


def main(options: Options) -> None:
    if unknown := [name for name in options.rules if name not in RULES]:
        sys.exit(f"error: there is no rule {unknown[0]!r}: choose from {', '.join(RULES)}")
    rows = {name: measure(name, options) for name in options.rules}
    save(options.out / "ablations.json", {"machine": machine(), "rules": rows})
    print("\n| rule | task | with it | without |\n|---|---|---|---|")
    for name, row in rows.items():
        print(f"| {name} | {row['task']} | {shown(row['with'])} | {shown(row['without'])} |")


def measure(name: str, options: Options) -> dict[str, Any]:
    """Each seed's score with the rule and without it."""
    rule = RULES[name]
    variants = {"with": "auto", "without": variant_without(name, options.out)}
    comparison = compare.Options(
        tasks=(rule.task,),
        variants=tuple(variants.values()),
        seeds=options.seeds,
        total_timesteps=rule.steps,
        evaluations=rule.evaluations,
        jobs=options.jobs,
        out=options.out,
    )
    compare.main(comparison)
    runs = load(options.out / "results.json")["runs"]
    row: dict[str, Any] = {"task": rule.task}
    for side, variant in variants.items():
        curves = [run["curve"] for run in runs if run["variant"] == variant]
        row[side] = [min(score for _, _, score in curve[-rule.counted :]) for curve in curves]
    return row


def variant_without(name: str, out: Path) -> str:
    """A variant for compare.py. If the rule needs an edited script, this writes it under `out`."""
    rule = RULES[name]
    if not rule.edit:
        return f"auto {rule.flags}"
    script = compare.SUITE[rule.task].get("script") or script_for(rule.task)
    text = (ROOT / f"{script}.py").read_text("utf-8")
    piece, replacement = rule.edit
    if text.count(piece) != 1:
        sys.exit(f"error: {script}.py must have {piece!r} once: update {name!r} in RULES")
    copy = out / f"without_{name}.py"
    try:
        out.mkdir(parents=True, exist_ok=True)
        copy.write_text(text.replace(piece, replacement), "utf-8")
    except OSError as error:
        sys.exit(f"error: cannot write to {out} ({error.strerror}): choose another --out")
    return shlex.quote(copy.as_posix())


def shown(scores: list[float]) -> str:
    return f"{statistics.mean(scores):.4g} ({min(scores):.4g} to {max(scores):.4g})"


if __name__ == "__main__":
    try:
        main(tyro.cli(Options, description=__doc__))
    except KeyboardInterrupt:
        sys.exit("stopped: the same command goes on from here")
