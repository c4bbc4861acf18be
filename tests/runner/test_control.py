"""Control of a run: the callback, evaluations, the best checkpoint, success and `info`."""

import html
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from helpers import assert_same, both, checkpoint, curve, events, layers
from tensorboard.plugin_util import markdown_to_safe_html
from toys import Toy, action_space_for, toys


def test_the_callback_gets_what_is_logged_and_ends_the_run(ppo, small):
    seen = []
    args = small(ppo, total_timesteps=1280, eval_episodes=2, eval_every=256, run_dir="run")
    summary = ppo.train(args, toys(ppo), lambda numbers: seen.append(numbers) or len(seen) == 3)
    assert [numbers["global_step"] for numbers in seen] == [128, 256, 384]
    assert ["eval/episodic_return" in numbers for numbers in seen] == [False, True, False]
    tags = {tag for tag in events("run").Tags()["scalars"] if not tag.startswith("final/")}
    assert seen[1].keys() == {"global_step", *tags}
    assert [n["losses/entropy"] for n in seen] == pytest.approx(curve("run", "losses/entropy"))
    assert summary["global_step"] == checkpoint("run")["global_step"] == 384
    assert summary["eval_return_mean"] == 5


@pytest.mark.parametrize(("every", "at"), [(None, [0, 2, 4, 6, 8, 10]), (500, [0, 4, 8, 10])])
def test_when_evaluations_happen_and_that_each_is_printed(ppo, small, capsys, every, at):
    args = small(ppo, total_timesteps=1280, eval_episodes=2, eval_every=every, run_dir="run")
    ppo.train(args, toys(ppo, reward=lambda toy, actions: 0.0625))
    assert [event.step / 128 for event in events("run").Scalars("eval/episodic_return")] == at
    printed = re.findall(r"evaluation .* return 0\.3125 ", capsys.readouterr().out)
    assert len(printed) == len(at) + 1  # and the closing one


@layers
def test_a_curve_plays_the_same_episodes_from_step_0_to_the_end(ppo, small):
    def make_envs(num_envs, seed):
        luck = np.random.default_rng(seed).normal(size=num_envs)
        return toys(ppo, reward=lambda toy, actions: luck)(num_envs, seed)

    ppo.train(small(ppo, eval_episodes=16, eval_every=256, run_dir="run"), make_envs)
    first, *later = curve("run", "eval/episodic_return")
    assert later == [first] * 2 and curve("run", "final/episodic_return") != [first]


@pytest.mark.parametrize(
    ("answer", "steps"),
    [(True, 128), (np.True_, 128), (torch.tensor(True), 128), (17, 512), ("no", 512), (None, 512)],
)
def test_only_true_ends_a_run(ppo, small, answer, steps):
    assert ppo.train(small(ppo), toys(ppo), lambda numbers: answer)["global_step"] == steps


def evaluations_that_pay(ppo, pays):
    """Each environment of two that is built, as evaluations build them, pays the next of these."""
    pays = iter(pays)

    def make_envs(num_envs, seed):
        pay = next(pays) if num_envs == 2 else 1
        return toys(ppo, reward=lambda toy, actions: pay)(num_envs, seed)

    return make_envs


def test_best_is_chosen_on_the_closing_episodes_not_on_a_few_lucky_ones(ppo, small):
    """The short evaluation pays 9 a step. On the closing episodes, that policy gets only 1."""
    pays = {10: iter([0, 9, 0]), 16: iter([0, 2, 1])}

    def make_envs(num_envs, seed):
        pay = next(pays.get(num_envs, iter([0])))
        return toys(ppo, reward=lambda toy, actions: pay)(num_envs, seed)

    ppo.train(small(ppo, eval_episodes=16, eval_every=256, run_dir="run"), make_envs)
    best = checkpoint("run/best")
    assert (best["global_step"], best["best_return"], best["best_episodes"]) == (512, 10, 16)


def test_the_best_checkpoint_is_kept_through_a_resume_and_is_a_runs_folder(ppo, small):
    envs = evaluations_that_pay(
        ppo, [0, 1, 3, 2, 1, 1, 2, 3, 1, 1, 9]
    )  # a resume scores best/ anew
    ppo.train(small(ppo, eval_episodes=2, eval_every=128, run_dir="run"), envs)
    ppo.train(ppo.Args(resume="run", total_timesteps=768), envs)
    best = checkpoint("run/best")
    assert (best["global_step"], best["best_return"]) == (256, 15)
    assert_same(ppo.load_agent("run/best").state_dict(), best["agent"])
    assert ppo.train(ppo.Args(evaluate="run/best"), envs)["eval_return_mean"] == 45
    with pytest.raises(ppo.RunError, match="new --run-dir"):
        ppo.train(ppo.Args(resume="run/best"), envs)
    ppo.train(ppo.Args(resume="run/best", run_dir="again", eval_episodes=0), envs)
    assert len(curve("again", "charts/SPS")) == 2
    assert ppo.train(ppo.Args(resume="again", total_timesteps=640), envs)["global_step"] == 640


def test_a_new_run_starts_from_anothers_weights(ppo, small):
    env = {"env_kwargs": {"max_episode_steps": 6}, "hidden_sizes": (8,)}
    ppo.train(small(ppo, run_dir="old", gamma=0.5, **env))
    old = checkpoint("old")
    args = small(ppo, init_from="old", run_dir="new", total_timesteps=128, learning_rate=0)
    summary = ppo.train(args)
    new = checkpoint("new")
    assert summary["global_step"] == 128 and new["args"]["gamma"] == 0.995
    assert env.items() <= new["args"].items()
    assert new["optimizer"]["averages.actor.steps"] == old["optimizer"]["averages.actor.steps"] / 4
    assert_same(*(run["agent"]["networks.actor.layers.0.weight"] for run in (old, new)))
    for name in ["obs", "value"]:
        assert new["agent"][f"networks.{name}_norm.batches"] == 4 + 1
    with pytest.raises(ppo.RunError, match="already holds a run"):
        ppo.train(small(ppo, init_from="old", run_dir="old"))
    moved = ppo.train(small(ppo, init_from="old", env_id="CartPole-v0", run_dir=None))["args"]
    assert moved["env_kwargs"] == {} and moved["run_dir"].startswith("runs")


class Reacher(gym.Env):
    """Episodes of 3 steps. Environment 0 of every 4 succeeds, at its second step alone."""

    observation_space = gym.spaces.Box(0, 3, (1,))

    def __init__(self, action_space, number, key):
        self.action_space, self.lucky, self.key = action_space, number % 4 == 0, key

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {"distance": 100.0}

    def step(self, action):
        self.t += 1
        info = {"distance": 10.0 * self.t, self.key: np.bool_(self.lucky and self.t == 2)}
        info |= {"prize": 7} if self.lucky and self.t == 3 else {}
        return np.float32([self.t]), 1.0, self.t == 3, False, info


@pytest.mark.parametrize("key", ["success", "is_success"])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_success_and_info_are_reported(ppo, small, capsys, key, mode):
    def make_envs(num_envs, seed):
        each = [lambda i=i: Reacher(action_space_for(ppo), i, key) for i in range(num_envs)]
        return gym.vector.SyncVectorEnv(each, autoreset_mode=mode)

    args = small(ppo, eval_episodes=8, log_info=("distance", "prize"), run_dir="run")
    assert ppo.train(args, make_envs)["eval_success_rate"] == 0.25
    tags = ["charts/success_rate", "eval/success_rate", "info/distance", "info/prize"]
    assert [set(curve("run", tag)) for tag in tags] == [{0.25}, {0.25}, {30}, {7}]
    out = capsys.readouterr().out
    assert "check --log-info" not in out and "success 0.25" in out and "success 25%" in out


def test_an_entry_of_envpools_info_is_logged(ppo, small):
    limit = {"max_episode_steps": 4}
    summary = ppo.train(small(ppo, log_info=("elapsed_step",), env_kwargs=limit, run_dir="run"))
    assert set(curve("run", "info/elapsed_step")) == {4} and summary["eval_success_rate"] is None


def test_an_entry_named_success_that_is_no_number_is_left_alone(ppo, small):
    class Wordy(Toy):
        def step(self, actions):
            return *super().step(actions)[:4], {"success": ["unclear"] * self.num_envs}

    summary = ppo.train(small(ppo, eval_episodes=2), lambda n, _: Wordy(n, action_space_for(ppo)))
    assert summary["eval_success_rate"] is None


def test_an_entry_that_never_comes_is_named(ppo, small, capsys):
    ppo.train(small(ppo, log_info=("typo",)), toys(ppo))
    assert "no episode ended with info['typo']" in capsys.readouterr().out


def test_the_console_shows_the_reward_and_the_evaluation_until_there_is_a_return(
    ppo, small, capsys, monkeypatch
):
    clock = itertools.count(0, 20)  # so that each iteration prints a line
    monkeypatch.setattr("ppo_runner.report.time", SimpleNamespace(monotonic=clock.__next__))
    args = small(ppo, eval_episodes=1, eval_every=128, total_timesteps=512)
    ppo.train(args, toys(ppo, lengths=(20,)))
    shown = re.findall(r"^step .* steps/s, (.*)", capsys.readouterr().out, re.MULTILINE)
    assert shown == ["evaluation 20, reward/step 1"] * 2 + ["return 20"] * 2


def test_a_run_on_its_own_environments_is_named_and_described(ppo, small):
    assert ppo.train(small(ppo, run_dir=None), toys(ppo))["args"]["env_id"] == "custom"
    (folder,) = Path("runs").glob("custom__*")
    assert "num_envs = 16" in settings_page(folder)


def settings_page(folder):
    (text,) = events(folder).Tensors("hyperparameters/text_summary")
    page = markdown_to_safe_html(text.tensor_proto.string_val[0].decode())
    return html.unescape(re.sub("<[^>]*>", "", page))


def test_a_users_text_stays_text_in_tensorboard(ppo, small):
    name = "a|b *c* `d` <b>e</b> __f__ [g](h)\n\n# i"
    ppo.train(small(ppo, exp_name=name, run_dir="run"))
    assert repr(name) in settings_page("run")


@both
def test_samples_vary_and_the_most_likely_action_does_not(ppo, trained):
    agent = trained(ppo)
    same = torch.zeros(500, agent.task.obs_size)
    assert len(agent(same).unique()) == 1 < len(agent.sample(same).unique())
