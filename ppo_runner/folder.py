"""A run's folder: its lock, its latest checkpoint and its best."""

import json
import math
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import filelock

from ppo_runner import checkpoints
from ppo_runner.distributed import is_leader
from ppo_runner.evaluation import Scoring
from ppo_runner.extension import Info


class Folder:
    """Holds the checkpoint of the last whole iteration, which is on disk unless it is `unsaved`."""

    def __init__(self, runner: Any, args: Any, start: Info, scoring: Scoring):
        self.runner = runner
        self.args = args
        self.path = Path(args.run_dir)
        self.latest = start
        self.scoring = scoring
        self.unsaved = False
        self.saved_at = -math.inf
        self.best_episodes = 0  # on how many the best policy was scored; 0 if not by this process

    @property
    def step(self) -> int:
        return self.latest["global_step"]

    def claim(self, cleanup: ExitStack) -> None:
        """Lock the folder, and refuse it if another run has it or has saved to it meanwhile."""
        script = self.runner.script
        with script.writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        taken = (
            f"another run is using {self.path}: stop it, or choose another --run-dir. "
            "If it is dead, delete the folder's .lock"
        )
        try:
            cleanup.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
        except filelock.Timeout:
            raise script.RunError(taken) from None
        except (OSError, NotImplementedError):
            pass  # a cluster's file system may have no locks
        if (self.path / "checkpoint.pt").exists():
            script.require(
                checkpoints.read(self.runner, self.path)["global_step"] == self.step, taken
            )
        else:
            self.unsaved = self.step > 0  # it goes on from another folder

    def keep(self, changes: Info) -> None:
        self.unsaved = True
        self.latest = self.latest | changes

    def save(self) -> None:
        if self.unsaved:
            self.write(self.latest, self.path / "checkpoint.pt")
        self.unsaved = False
        self.saved_at = time.monotonic()

    def save_if_it_is_time(self) -> None:
        if time.monotonic() > self.saved_at + self.runner.script.CHECKPOINT_SECONDS:
            self.save()

    def write(self, checkpoint: Info, path: Path) -> None:
        if is_leader():
            self.runner.script.write_checkpoint(checkpoint, path, self.runner.build_agent)

    def evaluate(self, short: bool, keep_best: bool) -> Info:
        """Score the latest policy, and keep it in best/ unless the one there scores more."""
        scores = self.scoring.score(self.latest, self.args, short)
        if scores and self.merit(scores) is not None and keep_best:
            if short and self.scoring.is_strict(self.args):  # a few episodes may pass by luck
                self.evaluate(short=False, keep_best=True)
            else:
                self.keep_if_best(scores, short)
        return scores

    def keep_if_best(self, scores: Info, short: bool) -> None:
        best = self.latest | {"best_return": self.merit(scores)}
        path = self.path / "best" / "checkpoint.pt"
        if path.exists():
            rival = checkpoints.read(self.runner, path)
            if self.best_episodes != scores["eval_episodes"]:  # compare on the same episodes
                rival["best_return"] = self.merit(self.scoring.score(rival, self.args, short))
            if rival["best_return"] is not None and rival["best_return"] > best["best_return"]:
                best = rival
        self.best_episodes = best["best_episodes"] = scores["eval_episodes"]
        self.write(best, path)

    def merit(self, scores: Info) -> float | None:
        return self.scoring.merit(scores, self.args, bool(self.latest["task"]["images"]))

    def check_best(self) -> None:
        """Say if no policy has qualified. After a resume, the one in best/ may no longer."""
        best = self.path / "best"
        if self.best_episodes:
            return
        if (best / "checkpoint.pt").exists():
            earlier = checkpoints.read(self.runner, best)
            if self.merit(self.scoring.score(earlier, self.args)) is not None:
                return
            with self.runner.script.writing_to(self.path):
                moved = best.rename(self.path / f"former_best_{earlier['global_step']}")
            print(f"the policy in best/ no longer qualifies, and is now in {moved}")
        print("warning: no evaluated policy met the conditions for best/", flush=True)

    def read_summary(self) -> Info:
        """The saved summary, if it is that of the latest step."""
        with suppress(OSError, ValueError, KeyError):
            summary = json.loads((self.path / "summary.json").read_text())
            if summary["global_step"] == self.step:
                return summary
        return {}
