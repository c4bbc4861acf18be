"""A script and the runner do the same, and the runner follows an edited copy of a script."""

import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    SMALL,
    assert_same,
    both,
    checkpoint,
    command,
    curve,
    edited,
    python,
    refused,
    script_of,
)
from toys import Toy, toys

import ppo_continuous
import ppo_discrete
import ppo_runner.continuous
import ppo_runner.discrete

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.parametrize(
    ("ppo", "changes"),
    [
        ("discrete", {}),
        ("continuous", {}),
        ("discrete", {"env_id": "Taxi-v3"}),
        ("discrete", {"env_id": "camera_envs:Cameras-v0", "env_kwargs": {"lone": True}}),
        ("discrete", {"compile": True}),
    ],
    indirect=["ppo"],
)
def test_one_seed_gives_the_same_weights_and_scores_in_both(ppo, small, traced, changes):
    ours, theirs = (
        layer.train(small(layer, eval_episodes=2, total_timesteps=256, run_dir=name, **changes))
        for name, layer in [("runner", ppo), ("script", script_of(ppo))]
    )
    assert_same(checkpoint("runner")["agent"], checkpoint("script")["agent"])
    assert ours["eval_return_mean"] == theirs["eval_return_mean"]


@both
def test_each_layer_resumes_the_others_run(ppo, small):
    script = script_of(ppo)
    for name, layers in {"mixed": [script, ppo, script, ppo], "runner": [ppo] * 4}.items():
        layers[0].train(small(layers[0], run_dir=name, total_timesteps=128, eval_episodes=1))
        for batches, layer in enumerate(layers[1:], 2):
            layer.train(layer.Args(resume=name, total_timesteps=128 * batches))
    for key in "agent", "optimizer":
        assert_same(checkpoint("mixed")[key], checkpoint("runner")[key])


@pytest.mark.parametrize("feature", ["log_info", "eval_envs"])
def test_a_script_does_not_go_on_without_a_feature_that_the_run_used(ppo, small, feature):
    if feature == "log_info":
        ppo.train(small(ppo, run_dir="run", log_info=("elapsed_step",)))
    else:
        ppo.train(small(ppo, run_dir="run"), eval_envs=lambda n, _: gym.make_vec("CartPole-v1", n))
        refused(ppo, ppo.Args(resume="run", total_timesteps=640), "call train with eval_envs")
    args = ppo_discrete.Args(resume="run", total_timesteps=640)
    refused(ppo_discrete, args, f"used {feature}, which needs the runner")


def test_the_runner_takes_a_scripts_own_args(ppo, small):
    ppo.train(small(ppo_discrete, clip_coef=0.1, gamma=0.5, run_dir="run"))
    args = ppo_discrete.Args(resume="run", clip_coef=0.2, total_timesteps=640)
    used = ppo.train(args)["args"]
    assert (used["clip_coef"], used["gamma"], used["capture_video"]) == (0.2, 0.5, False)


def test_settings_and_an_agent_can_be_pickled(ppo, small, trained):
    assert pickle.loads(pickle.dumps(small(ppo, run_dir="x"))) == small(ppo, run_dir="x")
    agent, obs = trained(ppo), torch.randn(5, 4)
    assert_same(pickle.loads(pickle.dumps(agent)).value(obs), agent.value(obs))


# ---- Runs that were saved in format 4 ------------------------------------------------------------

PLAIN = ["ppo_discrete_format_4_image"]
RICH = [f"ppo_discrete_format_4_{x}" for x in ["two_images", "mask", "privileged", "from_1"]]
RICH.append("ppo_continuous_format_4_from_2")


def first_observations(ppo, run):
    args = checkpoint(run)["args"]
    task = ppo.Args(env_id=args["env_id"], env_kwargs=args["env_kwargs"])
    obs, info = ppo.build_envs(task, 4, 0).reset(**{"seed": 0} if ":" in task.env_id else {})
    return dict(observation=obs, action_mask=info["action_mask"]) if "action_mask" in info else obs


@pytest.mark.parametrize("name", PLAIN + RICH)
def test_the_runner_acts_scores_and_resumes_as_format_4_did(name):
    ppo = ppo_runner.discrete if "discrete" in name else ppo_runner.continuous
    shutil.copytree(FIXTURES / name, "run")
    right = json.loads(Path("run/expected.json").read_text())
    agent, obs = ppo.load_agent("run"), first_observations(ppo, "run")
    actions = agent(obs)
    found = dict(actions=actions, values=agent.value(obs), log_probs=agent.log_prob(obs, actions))
    torch.testing.assert_close(found, {key: torch.tensor(right[key]) for key in found})
    score = ppo.train(ppo.Args(evaluate="run"))["eval_return_mean"]
    assert score == pytest.approx(right["score"], rel=1e-4)

    before = checkpoint("run")
    ppo.train(ppo.Args(resume="run", total_timesteps=before["global_step"] + 1))
    after = checkpoint("run")
    more = before["args"]["update_epochs"] * before["args"]["num_minibatches"]
    steps = [saved["optimizer"]["averages.actor.steps"] for saved in (before, after)]
    assert steps[0] + more == steps[1] and after["split_above"] == before["split_above"]
    changed = {key for key, value in before["args"].items() if after["args"][key] != value}
    assert changed == {"total_timesteps", "run_dir"}


@pytest.mark.parametrize("name", ["ppo_discrete_format_4", "ppo_continuous_format_4", *PLAIN])
def test_a_script_opens_and_resumes_a_plain_run_of_format_4(name):
    script = ppo_discrete if "discrete" in name else ppo_continuous
    shutil.copytree(FIXTURES / name, "run")
    right = json.loads(Path("run/expected.json").read_text())
    obs = right.get("observations") or first_observations(script, "run")
    torch.testing.assert_close(script.load_agent("run")(obs), torch.tensor(right["actions"]))
    step = checkpoint("run")["global_step"]
    assert script.train(script.Args(resume="run", total_timesteps=step + 1))["global_step"] > step


OLDER = [f"ppo_discrete_format_{x}" for x in (1, 2, 3)] + ["recurrent_continuous_format_3"]


@pytest.mark.parametrize("name", [*RICH, *OLDER, "recurrent_continuous_format_4"])
def test_a_script_names_the_runner_for_any_other_saved_run(name):
    script = ppo_discrete if "discrete" in name else ppo_continuous
    runner = script.SCRIPT.replace("_", "-")
    with pytest.raises(script.RunError, match=runner):
        script.load_agent(FIXTURES / name)
    refused(script, script.Args(resume=FIXTURES / name, run_dir="run", total_timesteps=1e4), runner)


# ---- Edited copies -------------------------------------------------------------------------------


class Masked(Toy):
    """Allows only the actions 1 and 2, and costs 3 a step."""

    def reset(self, **options):
        obs, _ = super().reset(**options)
        self.info = {"action_mask": np.tile([0, 1, 1], (self.num_envs, 1))}
        return obs, self.info

    def step(self, actions):
        assert (actions > 0).all()
        return *super().step(actions)[:4], self.info | {"cost": np.full(self.num_envs, 3.0)}


def masked(num_envs, seed):
    return Masked(num_envs, gym.spaces.Discrete(3))


LOGGED = '    logged = {"policy_loss": policy_loss, "entropy": entropy}'
CLIP = "    clip_coef: float = 0.2"
TARGET = "    target: Tensor  # what V(s) should have been\n"
OUTCOME = "continues=~terminated, valid=valid)"
EDITS = {
    "Args and a loss": (
        [
            (CLIP, f"    my_coef: float = 7.0\n{CLIP}"),
            (LOGGED, f"{LOGGED} | {{'mine': args.my_coef}}"),
        ],
        lambda: curve("run", "losses/mine") == [7] * 4,
    ),
    "Rollout and the environments": (
        [
            (TARGET, f"{TARGET}    cost: Tensor\n"),
            (OUTCOME, f"cost=info['cost'], {OUTCOME}"),
            (LOGGED, f"{LOGGED} | {{'cost': batch.cost}}"),
        ],
        lambda: curve("run", "losses/cost") == [3] * 4,
    ),
    "the rewards": (
        [("reward = np.array(reward)", "reward = 5 * np.array(reward)")],
        lambda: curve("run", "charts/reward_per_step") == [5] * 4,
    ),
    "a network": (
        [("outputs)), Activation()]", "outputs)), nn.LayerNorm(outputs), Activation()]")],
        lambda: (checkpoint("run")["agent"]["networks.critic.layers.1.weight"] != 1).any(),
    ),
    "the policy": (
        [("logits.log_softmax(dim=1)", "(logits + 99 * torch.arange(3)).log_softmax(dim=1)")],
        lambda: max(curve("run", "losses/entropy")) < 1e-6,  # unedited, it is near log 2
    ),
    "the defaults": (
        [("minibatch=1024, update_epochs=4", "minibatch=1024, update_epochs=3")],
        lambda: checkpoint("run")["optimizer"]["averages.actor.steps"] == 4 * 3 * 2,
    ),
}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_takes_effect_under_the_runner_and_a_mask(ppo, small, traced, kind, compile):
    edits, took_effect = EDITS[kind]
    copy = edited(ppo, *edits)
    copy.train(small(copy, run_dir="run", compile=compile, eval_episodes=1), masked)
    assert took_effect()


def test_the_command_runs_a_copy_with_its_flags_and_says_which_file(ppo):
    edited(ppo, *EDITS["Args and a loss"][0])
    Path("mine.py").rename("ppo_discrete_of_mine.py")
    script = ["--script", "ppo_discrete_of_mine.py"]
    assert "--my-coef" in python(*command(ppo), *script, "--help").stdout
    flags = [*SMALL, "--total-timesteps=128", "--eval-episodes=0", "--run-dir=run"]
    printed = python(*command(ppo), *flags, *script, "--my-coef=2").stdout
    assert f"running {Path(script[1]).resolve()}" in printed and curve("run", "losses/mine") == [2]


def test_a_resume_does_not_forget_that_a_copy_trained_the_run(ppo, small):
    copy = edited(ppo, ("total = policy_loss -", "total = 2 * policy_loss -"))
    copy.train(small(copy, run_dir="run"))
    refused(
        ppo, ppo.Args(resume="run", total_timesteps=640), "by mine.py: give that file to --script"
    )
    assert copy.train(copy.Args(resume="run", total_timesteps=640))["global_step"] == 640


def test_a_file_that_is_edited_again_is_loaded_again(ppo):
    for value in 0.25, 0.35:
        edited(ppo, (CLIP, f"    clip_coef: float = {value}"))
        assert ppo_runner.load("mine.py").Args().clip_coef == value


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "takes one file"),
        (["nowhere.py"], "there is no Python file"),
        (["other.py"], "no copy of"),
    ],
)
def test_what_is_no_script_is_refused_in_a_line(ppo, monkeypatch, words, message):
    Path("other.py").write_text("SCRIPT = 'ppo_discrete'")
    monkeypatch.setattr("sys.argv", ["ppo-discrete", "--script", *words])
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        ppo.main()


def test_a_name_that_is_assigned_to_reaches_the_script_or_raises(ppo, trained):
    usual = ppo_discrete.mlp
    with mock.patch.object(ppo, "mlp", lambda *sizes: usual(*sizes).append(torch.nn.ReLU())):
        assert isinstance(trained(ppo, toys(ppo)).networks.actor.layers[-1], torch.nn.ReLU)
    assert ppo_discrete.mlp is ppo.mlp is usual
    with pytest.raises(AttributeError, match="has no ACTIVATION"):
        ppo.ACTIVATION = torch.nn.ReLU


@both
def test_the_runner_has_every_documented_name(ppo):
    names = "Args RunError build_envs load_agent parse recall train training"
    assert ppo.__all__ == names.split() and callable(ppo.tune_process)
