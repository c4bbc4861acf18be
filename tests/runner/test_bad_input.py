"""Each mistake gets one message that names the cause and the fix, and leaves nothing behind."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from helpers import ROOT, SMALL, both, checkpoint, command, layers, python, refused
from toys import samplers, toys

import ppo_runner.continuous as ppo_continuous
import ppo_runner.discrete as ppo_discrete
from ppo_runner import machine, memory

MISTAKES = [
    ({"env_id": "cartpole-v1"}, "did you mean CartPole-v1"),
    ({"env_id": "HalfCheetah"}, "did you mean HalfCheetah-v"),
    ({"env_id": "PongNoFrameskip-v4"}, "did you mean .*Pong-v5"),
    ({"env_id": "ALE/Pong-v5"}, "did you mean .*Pong-v5"),
    ({"env_id": "qqqq"}, "list_all_envs"),
    ({"env_id": "no_such_module:Env-v0"}, "No module named 'no_such_module'"),
    ({"env_id": "TicTacToe-v1"}, "take turns.*self_play.py"),
    ({"env_kwargs": {"gravty": 1}}, "'gravty'.*--env-kwargs"),
    ({"env_kwargs": {"max_episode_steps": "long"}}, "--env-kwargs"),
    ({"num_minibatches": 129}, "128 rows: lower --num-minibatches"),
    ({"num_envs": 10**10}, "--num-envs is 10000000000: it must be less than or equal to 10000000"),
    ({"num_envs": 10**7}, r"do not fit in memory: --num-envs \d+ --num-steps 8 fits"),
    ({"num_steps": 10**7}, "do not fit in memory: lower --num-steps"),
    ({"run_dir": "/proc/run"}, "cannot write to /proc/run.*--run-dir"),
    ({"resume": "nowhere"}, "there is no nowhere/checkpoint.pt"),
    ({"evaluate": "nowhere"}, "there is no nowhere/checkpoint.pt"),
    ({"algorithm": "sac"}, "be 'actor_critic', 'importance_sampling' or 'ppo'"),
    ({"optimizer": "sgd"}, "be 'adam' or 'muon'"),
    ({"env_id": "a:b:c"}, "cannot build a:b:c.*--env-id"),
    ({"env_kwargs": {"batch_size": 4}}, "--env-kwargs cannot set batch_size"),
    ({"env_kwargs": {"seed": 3}}, "--env-kwargs cannot set seed: use --seed"),
    ({"env_id": "GymV26Environment-v0"}, "did you mean gymnasium:GymV26Environment-v0"),
    ({"num_steps": 9_000_000, "num_envs": None}, "not fit in memory.*: lower.* --num-steps"),
    ({"hidden_sizes": (3 * 10**7,)}, "--hidden-sizes is .*widths from 1 to 65536"),
    ({"hidden_sizes": [64, [1, 2]]}, "--hidden-sizes is .*: it must be a valid integer"),
    ({"run_dir": "x" * 256}, "cannot write to x"),
    ({"env_kwargs": {"table": np.eye(2)}}, "--env-kwargs cannot be saved .*ndarray.*lists"),
    ({"hidden_sizes": (2**16, 2**16)}, "do not fit in memory: lower --hidden-sizes"),
    ({"resume": ""}, "--resume is '': it must have at least 1 character"),
    ({"evaluate": ""}, "--evaluate is '': it must have at least 1 character"),
    ({"init_from": ""}, "--init-from is '': it must have at least 1 character"),
    ({"init_from": "a", "resume": "b"}, "--init-from starts a new run"),
    ({"gamma": "0,9"}, "--gamma is '0,9': it must be a valid number"),
    ({"clip_coef": None}, "--clip-coef is None"),
    ({"norm_adv": "perhaps"}, "--norm-adv is 'perhaps': it must be a valid boolean"),
    ({"log_info": ("nothing",)}, "choose --log-info from .*elapsed_step"),
]
POSITIVE = (
    "num_envs num_steps num_minibatches update_epochs total_timesteps max_grad_norm target_kl"
)
POSITIVE += " eval_every"
ZERO_IS_VALID = "learning_rate adaptive_kl clip_coef ent_coef vf_coef gae_lambda seed eval_episodes"


@pytest.mark.parametrize(("changes", "message"), MISTAKES, ids=[str(m[0]) for m in MISTAKES])
def test_a_mistake_is_refused_before_any_compilation(ppo, small, monkeypatch, changes, message):
    monkeypatch.delattr(torch, "compile")
    refused(ppo, small(ppo, compile=True, **changes), message)


def test_a_containers_limit_counts_the_memory_already_taken(monkeypatch):
    ours = psutil.Process().memory_info()
    limit = ours.rss - ours.shared + 10**8
    monkeypatch.setattr(Path, "read_text", lambda _: f"{limit}\n")
    assert memory.free_memory() == pytest.approx(10**8, rel=0.1)


def test_numbers_out_of_range(ppo, small):
    wrong = [(name, 0) for name in POSITIVE.split()] + [("gamma", 1.1), ("gae_lambda", 1.1)]
    names = f"{POSITIVE} {ZERO_IS_VALID} gamma".split()
    wrong += [(name, value) for name in names for value in (-1, math.nan, math.inf)]
    for name, value in [*wrong, ("hidden_sizes", (64, 0)), ("hidden_sizes", ()), ("num_envs", 1.5)]:
        refused(ppo, small(ppo, **{name: value}), f"--{name.replace('_', '-')} is .*: it must")
    assert ppo.train(small(ppo, **dict.fromkeys(ZERO_IS_VALID.split(), 0)))["global_step"] == 512


def test_the_wrong_script_names_the_right_one(small):
    refused(ppo_discrete, small(ppo_discrete, env_id="Pendulum-v1"), "use ppo_continuous.py")
    refused(ppo_continuous, small(ppo_continuous, env_id="CartPole-v1"), "use ppo_discrete.py")


def test_a_pool_that_cannot_fit(ppo, small, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 2e8)
    with pytest.raises(ppo.RunError, match=r"--num-envs \d+ --num-steps 8 fits") as raised:
        ppo.train(small(ppo, env_id="Pong-v5", num_envs=100_000))
    assert 10 < int(re.findall(r"\d+", str(raised.value))[0]) < 200


def test_the_first_advice_fits(ppo, small, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 1e8)
    envs = samplers(gym.spaces.Box(0, 1, (2000,)), gym.spaces.Discrete(2))
    sizes = {"num_envs": None, "num_steps": None, "num_minibatches": None, "total_timesteps": 1e6}
    with pytest.raises(ppo.RunError, match="fits") as raised:
        ppo.train(small(ppo, **sizes), envs)
    sizes["num_envs"], sizes["num_steps"] = re.findall(r"\d+", str(raised.value))
    assert ppo.train(small(ppo, **sizes), envs, lambda _: True)["global_step"] > 0


def test_an_encoder_that_does_not_fit_is_refused_before_it_is_built(ppo, small):
    envs = samplers(gym.spaces.Box(0, 255, (4000, 4000), np.uint8), gym.spaces.Discrete(2))
    args = small(ppo, num_envs=1, num_steps=2)
    refused(ppo, args, "networks, with 16,000,000 inputs.*do not fit", envs)


def test_more_actions_than_fit(ppo, small):
    envs = toys(ppo, action_space=gym.spaces.Box(1, 10**8, (10,), np.int64))
    refused(ppo, small(ppo), "1,000,000,000 outputs, do not fit in memory", envs)


@pytest.mark.parametrize(("low", "high"), [(-np.inf, np.inf), (0, np.inf), (0, 2**62)])
def test_integer_actions_without_real_bounds(ppo, small, low, high):
    envs = toys(ppo, action_space=gym.spaces.Box(low, high, (2,), np.int64))
    refused(ppo, small(ppo), "give it narrow bounds, or make it a float Box", envs)


def test_what_cannot_be_recorded_is_refused_before_training(ppo, small):
    refused(ppo, small(ppo, capture_video=True), "does not render.*--capture-video", toys(ppo))


def test_mujoco_without_egl_says_what_to_install(small, monkeypatch):
    monkeypatch.setattr(machine, "load_egl", lambda: False)
    args = small(ppo_continuous, env_id="Hopper-v4", capture_video=True)
    refused(ppo_continuous, args, "install libegl1")


def test_a_run_is_never_overwritten_or_mismatched(ppo, small):
    ppo.train(small(ppo, run_dir="run"))
    ppo.train(small(ppo, run_dir="own"), toys(ppo))
    refused(ppo, small(ppo, run_dir="run"), "already holds a run: --resume")
    refused(ppo, ppo.Args(resume="run", run_dir="own"), "already holds a run")
    refused(ppo, ppo.Args(resume="run", hidden_sizes=(8,)), "drop --hidden-sizes")
    refused(ppo, ppo.Args(resume="run", env_id="Acrobot-v1"), "has other spaces")
    refused(ppo, ppo.Args(resume="own"), "call train with make_envs")
    refused(ppo, small(ppo, env_kwargs={"a": 1}), "env_kwargs cannot reach make_envs", toys(ppo))


@pytest.mark.parametrize("kept", ["best/checkpoint.pt", "summary.json"])
def test_what_is_left_of_a_run_is_not_overwritten(ppo, small, kept):
    Path("run/best").mkdir(parents=True)
    Path("run", kept).write_text("work")
    refused(ppo, small(ppo, run_dir="run"), "already holds a run")


def test_a_network_of_the_same_shapes_that_computes_something_else(ppo, small, monkeypatch):
    ppo.train(small(ppo, run_dir="run"))
    monkeypatch.setattr(ppo, "Activation", torch.nn.ReLU)
    for source in ["resume", "evaluate", "init_from"]:
        refused(ppo, ppo.Args(**{source: "run"}), "saved network differs")
    with pytest.raises(ppo.RunError, match="saved network differs"):
        ppo.load_agent("run")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("code_ran",)


@both
def test_a_checkpoint_that_cannot_be_used(ppo, small):
    ppo.train(small(ppo, run_dir="run"))
    saved, path, args = checkpoint("run"), Path("run/checkpoint.pt"), ppo.Args(resume="run")
    other = ppo_continuous if ppo is ppo_discrete else ppo_discrete
    refused(other, other.Args(resume="run"), f"saved by {ppo.SCRIPT}.py")
    for length in (path.stat().st_size // 2, 0):
        os.truncate(path, length)
        refused(ppo, args, "cut short")
    torch.save(saved, path)
    data = path.read_bytes()
    middle = data.index(saved["agent"]["networks.actor.layers.2.weight"].numpy().tobytes())
    path.write_bytes(data[:middle] + bytes(16) + data[middle + 16 :])
    refused(ppo, args, "damaged")
    torch.save(saved | {"args": saved["args"] | {"my_flag": 1}}, path)
    refused(ppo, args, "also has my_flag")
    torch.save(saved | {"agent": {}}, path)
    with pytest.raises(ppo.RunError, match="saved network differs"):
        ppo.load_agent("run")
    torch.save(saved | {"format": ppo.FORMAT + 1}, path)
    refused(ppo, args, f"newer format .* update {ppo.SCRIPT}.py")
    torch.save(saved | {"lr_scale": Payload()}, path)
    refused(ppo, args, "no checkpoint")  # and no folder `code_ran` has appeared


def test_on_the_command_line_it_is_one_line_and_a_failure(ppo):
    done = python(*command(ppo), *SMALL[1:], env={"CXX": "no-such-compiler"}, check=False)
    assert done.returncode == 1 and not done.stdout and not list(Path().iterdir())
    assert re.fullmatch(r"error: .*compiler no-such-compiler.*--no-compile\n", done.stderr)


def test_more_ranks_than_gpus(ppo, small, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    refused(ppo, small(ppo, cuda=True), "each rank needs a GPU.*--nproc-per-node")


SIZES_THAT_FAIL = """
import resource, envpool, psutil, pytest, gymnasium as gym, ppo_runner.discrete as ppo
from toys import samplers
box, huge = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Discrete(2**40)
uneven = gym.spaces.MultiDiscrete([2] * 400 + [20000])  # its parts are padded to 8 million
limit = psutil.Process().memory_info().vms + 1500 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for sizes, make_envs in [
    ({}, samplers(huge, gym.spaces.Discrete(2))),
    ({}, samplers(box, uneven)),
    ({"num_steps": 60000}, None),
]:
    with pytest.raises(ppo.RunError, match="fit in memory"):
        ppo.train(ppo.Args(total_timesteps=1, compile=False, eval_episodes=0, **sizes), make_envs)
"""


def test_what_the_estimate_misses_is_refused_when_it_cannot_be_allocated():
    python("-c", SIZES_THAT_FAIL, env={"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"})


ENVPOOL_FAILS_TO_LOAD = """
import sys, pytest, ppo_discrete, ppo_runner.discrete
sys.modules["envpool.box2d.registration"] = None  # so the import fails after some tasks are known
for ppo in ppo_discrete, ppo_runner.discrete:
    with pytest.raises(ppo.RunError, match="envpool cannot be loaded .*box2d"):
        ppo.train(ppo.Args())
"""


def test_an_envpool_that_cannot_be_loaded_gets_one_true_message_each_time():
    python("-c", ENVPOOL_FAILS_TO_LOAD, env={"PYTHONPATH": str(ROOT)})


@pytest.mark.parametrize(
    "eval_envs",
    [
        gym.make("CartPole-v1"),
        lambda num_envs, seed: gym.make_vec("Acrobot-v1", num_envs),
        lambda: gym.make_vec("CartPole-v1", 2),
    ],
    ids=["a single environment", "other spaces", "no arguments"],
)
def test_wrong_eval_envs_are_refused_by_name_before_any_training(ppo, small, eval_envs):
    with pytest.raises(ppo.RunError, match="eval_envs"):
        ppo.train(small(ppo, eval_episodes=2), eval_envs=eval_envs)
    assert not list(Path().iterdir())


@layers
def test_help_into_a_closed_pipe_says_nothing(ppo):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, *command(ppo), "--help"]
    assert not subprocess.run(words, stdout=writer, stderr=subprocess.PIPE).stderr
    os.close(writer)
