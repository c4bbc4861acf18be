"""Evaluation, logs and the summary."""

import contextlib
import dataclasses
import itertools
import json
import os
import pty
import re
import subprocess
import sys
import termios
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from helpers import SMALL, command, curve, events, layers
from toys import Toy, toys

import ppo_runner.continuous as ppo_continuous
from ppo_runner.machine import load_egl


@pytest.mark.parametrize("episodes", [8, 48, 50])
def test_evaluation_does_not_favour_short_episodes(ppo, small, episodes):
    args = small(ppo, total_timesteps=1, eval_episodes=episodes)
    scores = ppo.train(args, toys(ppo, lengths=(10, 1000)))
    assert scores["eval_episodes"] == episodes
    assert scores["eval_length_mean"] == scores["eval_return_mean"] == pytest.approx(505)


def test_evaluation_ends_on_a_task_that_never_does(ppo, small, monkeypatch, capsys):
    monkeypatch.setattr(ppo, "STEP_LIMIT", 50)
    scores = ppo.train(small(ppo, eval_episodes=4), toys(ppo, lengths=(10, 10**9)))
    assert (scores["eval_episodes"], scores["eval_return_mean"]) == (4, 30)
    assert scores["eval_episodes_cut"] == 2 and "2 did not end" in capsys.readouterr().out


def test_episodes_that_end_together_are_all_counted(ppo, small):
    envs = toys(ppo, reward=lambda toy, actions: np.arange(toy.num_envs))
    ppo.train(small(ppo, run_dir="run"), envs)
    assert set(curve("run", "charts/episodic_return")) == {5 * 7.5}


def test_progress_shows_before_any_episode_ends(ppo, small, capsys):
    ppo.train(small(ppo, run_dir="run"), toys(ppo, lengths=(1000,)))
    assert curve("run", "charts/reward_per_step") == [1] * 4
    assert "charts/episodic_return" not in events("run").Tags()["scalars"]
    out, err = capsys.readouterr()
    assert "steps/s, reward/step 1" in out and "on cpu" in out
    assert "\r" not in out and not err


@pytest.mark.parametrize(("asked", "done"), [(1, 128), (128, 128), (129, 256)])
def test_the_step_count_is_rounded_up_to_whole_batches(ppo, small, asked, done):
    summary = ppo.train(small(ppo, total_timesteps=asked))
    assert summary["global_step"] == summary["args"]["total_timesteps"] == done


def test_seeds_share_no_environment(ppo, rollouts):
    runs = [rollouts(ppo, seed=seed, num_envs=512, run_dir=f"run{seed}") for seed in (1, 2)]
    assert len(torch.cat([rollout.obs[0] for (rollout,) in runs]).unique(dim=0)) == 1024


class Lottery(Toy):
    """Each episode lasts 5 steps or 100, whatever is played."""

    def __init__(self, num_envs, seed, mode):
        super().__init__(num_envs, gym.spaces.Discrete(2), terminates=True, mode=mode)
        self.random = np.random.default_rng(seed)

    def observe(self):
        drawn = self.random.choice([5, 100], self.num_envs)
        self.lengths = np.where(self.t == 0, drawn, self.lengths)
        return super().observe()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_the_training_return_is_not_that_of_the_first_episodes_to_end(ppo, small, mode):
    args = small(ppo, num_envs=1024, total_timesteps=3e5, update_epochs=1, hidden_sizes=(2,))
    ppo.train(args, partial(Lottery, mode=mode))
    returns = curve(args.run_dir, "charts/episodic_return")
    assert len(returns) > 5 and returns == pytest.approx([52.5] * len(returns), rel=0.25)


def test_a_rare_long_episode_does_not_make_the_training_return_stale(ppo, small):
    """From its 50th step the task pays 2 in place of 1, and one environment plays on and on."""

    def pay(toy, actions):
        toy.lengths[0] = 1000 if len(toy.actions) > 20 else 5
        return 1 + (len(toy.actions) >= 50)

    ppo.train(small(ppo, total_timesteps=128 * 9, run_dir="run"), toys(ppo, reward=pay))
    assert curve("run", "charts/episodic_return")[-1] == (15 * 10 + 5) / 16


def test_an_endless_episode_does_not_hold_back_the_others_for_ever(ppo, small, monkeypatch):
    monkeypatch.setattr(ppo, "STEP_LIMIT", 10)
    ppo.train(small(ppo, run_dir="run"), toys(ppo, lengths=(5, 10**9)))
    assert set(curve("run", "charts/episodic_length")) == {5}


def test_the_closing_evaluation_also_scores_sampled_actions(ppo, small):
    """Repeating an action pays nothing, and all observations look alike."""

    def pay(toy, actions):
        return actions != toy.actions[-2] if len(toy.actions) > 1 else 0

    envs = toys(ppo, lengths=(101,), clock=False, reward=pay)
    summary = ppo.train(small(ppo, eval_episodes=16, total_timesteps=1), envs)
    assert summary["eval_return_mean"] == 0 and 55 < summary["eval_sampled_return_mean"] < 75


def test_the_tags_and_the_summary(ppo, small):
    summary = ppo.train(small(ppo, eval_episodes=4, run_dir="run"), toys(ppo))
    assert summary == json.loads(Path("run/summary.json").read_text())
    expected = {"global_step": 512, "device": "cpu", "eval_episodes": 4, "eval_return_mean": 5}
    assert expected.items() <= summary.items() and summary["eval_return_std"] == 0
    assert summary["steps_per_second"] > 512 / summary["seconds"]
    tags = {
        "charts": "episodic_return episodic_length learning_rate SPS reward_per_step actor_pace",
        "losses": "value_loss policy_loss entropy old_approx_kl approx_kl clipfrac",
        "time": "env policy update",
        "eval": "episodic_return",
        "final": "episodic_return sampled_return",
    }
    names = {f"{group}/{name}" for group in tags for name in tags[group].split()}
    assert set(events("run").Tags()["scalars"]) == names | {"losses/explained_variance"}
    assert len(events("run").Histograms("losses/ratio")) == len(curve("run", "charts/SPS")) == 4
    assert len(curve("run", "eval/episodic_return")) > 1


def test_a_summary_has_the_same_keys_without_an_evaluation(ppo, small):
    scored, unscored = (ppo.train(small(ppo, eval_episodes=n), toys(ppo)) for n in (4, 0))
    assert scored.keys() == unscored.keys() and unscored["eval_length_mean"] is None


def test_the_default_folder_is_named_after_the_run(ppo, small):
    ppo.train(small(ppo, run_dir=None, exp_name="trial", seed=7))
    (checkpoint,) = Path("runs").glob("*/checkpoint.pt")
    assert checkpoint.parent.name.split("__")[:3] == ["CartPole-v1", "trial", "7"]


TINY_FRAMES = {"img_height": 8, "img_width": 8, "stack_num": 1}  # so that no convolution runs


def test_atari_learns_from_lives_and_logs_whole_games(ppo, rollouts):
    task = {"env_id": "SpaceInvaders-v5", "env_kwargs": TINY_FRAMES}
    (rollout,) = rollouts(ppo, num_envs=1, num_steps=1100, **task)
    assert rollout.obs.dtype == torch.float32  # frames this small are a vector, not an image
    assert rollout.reward.max() == 1
    (length,) = curve("run", "charts/episodic_length")
    (score,) = curve("run", "charts/episodic_return")
    lives = (rollout.continues[:-1, 0] == 0).nonzero()[:, 0] + 1
    start, stop = [-1, *lives[2::3].tolist()][-2:]  # of the last whole game
    assert length + 3 == stop - start  # a reset after each of three lives
    assert score >= 5 * rollout.reward[start + 1 : stop].sum() > 0  # 5 to 30 a hit


def test_an_atari_game_that_ends_during_a_reset_is_scored_by_itself(ppo, small):
    class Counting(gym.vector.VectorWrapper):
        def step(self, actions):
            *rest, info = self.env.step(actions)
            lives.append(int(info["lives"][0]))
            ends.append(int(info["terminated"][0]))
            return *rest, info

    def make_envs(num_envs, seed):
        options = TINY_FRAMES | {"episodic_life": True, "seed": 2}
        return Counting(envpool.make_gymnasium("RoadRunner-v5", num_envs=num_envs, **options))

    load_egl()
    import envpool

    lives, ends = [], []
    args = small(ppo, num_envs=1, num_steps=32, total_timesteps=6000, learning_rate=0)
    ppo.train(dataclasses.replace(args, update_epochs=1), make_envs)
    games = sum(after > before for before, after in itertools.pairwise(lives))
    scored = itertools.groupby(curve(args.run_dir, "charts/episodic_length"))
    assert len(list(scored)) in (games, games + 1)
    assert games > sum(ends)  # so some ended unannounced


def test_only_atari_is_scored_as_atari(ppo, small):
    class Lookalike(Toy):
        def step(self, actions):
            ones = np.ones(self.num_envs)
            return *super().step(actions)[:4], {
                "lives": ones,
                "reward": 9 * ones,
                "terminated": ones,
            }

    summary = ppo.train(
        small(ppo, eval_episodes=2), lambda n, _: Lookalike(n, gym.spaces.Discrete(2))
    )
    assert summary["eval_return_mean"] == 5


@layers
def test_a_terminal_gets_a_progress_bar(ppo):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    words = [sys.executable, *command(ppo), *SMALL, "--total-timesteps", "1e3"]
    words += ["--env-kwargs", "max_episode_steps", "4"]
    process, shown = subprocess.Popen([*words, "--eval-episodes", "0"], stderr=theirs), b""
    os.close(theirs)
    with contextlib.suppress(OSError):  # raised when the other side closes
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0
    assert all(part in shown.decode() for part in ["\r", "100%", "steps/s", "return 4"])
    assert max(map(len, re.split("[\r\n]", shown.decode()))) <= 80


def test_metaworld_shows_its_success_rate(small, capsys):
    task = {"env_id": "MetaWorld/Reach-v3", "env_kwargs": {"max_episode_steps": 3}}
    args = small(ppo_continuous, num_envs=1, total_timesteps=8, eval_episodes=1, **task)
    assert ppo_continuous.train(args)["eval_success_rate"] == 0
    assert curve(args.run_dir, "charts/success_rate") == [0]
    assert "success 0%" in capsys.readouterr().out
