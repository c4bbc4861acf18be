"""Evaluation, logs and the summary."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL, curve, events
from toys import toys

import ppo_continuous
import ppo_discrete


@pytest.mark.parametrize("episodes", [8, 48, 50])
def test_evaluation_does_not_favour_short_episodes(ppo, start, episodes):
    run = start(ppo, toys(ppo))
    scores = ppo.evaluate(run.agent, toys(ppo, lengths=(10, 1000)), episodes, run.args)
    assert scores["eval_episodes"] == episodes
    assert scores["eval_length_mean"] == scores["eval_return_mean"] == pytest.approx(505)


def test_evaluation_ends_on_a_task_that_never_does(ppo, start, monkeypatch):
    monkeypatch.setattr(ppo, "EVAL_STEP_LIMIT", 50)
    run = start(ppo, toys(ppo))
    scores = ppo.evaluate(run.agent, toys(ppo, lengths=(10, 10**9)), 4, run.args)
    assert (scores["eval_episodes"], scores["eval_return_mean"]) == (4, 30)


def test_episodes_that_end_together_are_all_counted(ppo, small):
    envs = toys(ppo, reward=lambda toy, actions: np.arange(toy.num_envs))
    ppo.train(small(ppo, run_dir="run"), envs)
    assert set(curve("run", "charts/episodic_return")) == {5 * 7.5}


def test_progress_shows_before_any_episode_ends(ppo, small, capsys):
    ppo.train(small(ppo, run_dir="run"), toys(ppo, lengths=(1000,)))
    assert curve("run", "charts/reward_per_step") == [1] * 4
    assert "charts/episodic_return" not in events("run").Tags()["scalars"]
    out, err = capsys.readouterr()
    assert "no episode ended, reward/step 1" in out and "on cpu" in out
    assert "\r" not in out and not err


@pytest.mark.parametrize(("asked", "done"), [(1, 128), (128, 128), (129, 256)])
def test_the_step_count_is_rounded_up_to_whole_batches(ppo, small, asked, done):
    summary = ppo.train(small(ppo, total_timesteps=asked))
    assert summary["global_step"] == summary["args"]["total_timesteps"] == done


def test_seeds_share_no_environment(ppo, start):
    runs = [start(ppo, seed=seed, num_envs=512) for seed in (1, 2)]
    states = torch.cat([torch.as_tensor(run.envs.obs) for run in runs])
    assert len(states.unique(dim=0)) == 1024


def test_the_tags_and_the_summary(ppo, small):
    summary = ppo.train(small(ppo, eval_episodes=4, run_dir="run"), toys(ppo))
    assert summary == json.loads(Path("run/summary.json").read_text())
    expected = {"global_step": 512, "device": "cpu", "eval_episodes": 4, "eval_return_mean": 5}
    assert expected.items() <= summary.items() and summary["eval_return_std"] == 0
    assert summary["steps_per_second"] > 512 / summary["seconds"]
    tags = {
        "charts": "episodic_return episodic_length learning_rate SPS reward_per_step",
        "losses": "value_loss policy_loss entropy old_approx_kl approx_kl clipfrac",
        "time": "env policy update",
        "eval": "episodic_return",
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
    assert checkpoint.parent.name.split("__")[:3] == [ppo.Args().env_id, "trial", "7"]


def test_atari_learns_from_lives_and_logs_whole_games(start):
    ppo = ppo_discrete
    run = start(ppo, env_id="SpaceInvaders-v5", num_envs=1, num_steps=900)
    run.fill()
    assert run.rollout.obs.dtype == torch.uint8
    tally = run.envs.tally
    games, score = tally.counts["charts/episodic_return"], tally.sums["charts/episodic_return"]
    assert 1 <= games <= run.rollout.terminated.sum() // 3  # a game has three lives
    assert run.rollout.reward.max() == 1
    total = score + tally.returns[0]  # an alien is worth 5 to 30 points
    assert total % 5 == 0 and total >= 5 * run.rollout.reward.sum() > 0


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command = [sys.executable, ppo_continuous.__file__, *SMALL, "--total-timesteps", "1e3"]
    command += ["--env-kwargs", "max_episode_steps", "4"]
    process, shown = subprocess.Popen([*command, "--eval-episodes", "0"], stderr=theirs), b""
    os.close(theirs)
    with contextlib.suppress(OSError):  # raised when the other side closes
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0
    assert all(part in shown.decode() for part in ["\r", "100%", "left", "steps/s", "return -"])
    assert max(map(len, re.split("[\r\n]", shown.decode()))) <= 80


@pytest.mark.parametrize(("given", "used"), [({}, 0.99), ({"gamma": 0.997}, 0.997)])
def test_images_have_their_own_discount_unless_one_is_given(ppo, start, given, used):
    pixels = "Pong-v5" if ppo is ppo_discrete else "CarRacing-v3"
    assert start(ppo, env_id=pixels, num_envs=1, **given).args.gamma == used


@pytest.mark.parametrize(
    ("given", "epochs", "kl"),
    [
        ({}, 2, 0.02),
        ({"update_epochs": 4}, 4, 0.02),
        ({"learning_rate": 1e-3}, 2, 0),
        ({"optimizer": "adam"}, None, 0),
        ({"optimizer": "adam", "adaptive_kl": 0.01}, None, 0.01),
    ],
)
def test_images_get_two_steered_epochs_with_muon_but_not_with_adam(ppo, given, epochs, kl):
    pixels = "Pong-v5" if ppo is ppo_discrete else "CarRacing-v3"
    args, _ = ppo.prepare(ppo.Args(env_id=pixels, num_envs=1, compile=False, **given), None)
    assert (args.update_epochs, args.adaptive_kl) == (epochs or ppo.Args().update_epochs, kl)


@pytest.mark.parametrize(
    ("given", "used"),
    [({}, 0.06), ({"env_id": "Hopper-v4"}, 0.02), ({"ent_coef": 0.005}, 0.005)],
)
def test_the_entropy_bonus_is_shared_among_an_actions_parts_unless_given(start, given, used):
    assert start(ppo_continuous, num_envs=1, **given).args.ent_coef == pytest.approx(used)


@pytest.mark.parametrize(
    ("given", "used"),
    [({}, 0.01), ({"env_id": "Taxi-v3"}, 0.03), ({"env_id": "Taxi-v3", "ent_coef": 0.01}, 0.01)],
)
def test_numbered_states_get_a_larger_entropy_bonus_unless_one_is_given(start, given, used):
    assert start(ppo_discrete, num_envs=1, **given).args.ent_coef == used


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ({}, True),
        ({"env_id": "CarRacing-v3"}, False),
        ({"env_id": "CarRacing-v3", "level_values": True}, True),
    ],
)
def test_values_are_levelled_for_vectors_and_for_images_only_if_asked(start, given, used):
    assert start(ppo_continuous, num_envs=1, **given).args.level_values is used


def test_metaworld_shows_its_success_rate(small, capsys):
    task = {"env_id": "MetaWorld/Reach-v3", "env_kwargs": {"max_episode_steps": 3}}
    args = small(ppo_continuous, num_envs=1, total_timesteps=8, eval_episodes=1, **task)
    assert ppo_continuous.train(args)["eval_success_rate"] == 0
    assert curve(args.run_dir, "charts/success_rate") == [0]
    assert "success 0%" in capsys.readouterr().out
