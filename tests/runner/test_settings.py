"""Settings are read as they were meant, and come back as they were saved."""

import dataclasses
import json
import random
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import tyro
from helpers import assert_same, both, checkpoint, command, edited, python
from toys import toys

import ppo_runner.continuous as ppo_continuous
import ppo_runner.discrete as ppo_discrete

WORDS = {"false": False, "True": True, "None": None, "[1,2]": [1, 2], "(1, 'a')": (1, "a")}
WORDS |= {"1e3": 1000, "1e-3": 0.001, "2.0": 2.0, "-7": -7, "-1e2": -100, "inf": float("inf")}
WORDS |= {
    "rgb_array": "rgb_array",
    "a=b": "a=b",
    "'3'": "3",
    "[oops": "[oops",
    "true": True,
    "1E3": 1000,
    "false\r": False,
    " No": False,
    "off": False,
    "[true, null]": [True, None],
    "3m": "3m",
    "{{name}}": "{{name}}",
    "{{}}": "{{}}",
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
    ppo.train(small(ppo, env_kwargs={"max_episode_steps": 5}, run_dir="run"))
    more = ["--resume", "run", "--env-kwargs", "num_threads", "1", "--total-timesteps=640"]
    used = ppo.train(ppo.parse(more))["args"]
    assert used["env_kwargs"] == {"max_episode_steps": 5, "num_threads": 1}


@pytest.mark.parametrize("text", ["1.5M", "1500k", " 1.5e6\r", "1_500_000", "0.0015B"])
def test_a_number_as_people_type_it(ppo, used, text):
    assert ppo.parse(["--total-timesteps", text]).total_timesteps == 1_500_000
    assert used(ppo, eval_every=text, seed=text)["seed"] == 1_500_000


def test_values_as_files_bring_them(ppo, used):
    given = {"env_id": "Acrobot-v1\n", "norm_adv": "false ", "gamma": "0.9", "hidden_sizes": "8"}
    right = {"env_id": "Acrobot-v1", "norm_adv": False, "gamma": 0.9, "hidden_sizes": [8]}
    assert right.items() <= used(ppo, **given).items()


D, C = ppo_discrete, ppo_continuous
UNSET = {"num_envs": None, "num_steps": None, "num_minibatches": None, "update_epochs": None}
PONG, CAR = {"env_id": "Pong-v5"}, {"env_id": "CarRacing-v3"}
FOR_IMAGES = dict(gamma=0.99, vf_coef=4, update_epochs=2, hidden_sizes=[])
DEFAULTS = [
    (D, UNSET, dict(num_envs=1024, num_steps=8, num_minibatches=8, update_epochs=4, gamma=0.995)),
    (C, UNSET, dict(num_envs=1024, num_steps=16, num_minibatches=16, update_epochs=6, gamma=0.995)),
    (D, {}, dict(ent_coef=0.01, learning_rate=3e-3, adaptive_kl=0.02)),
    (C, {}, dict(ent_coef=0.06, learning_rate=1e-3, adaptive_kl=0.03)),
    (D, PONG, FOR_IMAGES | dict(adaptive_kl=0.02, ent_coef=0.01, optimizer="muon")),
    (C, CAR, FOR_IMAGES | dict(adaptive_kl=0.03, ent_coef=0.02, optimizer="muon", fence_coef=1)),
    (D, PONG | {"optimizer": "adam"}, FOR_IMAGES | dict(adaptive_kl=0.02)),
    (C, CAR | {"optimizer": "adam"}, FOR_IMAGES),
    (D, PONG | {"vf_coef": 0.5}, dict(gae_lambda=0.8)),
    (C, CAR | {"vf_coef": 0.5}, dict(gae_lambda=0.95)),
    (D, PONG | dict(gamma=0.995, update_epochs=4, optimizer="adam", adaptive_kl=0.01), {}),
    (C, CAR | dict(hidden_sizes=[8]), {}),
    (D, {"learning_rate": 1e-3}, dict(adaptive_kl=0)),
    (D, {"env_id": "Taxi-v3"}, dict(ent_coef=0.1)),
    (D, {"env_id": "Taxi-v3", "ent_coef": 0.01}, {}),
    (C, {"env_id": "Hopper-v4"}, dict(ent_coef=0.02)),
    (D, {"algorithm": "actor_critic"}, dict(update_epochs=1, gae_lambda=0)),
    (D, {"algorithm": "actor_critic", "update_epochs": 3, "gae_lambda": 0.5}, {}),
    (D, UNSET | {"num_envs": 4096, "num_steps": 16}, dict(num_minibatches=32)),
]


@pytest.mark.parametrize(("script", "given", "derived"), DEFAULTS)
def test_a_given_value_is_used_and_the_rest_suit_the_task(used, script, given, derived):
    right = {name: value for name, value in given.items() if value is not None} | derived
    assert right.items() <= used(script, **given).items()


def test_a_value_is_used_however_it_was_given(small):
    replaced = dataclasses.replace(small(C), ent_coef=0.005)
    assigned = small(C)
    assigned.ent_coef = 0.005
    assert [C.train(x)["args"]["ent_coef"] for x in (replaced, assigned)] == [0.005, 0.005]


def test_a_default_edited_in_args_is_used(ppo, used):
    copy = edited(ppo, ("gamma: float | None = None", "gamma: float | None = 0.9"))
    assert used(copy, **PONG)["gamma"] == 0.9


def test_equal_args_start_the_same_run(ppo, small):
    named = small(ppo, run_dir="named")
    every = ppo.Args(**dataclasses.asdict(named) | {"run_dir": "every"})
    config = json.dumps(ppo.train(named)["args"] | {"run_dir": "config"})
    for args in (every, ppo.Args(**json.loads(config))):
        ppo.train(args)
        assert_same(checkpoint(args.run_dir)["agent"], checkpoint("named")["agent"])


def test_a_resume_changes_what_was_named_and_prints_it(ppo, small, capsys):
    first = ppo.train(small(ppo, clip_coef=0.1, norm_adv=False, target_kl=1, run_dir="run"))["args"]
    capsys.readouterr()
    flags = "--resume run --clip-coef 0.2 --norm-adv --target-kl None --total-timesteps 640"
    changes = {"clip_coef": 0.2, "norm_adv": True, "target_kl": None, "total_timesteps": 640}
    assert ppo.train(ppo.parse(flags.split()))["args"] == first | changes
    printed = re.findall("--(.*) changes from", capsys.readouterr().out)
    assert sorted(printed) == sorted(name.replace("_", "-") for name in changes)


def test_where_every_field_is_named_the_defaults_keep_the_saved_values(ppo, small):
    settings = {"env_id": "CartPole-v0", "gamma": 0.9, "seed": 7, "clip_coef": 0.1}
    first = ppo.train(small(ppo, run_dir="run", learning_rate=1e-4, **settings))["args"]
    args = tyro.cli(ppo.Args, args=["--resume", "run", "--total-timesteps", "640"])
    assert ppo.train(args)["args"] == first | {"total_timesteps": 640}


def test_a_resume_derives_again_only_what_a_change_bears_on(ppo, small):
    sizes = {"num_envs": 64, "num_steps": None, "total_timesteps": 1e6, "update_epochs": 1}
    ppo.train(small(ppo, run_dir="derived", **sizes), None, lambda _: True)
    ppo.train(small(ppo, run_dir="given", **sizes | {"num_steps": 128}), None, lambda _: True)
    later = edited(ppo, ("gamma=0.995", "gamma=0.5"))  # a release with another default
    for folder, steps in [("derived", 64), ("given", 128)]:
        used = later.train(later.Args(resume=folder, num_envs=128), None, lambda _: True)["args"]
        assert (used["num_steps"], used["gamma"]) == (steps, 0.995)


@pytest.mark.parametrize(
    ("script", "num_envs", "budget", "steps", "minibatches"),
    [(C, 64, 6e4, 16, 16), (C, 8, 1e5, 128, 16), (D, 8, 1e5, 128, 8), (D, 8, 1, 64, 8)]
    + [(D, 64, 1e6, 128, 8), (D, 8192, 4e6, 4, 16), (C, 8192, 6e6, 8, 32)],
)
def test_few_environments_on_a_small_budget_get_smaller_batches_which_a_longer_run_keeps(
    small, script, num_envs, budget, steps, minibatches
):
    sizes = UNSET | {"num_envs": num_envs, "total_timesteps": budget, "update_epochs": 1}
    first = small(script, run_dir="run", **sizes)
    for args in [first, script.Args(resume="run", total_timesteps=1e7)]:
        used = script.train(args, None, lambda _: True)["args"]
        assert (used["num_steps"], used["num_minibatches"]) == (steps, minibatches)


@both
def test_help_has_every_flag_with_the_true_defaults(ppo, used, capsys):
    with pytest.raises(SystemExit):
        ppo.parse(["--help"])
    shown = " ".join(re.sub("[│╭╮╰╯─]", " ", capsys.readouterr().out).split())
    assert "given-names" not in shown and "--script" in shown and "video.gif" in shown
    flags = {x.name: "--" + x.name.replace("_", "-") for x in dataclasses.fields(ppo.Args)}
    assert all(flag in shown for flag in flags.values())
    values = used(ppo, **UNSET)
    for name in values.keys() & {*UNSET, "gamma", "ent_coef", "learning_rate", "adaptive_kl"}:
        said = re.search(flags[name] + r" .*?Usually ([\d.]+)", shown)[1]
        assert float(said) == values[name]


def test_a_replaced_copy_of_args_leaves_the_saved_settings(ppo, small):
    ppo.train(small(ppo, gamma=0.5, norm_adv=False, clip_coef=0.1, run_dir="run"))
    args = dataclasses.replace(ppo.Args(), resume="run", total_timesteps=640)
    used = ppo.train(args)["args"]
    assert (used["gamma"], used["clip_coef"], used["norm_adv"]) == (0.5, 0.1, False)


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
    gym.register(f"Any-v{seed}", lambda **options: gym.make("CartPole-v1", max_episode_steps=5))
    given["env_id"] = f"gymnasium:Any-v{seed}"
    given["env_kwargs"] = {"pair": (1, real(2)), "nested": {3: [None, "4", (whole(5),)]}}
    ppo.train(small(ppo, total_timesteps=1, run_dir=Path("run"), **given))
    first = checkpoint("run")["args"]
    ppo.train(ppo.Args(resume="run", total_timesteps=20))
    second = checkpoint("run")["args"]
    assert {name: second[name] for name in given} == given
    assert ppo.train(ppo.Args(evaluate="run"))["eval_return_mean"] == 5
    assert second | {"total_timesteps": 0} == first | {"total_timesteps": 0}


def test_a_seed_repeats_an_environment_that_draws_from_global_generators(ppo, small):
    envs = toys(ppo, reward=lambda toy, actions: np.random.random(toy.num_envs) + random.random())
    for name, episodes in [("a", 0), ("b", 2)]:
        np.random.seed(episodes)
        random.seed(episodes)
        ppo.train(small(ppo, run_dir=name, eval_episodes=episodes), envs)
    assert_same(checkpoint("a")["agent"], checkpoint("b")["agent"])


def test_a_large_family_has_fewer_environments_whatever_the_free_memory(monkeypatch, small):
    def stop(args, *rest, **options):
        raise ZeroDivisionError(args.num_envs)

    monkeypatch.setattr(C, "check_sizes", stop)  # before a hundred simulators are built
    with pytest.raises(ZeroDivisionError, match="^128$"):
        C.train(small(C, env_id="CartpoleSwingup-v1", num_envs=None))


def test_resuming_a_finished_run_from_the_command_line_succeeds(ppo, small):
    ppo.train(small(ppo, run_dir="run"))
    assert "is finished at step 512" in python(*command(ppo), "--resume", "run").stdout
