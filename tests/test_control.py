"""Control of a run: the callback, evaluations, the best checkpoint, success and `info`."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from helpers import assert_same, checkpoint, curve, events, python
from toys import Toy, action_space_for, toys


def test_the_callback_gets_what_is_logged_and_ends_the_run(ppo, small):
    seen = []
    args = small(ppo, total_timesteps=1280, eval_episodes=2, eval_every=256, run_dir="run")
    summary = ppo.train(args, toys(ppo), lambda numbers: seen.append(numbers) or len(seen) == 3)
    assert [numbers["global_step"] for numbers in seen] == [128, 256, 384]
    assert ["eval/episodic_return" in numbers for numbers in seen] == [False, True, False]
    assert seen[1].keys() == {"global_step", *events("run").Tags()["scalars"]}
    assert [n["losses/entropy"] for n in seen] == pytest.approx(curve("run", "losses/entropy"))
    assert summary["global_step"] == checkpoint("run")["global_step"] == 384
    assert summary["eval_return_mean"] == 5


@pytest.mark.parametrize(("every", "at"), [(None, [2, 4, 6, 8, 10]), (500, [4, 8, 10])])
def test_when_evaluations_happen_and_that_each_is_printed(ppo, small, capsys, every, at):
    args = small(ppo, total_timesteps=1280, eval_episodes=2, eval_every=every, run_dir="run")
    ppo.train(args, toys(ppo, reward=lambda toy, actions: 0.0625))
    assert [event.step / 128 for event in events("run").Scalars("eval/episodic_return")] == at
    assert len(re.findall(r"evaluation .* return 0\.3125 ", capsys.readouterr().out)) == len(at)


def evaluations_that_pay(ppo, pays):
    """Each environment of two that is built, as evaluations build them, pays the next of these."""
    pays = iter(pays)

    def make_envs(num_envs, seed):
        pay = next(pays) if num_envs == 2 else 1
        return toys(ppo, reward=lambda toy, actions: pay)(num_envs, seed)

    return make_envs


def test_the_best_checkpoint_is_kept_through_a_resume_and_is_a_runs_folder(ppo, small):
    envs = evaluations_that_pay(ppo, [1, 3, 2, 1, 2, 1, 9])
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
    assert summary["global_step"] == 128 and new["args"]["gamma"] == ppo.Args().gamma
    assert env.items() <= new["args"].items()
    assert new["optimizer"]["steps"] == old["optimizer"]["steps"] / 4
    assert_same(*(run["agent"]["networks.actor.0.weight"] for run in (old, new)))
    counts = [run["agent"]["networks.obs_norm.sums"][0, 0] for run in (old, new)]
    assert 0 < counts[1] - counts[0] <= 128
    with pytest.raises(ppo.RunError, match="already holds a run"):
        ppo.train(small(ppo, init_from="old", run_dir="old"))
    other = ppo.Args().env_id.replace("v1", "v0")
    moved = ppo.train(small(ppo, init_from="old", env_id=other, run_dir=None))["args"]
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


def test_the_console_never_shows_an_old_return(ppo, start, capsys, monkeypatch):
    with ppo.ExitStack() as cleanup:
        report, clock = ppo.Report(start(ppo).args, 0, cleanup), iter([0, 0, 1, 20, 20, 40, 40])
        monkeypatch.setattr(ppo.time, "perf_counter", lambda: next(clock, 40))
        always = {"charts/SPS": 1, "charts/reward_per_step": 0}
        for mean, episodes in [(9, 1), (0, 3), (1, 1)]:
            report.progress(1, always | {"charts/episodic_return": mean}, episodes)
        report.progress(1, always, 0)
    _, second, third = capsys.readouterr().out.splitlines()
    assert "4 episodes ended, return 0.25" in second and "return" not in third


def test_a_run_on_its_own_environments_is_named_and_described(ppo, small):
    assert ppo.train(small(ppo, run_dir=None), toys(ppo))["args"]["env_id"] == "custom"
    (folder,) = Path("runs").glob("custom__*")
    (text,) = events(folder).Tensors("hyperparameters/text_summary")
    assert b"|num_envs|16|" in text.tensor_proto.string_val[0]


def test_help_gives_the_values_that_none_stands_for(ppo):
    shown = " ".join(re.sub("[│╭╮╰╯─]", " ", python(ppo.__file__, "--help").stdout).split())
    vector, image = ppo.VECTOR_DEFAULTS, ppo.IMAGE_DEFAULTS
    assert f"None: {vector.num_envs}; images {image.num_envs}" in shown
    assert f"None: for a batch of {vector.batch}; images {image.batch}" in shown
    assert f"None: of {vector.minibatch} samples each; images of {image.minibatch}" in shown
    rates, kls = re.findall(r"(?:start|off)\. None: ([\d.e-]+)(?:; images (\S+))?", shown)
    assert [*map(float, rates)] == [vector.learning_rate, image.learning_rate]
    assert [float(kl or kls[0]) for kl in kls] == [vector.adaptive_kl, image.adaptive_kl]
    assert "named" not in shown


def test_samples_vary_and_the_most_likely_action_does_not(ppo, start):
    run = start(ppo)
    same = torch.zeros(500, run.agent.task.obs_size)
    assert len(run.agent(same).unique()) == 1 < len(run.agent.sample(same).unique())
