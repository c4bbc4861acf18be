"""What the runner adds to a script's logs: success rates, `info`, ratios and lines of progress."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.tensorboard.summary import histogram
from tqdm import tqdm

from ppo_runner.evaluation import never_seen, summed_keys
from ppo_runner.extension import Info, ScriptClass


class Report(ScriptClass):
    """The script's `Report`. Under torchrun only rank 0 has one."""

    episodes: Sequence[Info] = ()  # the last episodes of every rank's pools
    histograms: Sequence = ()

    def __init__(self, args: Any, step: int):
        print(f"running {self.script.__file__}")
        super().__init__(args, step)
        self.latest: Info = {}  # each tag's last value
        self.shown_at = -math.inf

    def episode_means(self, _: list[Info]) -> Info:
        columns = {}
        for name in dict.fromkeys(name for pool in self.episodes for name in pool):
            # A pool that has not yet seen an entry for a success, or for a sum, has had none.
            columns[name] = np.concatenate([x.get(name, 0 * x["length"]) for x in self.episodes])
        renamed = {f"charts/episodic_{name}": name for name in columns if "/" in name}
        renamed["charts/episodic_success"] = "charts/success_rate"
        return {renamed.get(tag, tag): x for tag, x in super().episode_means([columns]).items()}

    def add_ratios(self, ratios: np.ndarray) -> None:
        """Have the next `write` include a histogram of the result of `some_ratios`."""
        ratios = ratios[ratios > 0].astype(float)
        if len(ratios):
            self.histograms = histogram("losses/ratio", ratios, "sturges").value

    def show_progress(self, numbers: Info) -> None:
        """Say how the run is going: beside the bar, or without one in a line every 10 seconds."""
        if self.bar.disable and time.monotonic() < self.shown_at + 10:
            return
        self.shown_at = time.monotonic()
        names = {"charts/episodic_return": "return", "charts/success_rate": "success"}
        if "charts/episodic_return" not in numbers:
            names = {"eval/episodic_return": "evaluation", "charts/reward_per_step": "reward/step"}
        shown = [f"{names[tag]} {self.latest[tag]:.4g}" for tag in names if tag in self.latest]
        if self.bar.disable:
            speed = tqdm.format_sizeof(numbers["charts/SPS"])
            print(", ".join([f"step {self.step:,}", f"{speed} steps/s", *shown]), flush=True)
        else:
            self.bar.set_postfix_str(", ".join(shown), refresh=False)

    def evaluation(self, scores: Info, section: str = "eval") -> Info:
        if not scores.get("eval_episodes"):
            return {}
        known = {key: x for key, x in scores.items() if x is not None}
        numbers = super().evaluation(known, section)
        if (success := scores["eval_success_rate"]) is not None:
            tqdm.write(f"success {success:.0%} of those episodes")
            numbers |= self.write({f"{section}/success_rate": success})
        for key, x in scores.get("eval_sums", {}).items():
            tqdm.write(f"the sum of {key} is {x:.5g} an episode")
            numbers |= self.write({f"{section}/sum/{key}": x})
        if agents := scores.get("eval_agents"):
            numbers |= self.write({f"{section}/agent/{name}": x for name, x in agents.items()})
        for name, others in scores.get("eval_sets", {}).items():
            tqdm.write(f"on the set {name}:", end=" ")
            numbers |= self.evaluation(others, f"{section}/{name}")
        return numbers

    def write(self, numbers: Info) -> Info:
        self.latest |= numbers
        histograms, self.histograms = self.histograms, ()
        with self.script.signals_postponed("SIGUSR1 SIGUSR2"):  # they also stop the runner
            return super().write(numbers, histograms)

    def summary(self, scores: Info, settings: Info) -> Info:
        for key in self.args.log_info:
            if "charts/episodic_length" in self.latest and f"info/{key}" not in self.latest:
                tqdm.write(f"no episode ended with info[{key!r}]: check --log-info")
        for key in summed_keys(self.args):
            if "charts/episodic_length" in self.latest and f"sum/{key}" not in self.latest:
                tqdm.write(never_seen(key))
        return super().summary(scores, settings)


def some_ratios(valid: Tensor, log: Info) -> Tensor:
    """The importance ratios of up to 2,048 rows, with 0 for a row that is not valid."""
    every = valid.numel() // 2048 + 1  # more rows would wake NumPy's threads, which spin
    valid = valid.flatten()[::every]
    if "old_approx_kl" not in log:  # it is −log ratio. An edit has taken it out
        return valid.float()
    return valid * (-log["old_approx_kl"][::every]).exp()
