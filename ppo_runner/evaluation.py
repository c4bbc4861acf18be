"""Scoring a saved policy, by the script's own evaluation, on each set of environments."""

import dataclasses
import math
import sys
from collections.abc import Callable
from numbers import Real
from typing import Any

from ppo_runner import teams
from ppo_runner.extension import Info

# A summary always has these keys.
NO_SCORES: Info = dict(
    eval_return_mean=None,
    eval_return_std=None,
    eval_length_mean=None,
    eval_success_rate=None,
    eval_sampled_return_mean=None,
    eval_episodes_cut=None,
    eval_episodes=0,
)


@dataclasses.dataclass
class Scoring:
    """What the caller has given to score a run by. A checkpoint can hold none of it."""

    runner: Any
    make_envs: Any
    eval_envs: Any
    eval_sets: Info
    best_by: Callable[[Info], float | None] | None

    @property
    def envs(self) -> Any:
        """Those of the main evaluation, or None if `env_id` names them."""
        return self.eval_envs or self.make_envs

    def sets(self, args: Any) -> Info:
        """What builds each further set of environments, by its name."""
        require = self.runner.script.require
        sets = dict(self.eval_sets)
        for name, changes in args.eval_sets.items():
            require(not self.make_envs, "--eval-sets cannot reach make_envs: give train eval_sets")
            require(name not in sets, f"two evaluation sets are called {name}: rename one")
            example = "\"{'start_level': 200}\""
            require(
                isinstance(changes, dict),
                f"--eval-sets {name} is {changes!r}: give a dict of env kwargs, such as {example}",
            )
            kwargs = args.env_kwargs | changes
            env_id = kwargs.pop("env_id", args.env_id)
            sets[name] = self.runner.builder(
                dataclasses.replace(args, env_id=env_id, env_kwargs=kwargs)
            )
        return sets

    def score(self, checkpoint: Info, args: Any, short: bool = False) -> Info:
        agent = self.runner.restore_agent(checkpoint)
        scores = self.score_on(self.envs or self.runner.builder(args), agent, args, short)
        if scores and (sets := self.sets(args)):
            scores["eval_sets"] = {
                name: self.score_on(x, agent, args, short) for name, x in sets.items()
            }
        return scores

    def score_on(self, build: Any, agent: Any, args: Any, short: bool) -> Info:
        script = self.runner.script
        summed = summed_keys(args)
        is_team = isinstance(build, teams.MakeGames)
        if is_team:  # each episode takes a game of its own
            args = dataclasses.replace(args, num_envs=max(1, args.eval_episodes))

        def open_envs(count: int, seed: int) -> Any:
            fix = "train with --eval-episodes 0, and --evaluate afterwards"
            with script.explained("no environment for evaluation", fix):
                envs = self.runner.open_envs(build, count, seed, agent.task, summed=summed)
            return teams.OneEpisodeEachGame(envs) if is_team else envs

        scores = script.evaluate(agent, open_envs, args, short)
        if scores:
            scores["eval_success_rate"] = scores.pop("eval_success_mean", None)
            for key in summed:
                if f"eval_sum/{key}_mean" not in scores and args.evaluate:
                    print(never_seen(key), file=sys.stderr)
                scores.setdefault("eval_sums", {})[key] = scores.pop(f"eval_sum/{key}_mean", 0.0)
            if is_team:
                scores["eval_agents"] = {
                    x: scores.pop(f"eval_agent/{x}_mean") for x in build.agents
                }
        return scores

    def is_strict(self, args: Any) -> bool:
        """Whether a policy may be ruled out as the best, whatever its return."""
        return bool(args.best_limits or self.best_by)

    def merit(self, scores: Info, args: Any, has_images: bool) -> float | None:
        """What chooses the best policy. One that gets None cannot be chosen."""
        chosen = scores["eval_sets"][args.best_set] if args.best_set else scores
        if any(chosen["eval_sums"][key] > x for key, x in args.best_limits.items()):
            return None
        if self.best_by:
            merit = self.runner.script.plain(self.best_by(scores))
            is_sound = merit is None or (isinstance(merit, Real) and not math.isnan(merit))
            self.runner.script.require(is_sound, f"best_by gave {merit!r}: give a number, or None")
            return merit
        if has_images:  # there sampled actions often do better
            return max(chosen["eval_return_mean"], chosen["eval_sampled_return_mean"])
        return chosen["eval_return_mean"]


def summed_keys(args: Any) -> list[str]:
    """The entries of `info` that are summed over each episode."""
    return list(dict.fromkeys([*args.sum_info, *args.best_limits]))


def never_seen(key: str) -> str:
    return f"warning: no step had info[{key!r}], so its sum is 0: check that name"
