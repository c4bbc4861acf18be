"""A script by itself: what it trains, how it resumes, and what it leaves to the runner."""

import json
import re
import shutil
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode
from helpers import SMALL, assert_same, both, checkpoint, curve, events, python, refused, wait_for
from toys import Toy, action_space_for, samplers, toys

BOX = Box(-1, 1, (2,))
IMAGE = Box(0, 255, (36, 40, 3), np.uint8)


@both
def test_a_copy_in_an_empty_folder_trains_resumes_and_evaluates(ppo):
    name = Path(shutil.copy(ppo.__file__, ".")).name
    alone = {"env": {"PYTHONPATH": ""}}
    limit = ["--env-kwargs", "max_episode_steps", "5"]
    python(name, *SMALL, *limit, "--total-timesteps=256", "--run-dir=run", **alone)
    printed = python(name, "--resume=run", "--total-timesteps=0.5k", **alone).stdout
    assert re.search(r"512 steps, at [\d,]+ steps/s", printed)
    scores = json.loads(python(name, "--evaluate=run", **alone).stdout)
    assert scores.items() <= json.loads(Path("run/summary.json").read_text()).items()
    assert scores["eval_length_mean"] == 5 and len(curve("run", "charts/SPS")) == 4


@both
@pytest.mark.parametrize("space", [BOX, Discrete(3, start=1), Dict(a=BOX, b=Discrete(2)), IMAGE])
def test_each_of_its_observations_trains_loads_and_exports(ppo, small, space):
    make_envs = samplers(space, action_space_for(ppo))
    args = small(ppo, num_envs=2, total_timesteps=32, eval_episodes=2)
    assert ppo.train(args, make_envs)["eval_return_mean"] == 3
    agent, envs = ppo.load_agent(args.run_dir), make_envs(3, 0)
    batch, _ = envs.reset()
    assert envs.action_space.contains(agent.sample(batch).numpy())
    one = next(gym.vector.utils.iterate(envs.observation_space, batch))
    torch.testing.assert_close(agent(one), agent(batch)[0])
    tensors = torch.utils._pytree.tree_map(torch.tensor, batch)
    assert_same(torch.export.export(agent, (tensors,)).module()(tensors), agent(batch))


@pytest.mark.parametrize(("obs", "message"), [([1], "or a batch"), ([1, np.nan], "holds NaN")])
def test_an_agent_refuses_an_observation_that_it_would_misread(ppo, trained, obs, message):
    with pytest.raises(ppo.RunError, match=message):
        trained(ppo, toys(ppo))(obs)


def giving(info, at_reset=False):
    class Giving(Toy):
        def reset(self, **options):
            return super().reset(**options)[0], info if at_reset else {}

        def step(self, actions):
            return *super().step(actions)[:4], info

    return lambda num_envs, seed: Giving(num_envs, Discrete(3))


def with_a_mask_method(num_envs, seed):
    class Masked(gym.Wrapper):
        def action_masks(self):
            return [True, False]

    return gym.make_vec("CartPole-v1", num_envs, "sync", wrappers=[Masked])


class MaskedVector(Toy):
    def action_masks(self):
        return np.ones((self.num_envs, 2), bool)


class Tensors(Toy):
    def observe(self):
        return torch.tensor(super().observe())


FOR_THE_RUNNER = {
    "same-step resets": lambda n, _: Toy(n, Discrete(2), mode=AutoresetMode.SAME_STEP),
    "tensors": lambda n, _: Tensors(n, Discrete(2)),
    "a prebuilt environment": Toy(16, Discrete(2)),
    "a nested Dict": samplers(Dict(a=Dict(b=BOX)), Discrete(2)),
    "a Tuple": samplers(Tuple([BOX, BOX]), Discrete(2)),
    "an image and a vector": samplers(Dict(a=IMAGE, b=BOX), Discrete(2)),
    "a privileged state": samplers(Dict(a=BOX, privileged_state=BOX), Discrete(2)),
    "a part for the critic": samplers(Dict(actor=BOX, critic=BOX), Discrete(2)),
    "actions of several parts": samplers(BOX, MultiDiscrete([2, 3])),
    "a mask in the observation": samplers(Dict(a=BOX, action_mask=MultiBinary(2)), Discrete(2)),
    "a mask in info": giving({"action_mask": np.ones((16, 3))}, at_reset=True),
    "a mask that comes late": giving({"legal_action_mask": np.ones((16, 3))}),
    "a mask behind a method": with_a_mask_method,
    "a vector's own masks": lambda n, _: gym.vector.VectorWrapper(MaskedVector(n, Discrete(2))),
    "an opponent": giving({"opponent_is_next": np.ones(16, bool)}),
}


@pytest.mark.parametrize("name", FOR_THE_RUNNER)
def test_an_environment_that_it_would_get_wrong_is_left_to_the_runner(ppo, small, name):
    with pytest.raises(ppo.RunError, match="^[^\n]*needs the runner: use ppo-discrete$"):
        ppo.train(small(ppo), FOR_THE_RUNNER[name])
    assert not list(Path().rglob("*.pt"))


@pytest.mark.parametrize(
    "changes",
    [
        {"env_id": "TicTacToe-v1"},
        {"env_id": "Play2048-v1"},
        {"env_kwargs": {"from_pixels": True}},
        {"resume": "job", "run_dir": "job"},
    ],
)
def test_so_are_these_settings(ppo, small, changes):
    refused(ppo, small(ppo, **changes), "needs the runner: use ppo-discrete")


@both
@pytest.mark.parametrize("launcher", [[], ["-m", "torch.distributed.run", "--standalone"]])
def test_so_are_the_runners_flags_and_torchrun(ppo, launcher):
    flags = [] if launcher else ["--capture-video"]
    done = python(*launcher, ppo.__file__, *SMALL, *flags, check=False)
    assert (
        done.returncode and f"needs the runner: use {ppo.SCRIPT.replace('_', '-')}\n" in done.stderr
    )


def test_a_wrapper_that_would_falsify_the_scores_is_refused(ppo, small):
    def make_envs(num_envs, seed):
        return gym.wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", num_envs))

    refused(ppo, small(ppo), "NormalizeReward would falsify", make_envs)


def one_object(num_envs, seed):
    env = gym.make("CartPole-v1")
    return gym.vector.SyncVectorEnv([lambda: gym.Wrapper(env)] * num_envs)


def showing(space, value):
    def make_envs(num_envs, seed):
        env = Toy(num_envs, Discrete(2))
        env.single_observation_space = space
        env.observe = lambda: np.full((num_envs, *space.shape), value)
        return env

    return make_envs


@pytest.mark.parametrize(
    ("make_envs", "message"),
    [
        (one_object, "share one object"),
        (showing(IMAGE, 0.5), "has fractions"),
        (showing(Discrete(4), 4), "from 0 to 3"),
    ],
)
def test_so_is_an_environment_that_would_be_misread(ppo, small, make_envs, message):
    with pytest.raises(ppo.RunError, match=message):
        ppo.train(small(ppo), make_envs)


def test_a_typed_flag_counts_on_a_resume_and_the_rest_stay(ppo, small, capsys):
    sizes = dict(num_steps=None, num_minibatches=None, total_timesteps=1)
    first = ppo.train(small(ppo, clip_coef=0.1, norm_adv=False, run_dir="run", **sizes))["args"]
    flags = "--resume run --clip-coef 0.2 --norm-adv --num-envs 32 --total-timesteps 1536"
    refused(
        ppo, ppo.parse(flags.split()), "default of --num-.*: give that flag too, .* ppo-discrete"
    )
    flags += f" --num-steps {first['num_steps']} --num-minibatches {first['num_minibatches']}"
    changes = {"clip_coef": 0.2, "norm_adv": True, "num_envs": 32, "total_timesteps": 1536}
    assert ppo.train(ppo.parse(flags.split()))["args"] == first | changes
    assert "--num-envs changes from 16 to 32" in capsys.readouterr().out
    refused(ppo, ppo.Args(resume="run"), "is finished: raise --total-timesteps")


def test_a_resume_keeps_derived_settings_that_its_changes_do_not_move(ppo, small):
    first = ppo.train(small(ppo, num_steps=None, total_timesteps=1, run_dir="run"))["args"]
    changes = {"learning_rate": 1e-4, "total_timesteps": 4 * first["total_timesteps"]}
    args = ppo.train(ppo.Args(resume="run", **changes))["args"]
    assert args == first | changes | {"adaptive_kl": 0}


def test_ale_pys_clipped_rewards_are_never_reported_as_a_score(ppo, small):
    vector = pytest.importorskip("ale_py.vector_env").AtariVectorEnv
    refused(ppo, small(ppo), "ale-py clips", lambda n, _: vector("pong", num_envs=n))
    refused(ppo, small(ppo), "ale-py clips", lambda n, _: gym.make_vec("ALE/Pong-v5", n))
    sizes = dict(env_id="ale_py:ALE/Qbert-v5", num_envs=2, num_steps=2, total_timesteps=4)
    refused(ppo, small(ppo, **sizes), "envpool's Qbert-v5")
    unclipped = small(ppo, env_kwargs={"reward_clipping": False}, **sizes)
    assert ppo.train(unclipped)["global_step"] == 4


def test_a_run_needs_its_make_envs_again_and_never_overwrites_another(ppo, small):
    ppo.train(small(ppo, run_dir="run"), toys(ppo))
    refused(ppo, ppo.Args(resume="run", total_timesteps=640), "call train with make_envs")
    refused(ppo, small(ppo, run_dir="run"), "already holds a run")
    assert ppo.train(ppo.Args(resume="run", total_timesteps=640), toys(ppo))["global_step"] == 640


def test_a_signal_does_not_break_into_the_queue_of_tensorboard(ppo, small, monkeypatch):
    """An exception in the middle of `put` can leave the writer's thread asleep for good."""
    begun, finished = [], []

    def add_summary(writer, summary, step=None, walltime=None):
        begun.append(step)
        if step:
            signal.raise_signal(signal.SIGTERM)
        finished.append(step)

    monkeypatch.setattr(ppo.tensorboard.FileWriter, "add_summary", add_summary)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        ppo.train(small(ppo))
    assert begun[-1] > 0
    assert finished == begun


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_run_and_ends_it_with_a_failure(ppo, spawn, number):
    handler = signal.signal(number, signal.SIG_DFL)  # under nohup, the run would ignore SIGHUP too
    process = spawn(ppo.__file__, *SMALL, "--total-timesteps", "1e9", "--run-dir", "run")
    signal.signal(number, handler)
    wait_for(Path("run/checkpoint.pt").exists)
    wait_for(lambda: len(events("run").Scalars("charts/SPS")) > 3)
    process.send_signal(number)
    assert "Traceback" not in process.communicate(timeout=60)[0]
    assert process.returncode == 128 + number
    assert checkpoint("run")["global_step"] >= events("run").Scalars("charts/SPS")[-1].step


@pytest.mark.parametrize(
    ("late_reward", "error"),
    [(lambda: 1 / 0, "division"), (lambda: np.nan, "from the environment")],
)
def test_an_error_leaves_the_last_whole_iteration(ppo, small, late_reward, error):
    envs = toys(ppo, reward=lambda toy, actions: late_reward() if len(toy.actions) > 24 else 1.0)
    with pytest.raises(Exception, match=error):
        ppo.train(small(ppo, run_dir="run"), envs)
    assert checkpoint("run")["global_step"] == 384


def test_the_callback_gets_the_logged_numbers_and_ends_the_run(ppo, small):
    seen = []
    args = small(ppo, total_timesteps=1280, eval_episodes=2, eval_every=256, run_dir="run")
    summary = ppo.train(args, toys(ppo), lambda numbers: seen.append(numbers) or len(seen) == 3)
    assert (summary["global_step"], summary["eval_return_mean"]) == (384, 5)
    tags = {"global_step", *events("run").Tags()["scalars"]}
    assert seen[1].keys() == tags - {"final/episodic_return", "final/sampled_return"}
    assert {"time/env", "charts/episodic_return", "eval/episodic_return"} <= tags
