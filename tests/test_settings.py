"""Settings are read as they were meant, and come back as they were saved."""

import dataclasses
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, checkpoint, python
from toys import toys

import ppo_continuous

WORDS = {"false": False, "True": True, "None": None, "[1,2]": [1, 2], "(1, 'a')": (1, "a")}
WORDS |= {"1e3": 1000, "1e-3": 0.001, "2.0": 2.0, "-7": -7, "-1e2": -100, "inf": float("inf")}
WORDS |= {
    "rgb_array": "rgb_array",
    "a=b": "a=b",
    "'3'": "3",
    "[oops": "[oops",
    "true": True,
    "1E3": 1000,
}


@pytest.mark.parametrize("word", WORDS)
def test_a_word_of_env_kwargs_is_the_value_meant(ppo, word):
    (value,) = ppo.parse(["--env-kwargs", "x", word, "--seed", "2"]).env_kwargs.values()
    assert value == WORDS[word] and type(value) is type(WORDS[word])


def test_env_kwargs_add_up(ppo, small):
    twice = ppo.parse(["--env-kwargs", "a", "1", "--no-cuda", "--env_kwargs", "b", "2"])
    assert twice.env_kwargs == {"a": 1, "b": 2} and not twice.cuda
    with pytest.raises(ppo.RunError, match="no value for b"):
        ppo.parse(["--env-kwargs", "a", "1", "b"])
    ppo.train(small(ppo, env_kwargs={"a": 1}, run_dir="run"), toys(ppo))
    more = ppo.parse(["--resume", "run", "--env-kwargs", "b", "2", "--total-timesteps=640"])
    assert ppo.train(more, toys(ppo))["args"]["env_kwargs"] == {"a": 1, "b": 2}


def test_a_replaced_copy_of_args_leaves_the_saved_settings(ppo, small):
    ppo.train(small(ppo, gamma=0.5, norm_adv=False, clip_coef=0.1, run_dir="run"))
    args = dataclasses.replace(ppo.Args(norm_adv=True), resume="run", total_timesteps=640)
    used = ppo.train(args)["args"]
    assert (used["gamma"], used["clip_coef"], used["norm_adv"]) == (0.5, 0.1, True)


def test_a_home_folder_and_a_checkpoints_own_path_are_understood(ppo, small, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    ppo.train(small(ppo, run_dir="~/x"))
    ppo.train(ppo.Args(resume="~/x/checkpoint.pt", total_timesteps=640))
    assert checkpoint("home/x")["global_step"] == 640 and not Path("~").exists()


@pytest.mark.parametrize("seed", range(8))
def test_random_settings_survive_saving_and_resuming(ppo, small, seed):
    rng = random.Random(seed)
    whole, real = rng.choice([int, np.int64, np.int32]), rng.choice([float, np.float64, np.float32])
    given = {name: real(rng.random()) for name in ["gamma", "gae_lambda", "clip_coef", "vf_coef"]}
    given |= {name: real(rng.random() / 100) for name in ["learning_rate", "adaptive_kl"]}
    given |= {name: whole(rng.randint(2, 4)) for name in ["num_envs", "num_steps", "seed"]}
    given |= {name: np.bool_(rng.random() < 0.5) for name in ["norm_adv", "clip_vloss"]}
    given["optimizer"] = rng.choice(["adam", "muon"])
    given["hidden_sizes"] = tuple(whole(rng.randint(1, 9)) for _ in range(rng.randint(1, 3)))
    given["env_kwargs"] = {"pair": (1, real(2)), "nested": {3: [None, "4", (whole(5),)]}}
    ppo.train(small(ppo, total_timesteps=1, run_dir=Path("run"), **given), toys(ppo))
    first = checkpoint("run")["args"]
    ppo.train(ppo.Args(resume="run", total_timesteps=20), toys(ppo))
    second = checkpoint("run")["args"]
    assert {name: second[name] for name in given} == given
    assert ppo.train(ppo.Args(evaluate="run"), toys(ppo))["eval_return_mean"] == 5
    assert second | {"total_timesteps": 0} == first | {"total_timesteps": 0}


def test_a_seed_repeats_an_environment_that_draws_from_global_generators(ppo, small):
    envs = toys(ppo, reward=lambda toy, actions: np.random.random(toy.num_envs) + random.random())
    for name, episodes in [("a", 0), ("b", 2)]:
        np.random.seed(episodes)
        random.seed(episodes)
        ppo.train(small(ppo, run_dir=name, eval_episodes=episodes), envs)
    assert_same(checkpoint("a")["agent"], checkpoint("b")["agent"])


@pytest.mark.parametrize("free", [4e9, 4e11])
def test_sizes_do_not_depend_on_the_free_memory(monkeypatch, free):
    monkeypatch.setattr(ppo_continuous, "free_memory", lambda: free)
    args, _ = ppo_continuous.prepare(ppo_continuous.Args(env_id="CartpoleSwingup-v1"), None)
    assert args.num_envs == 128


def test_resuming_a_finished_run_from_the_command_line_succeeds(ppo, small):
    ppo.train(small(ppo, run_dir="run"))
    assert "is finished at step 512" in python(ppo.__file__, "--resume", "run").stdout
