"""Sums of `info`, further evaluation sets, and what chooses best/."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from helpers import SMALL, checkpoint, command, curve, python, refused

import ppo_discrete


class Risk(gym.Env):
    """For four steps, action 1 pays `prize` and costs 1. Only a step with a cost reports one."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, prize=1.0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {"toll": 100}

    def step(self, action):
        self.t += 1
        info = {"toll": self.t} | ({"cost": 1} if action else {})
        return np.float32([0]), self.prize * action, self.t == 4, False, info


def risks(prize=1.0, mode=AutoresetMode.NEXT_STEP):
    return lambda n, _: gym.vector.SyncVectorEnv([lambda: Risk(prize)] * n, autoreset_mode=mode)


def steered(ppo, args, actions, **options):
    """A run in which the policy that is evaluated after iteration i always takes actions[i]."""
    with ppo.training(args, risks(), **options) as run, torch.no_grad():
        iterations = iter(run)
        for action in actions:
            run.agent.networks.actor.head.bias.copy_(torch.tensor([0.0, 40.0 * action - 20]))
            next(iterations)
    return run.summary


@pytest.fixture
def three(small, ppo):
    sizes = dict(total_timesteps=384, eval_every=128, eval_episodes=12, run_dir="run")
    return lambda **changes: small(ppo, learning_rate=0, **sizes | changes)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_sums_are_in_the_curves_the_summary_and_evaluate(ppo, three, mode, capsys):
    summary = ppo.train(three(sum_info=("toll", "cost", "typo")), risks(mode=mode))
    assert curve("run", "sum/toll") == [10] * 3
    assert curve("run", "sum/cost") == curve("run", "charts/episodic_return")
    assert curve("run", "eval/sum/toll") == [10] * 4 and curve("run", "final/sum/toll") == [10]
    assert summary["eval_sums"]["toll"] == 10 and summary["eval_sums"]["typo"] == 0
    assert "warning: no step had info['typo']" in capsys.readouterr().out
    assert (
        ppo.train(ppo.Args(evaluate="run"), risks(mode=mode))["eval_sums"] == summary["eval_sums"]
    )


def test_best_obeys_a_limit(ppo, three):
    summary = steered(ppo, three(best_limits={"cost": 2}), [1, 0, 1])
    assert summary["eval_sums"] == {"cost": 4}
    assert checkpoint("run/best")["global_step"] == 256
    assert checkpoint("run/best")["best_episodes"] == 12  # a short evaluation is not enough


def test_there_is_no_best_if_no_policy_qualifies(ppo, three, capsys):
    steered(ppo, three(best_limits={"cost": 2}), [1, 1, 1])
    assert not Path("run/best").exists()
    assert "no evaluated policy met the conditions" in capsys.readouterr().out


def test_a_resume_with_a_new_limit_replaces_a_best_that_breaks_it(ppo, three):
    steered(ppo, three(), [1, 1, 1])
    steered(ppo, ppo.Args(resume="run", total_timesteps=512, best_limits={"cost": 2}), [0])
    assert checkpoint("run/best")["global_step"] == 512


def test_a_best_that_breaks_a_new_limit_is_moved_aside(ppo, three):
    steered(ppo, three(), [1, 1, 1])
    steered(ppo, ppo.Args(resume="run", total_timesteps=512, best_limits={"cost": 2}), [1])
    assert not Path("run/best").exists() and checkpoint("run/former_best_384")["best_return"] == 4


def test_the_caller_chooses_the_best_and_a_resume_needs_that_again(ppo, three):
    steered(ppo, three(), [1, 0, 1], best_by=lambda scores: -scores["eval_return_mean"])
    assert checkpoint("run/best")["global_step"] == 256
    refused(ppo, ppo.Args(resume="run", total_timesteps=999), "call train with best_by", risks())
    with pytest.raises(ppo_discrete.RunError, match="best_by, which needs the runner"):
        ppo_discrete.train(ppo_discrete.Args(resume="run", total_timesteps=999), risks())


def test_a_best_by_that_gives_no_number_is_refused_before_training(ppo, three):
    with pytest.raises(ppo.RunError, match="best_by gave 'good'"):
        ppo.train(three(), risks(), best_by=lambda _: "good")
    assert not Path("run/checkpoint.pt").exists()


@pytest.mark.parametrize(("best_set", "step"), [(None, 384), ("fined", 256)])
def test_each_set_has_its_curve_and_one_chooses_the_best(ppo, three, best_set, step):
    sets = {"fined": risks(-1), "rich": risks(5)}
    summary = steered(ppo, three(best_set=best_set, sum_info=("toll",)), [1, 0, 1], eval_sets=sets)
    assert curve("run", "eval/episodic_return")[1:] == [4, 0, 4]
    assert curve("run", "eval/fined/episodic_return")[1:] == [-4, 0, -4]
    assert curve("run", "final/rich/sum/toll") == [10]
    assert summary["eval_sets"]["rich"]["eval_return_mean"] == 20
    assert checkpoint("run/best")["global_step"] == step
    more = ppo.Args(resume="run", total_timesteps=999)
    refused(ppo, more, r"scored on \['fined', 'rich'\]: call train with eval_sets", risks())


def test_sets_and_sums_from_the_command_line_are_kept_with_the_run(ppo):
    flags = ["--env-id=MountainCar-v0", "--env-kwargs", "max_episode_steps", "10", "--run-dir=run"]
    flags += ["--eval-sets", "long", "{'max_episode_steps': 20}", "--sum-info", "elapsed_step"]
    python(*command(ppo), *SMALL, "--total-timesteps=128", "--eval-episodes=2", *flags)
    scores = json.loads(python(*command(ppo), "--evaluate=run").stdout)
    assert scores["eval_sums"] == {"elapsed_step": 55}
    assert scores["eval_sets"]["long"]["eval_sums"] == {"elapsed_step": 210}
    alone = python(ppo_discrete.__file__, "--sum-info", "cost", check=False)
    assert "--sum-info, which needs the runner" in alone.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(sum_info=("cost",)), "info has no {'cost'}: choose --sum-info"),
        (dict(best_limits={"cost": 1}), "info has no {'cost'}"),
        (dict(best_limits={"elapsed_step": float("nan")}), "--best-limits has a NaN"),
        (dict(best_set="test"), "--best-set is 'test'"),
        (dict(eval_sets={"test": 3}), "give a dict of env kwargs"),
        (dict(eval_sets={"test": {"colour": 1}}), "cannot build CartPole-v1"),
        (dict(eval_sets={"test": {"env_id": "Acrobot-v1"}}), "set test does not work.*spaces"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(ppo, small, changes, message):
    refused(ppo, small(ppo, **changes), message)
