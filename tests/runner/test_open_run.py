"""A run that its caller steps through, and what an agent tells of its policy."""

import signal
from dataclasses import dataclass, field
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same, checkpoint, curve, refused
from toys import samplers, toys

import ppo_runner.continuous as ppo_continuous


def test_train_is_the_plain_loop(ppo, small):
    summary = ppo.train(small(ppo, eval_episodes=2, run_dir="train"))
    with ppo.training(small(ppo, eval_episodes=2, run_dir="loop")) as run:
        assert [numbers["global_step"] for numbers in run] == [128, 256, 384, 512]
    assert_same(checkpoint("loop")["agent"], checkpoint("train")["agent"])
    assert run.summary["eval_return_mean"] == summary["eval_return_mean"]


def test_a_break_saves_what_the_caller_changed_and_evaluates(ppo, small):
    with ppo.training(small(ppo, eval_episodes=2, run_dir="run"), toys(ppo)) as run:
        for _ in run:
            break
        for _ in run:  # a second loop goes on from the first
            run.agent.networks.actor.head.bias.data.fill_(3)
            break
    assert (run.summary["global_step"], run.summary["eval_return_mean"]) == (256, 5)
    assert (ppo.load_agent("run").networks.actor.head.bias == 3).all()


def test_an_error_saves_the_last_iteration_and_restores_the_signals(ppo, small):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyError), ppo.training(small(ppo, run_dir="run")) as run:
        for numbers in run:
            assert signal.getsignal(signal.SIGTERM) != before
            {128: "fine", 256: "fine"}[numbers["global_step"]]
    assert checkpoint("run")["global_step"] == 384 and signal.getsignal(signal.SIGTERM) == before


def test_a_caller_that_catches_a_nan_does_not_save_it(ppo, small):
    envs = toys(ppo, reward=lambda toy, actions: np.nan if len(toy.actions) > 16 else 1.0)
    with ppo.training(small(ppo, run_dir="run"), envs) as run, pytest.raises(ppo.RunError):
        list(run)
    saved = checkpoint("run")
    assert saved["global_step"] == 256 and all(x.isfinite().all() for x in saved["agent"].values())


@pytest.mark.parametrize(("name", "file"), [("a.5", "a.5.pt"), ("../best", "..-best.pt")])
def test_a_named_checkpoint_stays_in_the_folder_and_resumes_elsewhere(ppo, small, name, file):
    with ppo.training(small(ppo, run_dir="run")) as run:
        next(iter(run))
        path = run.save(name)
        run.log("mine", torch.tensor(2))
    assert path == Path("run", file) and curve("run", "mine") == [2]
    before = path.read_bytes()
    assert ppo.train(ppo.Args(resume=path))["global_step"] == 512 and path.read_bytes() == before


@pytest.mark.parametrize("prebuilt", [False, True])
def test_evaluation_has_environments_of_its_own_which_choose_the_best(ppo, small, prebuilt):
    training = toys(ppo)(16, 0) if prebuilt else toys(ppo)
    args = small(ppo, eval_episodes=2, eval_every=256, run_dir="run")
    assert ppo.train(args, training, eval_envs=toys(ppo, lengths=(9,)))["eval_return_mean"] == 9
    assert curve("run", "eval/episodic_return") == [9, 9, 9]
    assert checkpoint("run/best")["best_return"] == 9


def test_from_images_the_best_may_be_the_policy_that_samples_better(ppo, small, monkeypatch):
    """Each evaluation plays the most likely actions, then sampled ones."""
    scores = iter([0, 0, 10, 50, 20, 30, 20, 30])
    monkeypatch.setattr(
        ppo, "play_episodes", lambda *_, **__: {"return": [next(scores)], "cut": [0]}
    )
    envs = samplers(gym.spaces.Box(0, 255, (36, 36), np.uint8), gym.spaces.Discrete(2))
    sizes = {"num_envs": 1, "total_timesteps": 16, "eval_every": 8, "eval_episodes": 1}
    ppo.train(small(ppo, run_dir="run", **sizes), envs)
    assert curve("run", "eval/sampled_return") == [0, 50, 30]
    assert checkpoint("run/best")["global_step"] == 8


def test_settings_of_ones_own_are_parsed_saved_and_recalled(ppo):
    @dataclass(kw_only=True)
    class Mine(ppo.Args):
        level: int = 1
        no_op_max: int = 0
        env_id: str = "Acrobot-v1"  # a default, which a resume must not take for a change
        clip_coef: float = 0.3

    flags = "--no-compile --num-envs 4 --total-timesteps 1 --eval-episodes 0 --run-dir run"
    flags += " --env-id CartPole-v1"
    assert ppo.train(ppo.parse([*flags.split(), "--level", "7"], Mine))["args"]["clip_coef"] == 0.3
    assert ppo.parse(["--no-op-max", "5"], Mine).no_op_max == 5
    for more, level in [([], 7), (["--level", "1"], 1)]:
        asked, _ = ppo.recall(ppo.parse(["--resume", "run", *more], Mine))
        assert (asked.level, asked.env_id) == (level, "CartPole-v1")
    assert ppo.load_agent("run").task.obs_size == 4
    refused(ppo, ppo.Args(resume="run"), "also has .*level")


@pytest.mark.parametrize("joint", [False, True])
def test_probabilities_and_the_log_probability_of_given_actions(ppo, trained, joint):
    parts = {"x": gym.spaces.Box(0, 1, (2,))}
    parts |= {"action_mask": gym.spaces.MultiBinary((2, 3))} if joint else {}
    actions = gym.spaces.MultiDiscrete([2, 3], start=[5, -1])
    agent = trained(ppo, samplers(gym.spaces.Dict(parts), actions))
    obs = {"x": [0.2, 0.9], "action_mask": np.ones((2, 3))}
    table = agent.distribution(obs)["probabilities"]
    table = table.view(2, 3) if joint else table[0, :2, None] * table[1]
    found = [[agent.log_prob(obs, [a, b]).exp() for b in (-1, 0, 1)] for a in (5, 6)]
    torch.testing.assert_close(torch.tensor(found), table)
    assert table.sum() == pytest.approx(1)
    with pytest.raises(ppo.RunError, match="actions"):
        agent.log_prob(obs, [0, 0])


def test_mean_and_deviation_are_in_the_environments_units(trained):
    space = gym.spaces.Box(np.float32([0, -1000]), np.float32([100, 1000]))
    agent = trained(ppo_continuous, toys(ppo_continuous, action_space=space))
    obs = torch.tensor([[1.0, 7.0], [3.0, 7.0]])
    found = agent.distribution(obs)
    assert ((found["mean"] - agent(obs)).abs() < 0.15 * found["std"]).all()  # the clip's effect
    assert found["std"][0].tolist() == pytest.approx([30, 600], rel=0.1)
    action = torch.tensor([[20.0, 300.0], [70.0, -5.0]])
    right = torch.distributions.Normal(found["mean"], found["std"]).log_prob(action).sum(1)
    torch.testing.assert_close(agent.log_prob(obs, action), right)


def test_an_agent_that_is_changed_before_any_iteration_is_saved_and_scored(ppo, small):
    envs = toys(ppo, reward=lambda toy, actions: actions == 2)
    with ppo.training(small(ppo, eval_episodes=2, run_dir="run"), envs) as run:
        run.agent.networks.actor.head.bias.data[2] = 9
    assert run.summary["eval_return_mean"] == 5 and ppo.load_agent("run")([0, 7]) == 2
    assert ppo.train(ppo.Args(resume="run"), envs)["global_step"] == 512


def test_a_nan_that_the_caller_leaves_in_the_agent_is_not_saved(ppo, small):
    with pytest.raises(ppo.RunError, match="NaN"), ppo.training(small(ppo, run_dir="run")) as run:
        list(run)
        run.agent.networks.actor.head.bias.data[0] = np.nan
    saved = checkpoint("run")
    assert saved["global_step"] == 512 and all(x.isfinite().all() for x in saved["agent"].values())


def test_what_an_open_run_cannot_do_gets_a_true_message(ppo, small):
    envs = toys(ppo, reward=lambda toy, actions: 1 / (12 - len(toy.actions)))
    with ppo.training(small(ppo), envs) as run:
        assert run.save("early.pt").name == "early.pt"
        run.agent.networks.actor.requires_grad_(False)
        with pytest.raises(ppo.RunError, match="frozen after the run began"):
            list(run)
        run.agent.networks.actor.requires_grad_(True)
        with pytest.raises(ZeroDivisionError):
            list(run)
        with pytest.raises(ppo.RunError, match="an error has ended the training"):
            list(run)
    with pytest.raises(ppo.RunError, match="the run has ended"):
        run.log("late", 1)


def test_any_setting_of_ones_own_comes_back_on_a_resume(ppo):
    @dataclass(kw_only=True)
    class Mine(ppo.Args):
        learning_rate: float = 1e-3
        adaptive_kl: float = 0.02
        data: Path = Path("data")
        levels: list[int] = field(default_factory=lambda: [1])

    flags = "--num-envs 4 --total-timesteps 1 --no-compile --eval-episodes 0 --run-dir run"
    first = ppo.train(ppo.parse([*flags.split(), "--levels", "3", "4", "--data", "x"], Mine))[
        "args"
    ]
    longer = first["total_timesteps"] * 2
    args = ppo.parse(["--resume", "run", "--total-timesteps", str(longer)], Mine)
    assert ppo.recall(args)[0].data == Path("x")
    assert ppo.train(args)["args"] == first | {"total_timesteps": longer}
