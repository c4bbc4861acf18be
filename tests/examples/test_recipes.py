"""The code in docs/recipes.md, run as it stands."""

import inspect
import re
import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch
from helpers import ROOT, assert_same, checkpoint, curve, edited, layers, python, refused
from toys import toys

import ppo_continuous
import ppo_discrete
import ppo_runner.continuous
import ppo_runner.discrete

SECTIONS = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")[1:]
APPLY = runpy.run_path(str(ROOT / "docs" / "examples" / "apply_recipe.py"))


def recipe(heading, language="python|diff"):
    (section,) = (text for text in SECTIONS if text.startswith(heading))
    return re.search(rf"```(?:{language})\n(.*?)```", section, re.DOTALL)[1]


@pytest.fixture
def cook(monkeypatch):
    for ppo in (ppo_discrete, ppo_continuous):
        monkeypatch.setattr(ppo, "mlp", ppo.mlp)  # puts it back afterwards

    def run(heading, ppo=None):
        code, names = recipe(heading), {}
        exec(re.sub(r"ppo_(discrete|continuous)", ppo.__name__, code) if ppo else code, names)
        return names

    return run


def test_stopping_at_a_score(cook):
    names = cook("Stop at a score")
    assert names["summary"]["global_step"] < 1e6 and names["summary"]["eval_episodes"] == 100
    assert curve("runs/solved", "eval/episodic_return")[-1] >= 475  # the saved policy's
    assert checkpoint("runs/solved")["global_step"] == names["summary"]["global_step"]


def test_numbered_checkpoints_and_a_curve(cook):
    early = cook("Numbered checkpoints")["early"]
    assert sorted(x.name for x in Path("runs/numbered").glob("step*")) == [
        "step_16384.pt",
        "step_32768.pt",
    ]
    shown = curve("runs/numbered", "mine/pushes_right")
    then = early.distribution([0, 0, 0.1, 0])["probabilities"][1].item()
    assert len(shown) == 5 and shown[1] == pytest.approx(then, abs=0.01) and shown[-1] > 0.55


def test_a_curriculum_opens_the_lock_that_chance_does_not(cook):
    names = cook("A curriculum")
    assert names["run"].summary["eval_return_mean"] == 1 and names["length"] == 10
    assert curve(names["run"].args.run_dir, "eval/episodic_return")[0] == 0  # on the longest lock
    assert ppo_runner.discrete.train(names["args"], names["locks"](10))["eval_return_mean"] == 0


def test_demonstrations_beat_a_start_from_nothing(cook):
    names = cook("Start from demonstrations")
    assert names["run"].summary["eval_return_mean"] > 475
    assert ppo_runner.discrete.train(names["args"])["eval_return_mean"] < 400


def test_a_sweep_prunes(cook, monkeypatch):
    def seeded_study(**options):
        study = create_study(**options)
        for rate in [3e-3, 2e-3, 0, 1e-3, 0, 0]:
            study.enqueue_trial({"learning_rate": rate or 1e-6})
        return study

    create_study = optuna.create_study
    monkeypatch.setattr(optuna, "create_study", seeded_study)
    study = cook("A sweep")["study"]
    assert study.best_value > 40 and "PRUNED" in [trial.state.name for trial in study.trials]


def test_settings_from_a_file(cook):
    assert cook("Settings from a file")["again"]["global_step"] == 24_576
    assert_same(checkpoint("runs/again")["agent"], checkpoint("runs/base")["agent"])


def edits_of(heading):
    """A diff's (old, new) texts, and how many lines it changes."""
    lines = recipe(heading, "diff").splitlines()
    return APPLY["edits_of"](heading), sum(line[0] in "+-" for line in lines)


def test_a_new_term_trains_compiled_and_has_its_flag_and_its_curve():
    ppo = ppo_discrete
    edits, lines = edits_of("A new term")
    first_part = Path(ppo.__file__).read_text().split("# ==== Part 2.")[0]
    assert lines <= 4 and all(old in first_part for old, _ in edits)
    copy = edited(ppo, *edits)
    flags = "--num-envs 64 --num-steps 8 --total-timesteps 4k --eval-episodes 0 --optimizer adam"
    for weight in ["0", "100"]:
        more = ["--learning-rate=3e-3", "--kl-coef", weight, "--run-dir", weight]
        copy.train(copy.parse(flags.split() + more))
    free, held = (sum(curve(weight, "losses/kl_penalty")) for weight in ["0", "100"])
    assert 0 < held < free / 3


def test_a_new_head_trains_compiled_from_a_run_that_lacks_it(small):
    edits, lines = edits_of("A new head")
    assert lines <= 15 and edited(ppo_discrete, *edits)
    ppo_continuous.train(small(ppo_continuous, run_dir="plain"))
    copy = edited(ppo_runner.continuous, *edits)
    rest = {"init_from": "plain", "optimizer": "adam", "total_timesteps": 128 * 20, "aux_coef": 1}
    copy.train(small(copy, run_dir="still", learning_rate=0, **rest))
    copy.train(small(copy, run_dir="moved", compile=True, **rest))
    plain, still, moved = (checkpoint(name)["agent"] for name in ["plain", "still", "moved"])
    assert_same(still["networks.actor.layers.0.weight"], plain["networks.actor.layers.0.weight"])
    assert (
        moved["networks.actor.aux_head.weight"] - still["networks.actor.aux_head.weight"]
    ).std() > 0.005
    assert curve("moved", "losses/aux_loss")[-1] < curve("still", "losses/aux_loss")[-1] / 3
    assert copy.load_agent("moved").networks.actor.aux_head.out_features == 3


def test_a_recipe_is_applied_to_a_new_file_or_refused():
    APPLY["main"](["a new TERM", ppo_discrete.__file__, "mine.py"])
    assert "kl_coef" in Path("mine.py").read_text()
    Path("empty.py").touch()
    for words, message in [
        (["A new term", ppo_discrete.__file__, "mine.py"], "mine.py exists"),
        (["A new", ppo_discrete.__file__, "other.py"], "no single recipe.*PPO-Lagrangian"),
        (["A new term", "empty.py", "other.py"], "edit it by hand"),
        (["A new term", "missing.py", "other.py"], "cannot use missing.py"),
    ]:
        with pytest.raises(SystemExit, match=message):
            APPLY["main"](words)
    assert not Path("other.py").exists()


def test_ppo_lagrangian_finds_the_constrained_optimum_compiled(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    edits, lines = edits_of("PPO-Lagrangian")
    assert lines <= 30 and edited(ppo_discrete, *edits)
    copy = edited(ppo_runner.continuous, *edits)
    flags = "--env-id untidy:Throttle-v0 --total-timesteps 5e5 --hidden-sizes 16 16 --run-dir run"
    summary = copy.train(
        copy.parse(
            [
                *flags.split(),
                "--ent-coef=0",
                "--fence-coef=0",
                "--cost-limit=4",
                "--best-limits",
                "cost",
                "4",
            ]
        )
    )
    assert summary["eval_sums"]["cost"] == pytest.approx(4, rel=0.1)
    assert summary["eval_return_mean"] == pytest.approx(5.16, rel=0.1)
    assert copy.train(copy.Args(evaluate="run/best"))["eval_sums"]["cost"] <= 4


def test_a_critic_that_classifies_learns_the_true_values_compiled(small):
    edits, lines = edits_of("HL-Gauss")
    assert lines <= 30 and edited(ppo_continuous, *edits)
    copy = edited(ppo_runner.discrete, *edits)
    rest = dict(gamma=0.9, total_timesteps=128 * 100, hidden_sizes=(16,), run_dir="run")
    copy.train(small(copy, compile=True, value_bins=31, **rest), toys(copy, terminates=True))
    agent = copy.load_agent("run")
    assert agent.networks.critic.head.out_features == 31
    right = [(1 - 0.9**left) / 0.1 for left in range(5, 0, -1)]
    assert agent.value([[t, 7] for t in range(5)]).tolist() == pytest.approx(right, abs=0.2)


def test_an_optimiser_of_torchs_trains_compiled_and_resumes(ppo):
    script = Path(ppo_discrete.__file__).read_text()
    APPLY["main"](["Any optimiser", ppo_discrete.__file__, "applied.py"])
    assert "torch.optim.RMSprop" in Path("applied.py").read_text()
    edits = APPLY["classes_of"]("Any optimiser", script)
    assert edits[0][0] == inspect.getsource(ppo_discrete.Optimizer).rstrip()
    copy = edited(ppo, *edits, *edits_of("Any optimiser")[0])
    copy.train(
        copy.Args(total_timesteps=163840, learning_rate=1e-3, eval_episodes=9, run_dir="run")
    )
    copy.train(copy.Args(total_timesteps=180224, resume="run", compile=False))
    state = checkpoint("run")["optimizer"]["_extra_state"]["state"][0]
    assert state["step"] == 22 * 8 * 4 and "square_avg" in state
    assert checkpoint("run/best")["best_return"] > 150


def test_plain_gymnasium(cook):
    assert -2000 < cook("Run a policy")["score"] < 0


@pytest.mark.parametrize(
    "ppo", ["ppo_discrete", "ppo_continuous", "discrete", "continuous"], indirect=True
)
def test_exports_give_the_same_actions(cook, ppo):
    names = cook("Export with", ppo)
    assert sorted(x.name for x in Path().glob("policy*")) == ["policy.onnx", "policy.pt2"]
    expected = names["agent"](names["obs"])
    assert len(expected.unique()) > 1
    torch.testing.assert_close(names["exported"], expected)
    np.testing.assert_allclose(names["from_onnx"], expected, atol=1e-5)


def test_a_dict_observation_exports_to_one_file(cook):
    names = cook("Export for a Dict")
    assert names["from_onnx"].tolist() == names["agent"](names["three"]).tolist()
    assert [x.name for x in Path().glob("policy*")] == ["policy.onnx"]


@pytest.mark.parametrize("ppo", ["ppo_continuous", "continuous"], indirect=True)
def test_another_network(cook, ppo):
    norm = cook("Change the network", ppo)["agent"].networks.actor.layers[1]
    assert isinstance(norm, torch.nn.LayerNorm) and (norm.weight != 1).any()


@layers
def test_an_encoder_for_a_dicts_image(cook, ppo):
    agent = cook("A convolution", ppo)["agent"]
    assert agent.task.fields[:2] == [(["direction"], [0, 4]), (["image"], [])]
    assert agent.networks.actor.layers.conv[0].weight.shape == (8, 3, 3, 3)


def test_mixed_actions_are_learnt_and_their_refusal_names_the_recipe(cook, small):
    names = cook("Dict, Tuple and mixed actions")
    assert names["summary"]["eval_return_mean"] > 0.8  # chance is below 0
    for ppo in (ppo_runner.discrete, ppo_runner.continuous):
        envs = lambda n, _: gym.vector.SyncVectorEnv([names["Cannon"]] * n)  # noqa: E731
        refused(ppo, small(ppo), "recipe for Dict and Tuple actions", envs)


def test_a_tensor_environment_is_learnt_and_its_observations_stay_tensors(cook, monkeypatch):
    def only_rewards_and_flags(x, **options):
        assert x.ndim <= 1, "an observation or an action went through NumPy"
        return numpy(x, **options)

    numpy = torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", only_rewards_and_flags)
    assert cook("An environment made of tensors")["summary"]["eval_return_mean"] > -1.5


def test_weights_and_biases():
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "PYTHONPATH": str(ROOT)}
    python("-c", recipe("Send the curves"), env=offline)
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"charts/SPS" in log.read_bytes() and b"0.995" in log.read_bytes()  # γ, as it was used
