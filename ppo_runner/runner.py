"""`Runner` ties one script to the rest of this package, and is its public interface."""

import itertools
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from ppo_runner import (
    actions,
    agent,
    checkpoints,
    cli,
    envpool_teams,
    envs,
    parallel_envs,
    planning,
    run,
    settings,
    spaces,
    teams,
    video,
)
from ppo_runner.distributed import is_leader
from ppo_runner.evaluation import Scoring
from ppo_runner.extension import Info, extended
from ppo_runner.machine import torch_defaults
from ppo_runner.report import Report


class Runner:
    """Runs a script, which is a module. To pass in parts of your own, derive a class from this.

    Wherever `make_envs` or `eval_envs` is asked for, it is a function of `num_envs` and a seed that
    builds a Gymnasium vector environment, or else one such environment, which stays open. It may
    also be a PettingZoo `ParallelEnv`, or `ParallelEnvs`.
    """

    def __init__(self, script: Any, module: str = __name__, args_class: Any = None):
        self.script = script
        self.module = module  # where pickle can find the classes below
        self.Args = args_class or settings.with_options(script.Args)

    def train(
        self,
        args: Any,
        make_envs: Any = None,
        on_iteration: Callable[[dict[str, float]], object] | None = None,
        eval_envs: Any = None,
        eval_sets: Info | None = None,
        best_by: Callable[[Info], float | None] | None = None,
    ) -> Info:
        """Train an agent, and return what summary.json holds. Bad input raises RunError.

        `on_iteration(numbers)` gets each iteration's scalars, and ends the run by returning True.
        `eval_sets` has more environments to evaluate on, by name. `best_by(scores)` gives the
        number that chooses best/, or None for a policy that may not be chosen.
        """
        if args.evaluate is not None:
            return self.evaluate_saved(args, self.scoring(eval_envs or make_envs, None, eval_sets))
        with self.training(args, make_envs, eval_envs, eval_sets, best_by) as open_run:
            for numbers in open_run:
                answer = on_iteration(numbers) if on_iteration and is_leader() else None
                if self.script.plain(answer) is True:
                    break
        return open_run.summary

    def training(
        self,
        args: Any,
        make_envs: Any = None,
        eval_envs: Any = None,
        eval_sets: Info | None = None,
        best_by: Callable[[Info], float | None] | None = None,
    ) -> AbstractContextManager[run.Run]:
        """Open a run for a `for` loop to step through. However the block ends, the run is saved."""
        return run.training(self, args, self.scoring(make_envs, eval_envs, eval_sets, best_by))

    def load_agent(self, run_dir: str | Path) -> Any:
        """The agent in a run's folder, or in a checkpoint, on the CPU. Builds no environment."""
        return self.restore_agent(checkpoints.read(self, run_dir)).eval().requires_grad_(False)

    def parse(self, words: Sequence[str], kind: type | None = None) -> Any:
        """`Args`, or a dataclass derived from it, from the words of a command line."""
        return cli.parse(self, words, kind or self.Args)

    def recall(self, args: Any) -> tuple[Any, Info]:
        """The settings on top of those of the saved run that they name, and its checkpoint."""
        return settings.recall(self, args)

    def build_envs(
        self, args: Any, num_envs: int, seed: int, stagger: bool = False, **options: Any
    ) -> Any:
        """The vector environment that `args.env_id` and `args.env_kwargs` name."""
        envs.check_options(self.script, args, args.env_kwargs | options)
        return self.script.build_envs(args, num_envs, seed, stagger, **options)

    def main(self) -> None:
        cli.main(self)

    # ---- For the rest of this package ------------------------------------------------------------

    def scoring(
        self, make_envs: Any, eval_envs: Any, eval_sets: Any, best_by: Any = None
    ) -> Scoring:
        require = self.script.require
        require(
            isinstance(eval_sets or {}, dict), "eval_sets must be a dict of names and make_envs"
        )
        require(best_by is None or callable(best_by), "best_by must be a function of the scores")
        games_of = partial(parallel_envs.games_of, self.script)
        sets = {
            str(name): games_of(x, f"eval_sets[{name!r}]") for name, x in (eval_sets or {}).items()
        }
        make_envs = games_of(make_envs, "make_envs")
        return Scoring(self, make_envs, games_of(eval_envs, "eval_envs"), sets, best_by)

    def evaluate_saved(self, given: Any, scoring: Scoring) -> Info:
        """What --evaluate does."""
        with self.script.ONE_RUN:
            args, saved = planning.prepare(self, given, scoring)
            scores = scoring.score(saved, args)
            if args.capture_video:  # beside any earlier video, which may show another environment
                paths = (Path(args.run_dir, f"video{n or ''}.gif") for n in itertools.count())
                unused = next(path for path in paths if not path.exists())
                self.script.write_atomically(unused, video.record(self, saved, args, scoring.envs))
        print(json.dumps(scores), flush=True)
        return scores

    def builder(self, args: Any, **options: Any) -> Any:
        """The `make_envs` for the task that `args.env_id` and `args.env_kwargs` name."""
        envs.check_options(self.script, args, args.env_kwargs | options)
        is_envpool = self.script.family_of(args, None)
        games = envpool_teams.games_of(self.script, args, options) if is_envpool else None
        return games or partial(self.build_envs, args, **options)

    def open_envs(self, make_envs: Any, count: int, seed: int, task: Any, **options: Any) -> Any:
        """The script's `Envs`, of `count` environments, or for a team of `count` games."""
        kind = self.Envs
        if isinstance(make_envs, teams.MakeGames):
            kind = extended(teams.TeamEnvs, kind, self.script, self.module)
        return kind(make_envs, count, seed, task, runner=self, **options)

    # ---- The parts that the runner passes to the script ------------------------------------------

    def build_networks(self, args: Any, task: Any) -> Any:
        """The actor and the critic. `args` has the run's settings, and `task` its layout."""
        return self.script.ActorCritic(args, task, self.Actions(task.actions), task.visible())

    def build_agent(self, args: Any, saved_task: Info) -> Any:
        with torch_defaults():
            return self.Agent(self.build_networks(args, self.Task.from_saved(saved_task)))

    def restore_agent(self, checkpoint: Info) -> Any:
        return self.script.restore_agent(checkpoint, self.build_agent)

    @property
    def is_discrete(self) -> bool:
        return self.script.SCRIPT == "ppo_discrete"

    # These look the script's class up each time, so that they follow if a program replaces it.

    @property
    def Actions(self) -> Any:
        extension = actions.DiscreteActions if self.is_discrete else actions.ContinuousActions
        return extended(extension, self.script.Actions, self.script, self.module)

    @property
    def Agent(self) -> Any:
        return extended(agent.Agent, self.script.Agent, self.script, self.module)

    @property
    def Envs(self) -> Any:
        return extended(envs.Envs, self.script.Envs, self.script, self.module)

    @property
    def Report(self) -> Any:
        return extended(Report, self.script.Report, self.script, self.module)

    @property
    def Task(self) -> Any:
        return extended(spaces.Task, self.script.Task, self.script, self.module)
