"""What the runner adds to a script's logs: success rates, `info`, ratios and lines of progress."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.tensorboard.summary import histogram
from tqdm import tqdm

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
        episodes: Info = defaultdict(list)
        for pool in self.episodes:
            # A pool that has not yet seen an entry for success has had none.
            for name, values in ({"success": 0 * pool["length"]} | pool).items():
                episodes[name].append(values)
        if not any("success" in pool for pool in self.episodes):
            del episodes["success"]
        means = super().episode_means([{name: np.concatenate(x) for name, x in episodes.items()}])
        renamed = {"charts/episodic_success": "charts/success_rate"}
        renamed |= {f"charts/episodic_info/{key}": f"info/{key}" for key in self.args.log_info}
        return {renamed.get(tag, tag): x for tag, x in means.items()}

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
        return numbers

    def write(self, numbers: Info) -> Info:
        self.latest |= numbers
        histograms, self.histograms = self.histograms, ()
        return super().write(numbers, histograms)

    def summary(self, scores: Info, settings: Info) -> Info:
        for key in self.args.log_info:
            if "charts/episodic_length" in self.latest and f"info/{key}" not in self.latest:
                tqdm.write(f"no episode ended with info[{key!r}]: check --log-info")
        return super().summary(scores, settings)


def some_ratios(valid: Tensor, log: Info) -> Tensor:
    """The importance ratios of up to 2,048 rows, with 0 for a row that is not valid."""
    every = valid.numel() // 2048 + 1  # more rows would wake NumPy's threads, which spin
    valid = valid.flatten()[::every]
    if "old_approx_kl" not in log:  # it is −log ratio. An edit has taken it out
        return valid.float()
    return valid * (-log["old_approx_kl"][::every]).exp()
