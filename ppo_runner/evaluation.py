"""Scoring a saved policy, by the script's own evaluation."""

import itertools
import json
from functools import partial
from pathlib import Path
from typing import Any

from ppo_runner import planning, video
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


def score(runner: Any, checkpoint: Info, args: Any, make_envs: Any, short: bool = False) -> Info:
    script = runner.script
    agent = runner.restore_agent(checkpoint)
    build = make_envs or partial(runner.build_envs, args)

    def open_envs(count: int, seed: int) -> Any:
        fix = "train with --eval-episodes 0, and --evaluate afterwards"
        with script.explained("no environment for evaluation", fix):
            return runner.Envs(build, count, seed, agent.task, runner=runner)

    scores = script.evaluate(agent, open_envs, args, short)
    if scores:
        scores["eval_success_rate"] = scores.pop("eval_success_mean", None)
    return scores


def evaluate_saved(runner: Any, given: Any, make_envs: Any) -> Info:
    """What --evaluate does."""
    script = runner.script
    with script.ONE_RUN:
        args, saved = planning.prepare(runner, given, make_envs, make_envs)
        scores = score(runner, saved, args, make_envs)
        if args.capture_video:  # beside any earlier video, which may show another environment
            paths = (Path(args.run_dir, f"video{n or ''}.gif") for n in itertools.count())
            unused = next(path for path in paths if not path.exists())
            script.write_atomically(unused, video.record(runner, saved, args, make_envs))
    print(json.dumps(scores), flush=True)
    return scores
