"""The code in docs/recipes.md, run as it stands."""

import re
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch
from helpers import ROOT, checkpoint, python

import ppo_continuous
import ppo_discrete

SECTIONS = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")[1:]


def recipe(heading):
    (section,) = (text for text in SECTIONS if text.startswith(heading))
    return re.search(r"```(?:python|diff)\n(.*?)```", section, re.DOTALL)[1]


@pytest.fixture
def cook(monkeypatch):
    for ppo in (ppo_discrete, ppo_continuous):
        monkeypatch.setattr(ppo, "mlp", ppo.mlp)  # puts it back afterwards

    def run(heading, ppo=None):
        code, names = recipe(heading), {}
        exec(re.sub(r"ppo_(discrete|continuous)", ppo.SCRIPT, code) if ppo else code, names)
        return names

    return run


def test_stopping_at_a_score(cook):
    names = cook("Stop at a score")
    assert names["summary"]["global_step"] < 1e6 and names["summary"]["eval_episodes"] == 100
    assert checkpoint("runs/solved/best")["best_return"] >= 475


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


def train_a_copy(text, *flags):
    Path("mine.py").write_text(text)
    python("mine.py", "--optimizer=adam", "--eval-episodes=20", *flags)


def test_an_optimiser_of_torchs_trains_compiled_and_resumes():
    text = Path(ppo_discrete.__file__).read_text().replace("fullgraph=True", "fullgraph=False")
    old = text[text.index("class Optimizer(") : text.index("def learn(")]
    text = text.replace(old, recipe("Any optimiser"))
    train_a_copy(text, "--total-timesteps=163840", "--learning-rate=1e-3", "--run-dir=run")
    train_a_copy(text, "--total-timesteps=245760", "--resume=run", "--no-compile")
    state = checkpoint("run")["optimizer"]["_extra_state"]["state"][0]
    assert state["step"] == 30 * 8 * ppo_discrete.Args().update_epochs and "square_avg" in state
    assert checkpoint("run/best")["best_return"] > 150


def test_an_auxiliary_loss_trains_compiled_and_has_its_effect():
    plain = text = Path(ppo_continuous.__file__).read_text()
    for hunk in recipe("An auxiliary loss").split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != mark) for mark in "+-")
        assert text.count(old) == 1
        text = text.replace(old, new)
    train_a_copy(text, "--total-timesteps=2e5", "--run-dir=smooth")
    train_a_copy(plain, "--total-timesteps=2e5", "--run-dir=plain", "--no-compile")
    obs = torch.randn(1000, 3)
    smooth, rough = (ppo_continuous.load_agent(name) for name in ["smooth", "plain"])
    assert (smooth(obs + 0.1) - smooth(obs)).std() < (rough(obs + 0.1) - rough(obs)).std() / 2


def test_plain_gymnasium(cook):
    assert -2000 < cook("Run a policy")["score"] < 0


def test_exports_give_the_same_actions(cook, ppo):
    names = cook("Export", ppo)
    expected = names["agent"](names["obs"])
    assert len(expected.unique()) > 1
    torch.testing.assert_close(names["exported"], expected)
    np.testing.assert_allclose(names["from_onnx"], expected, atol=1e-5)


def test_another_network(cook, ppo):
    norm = cook("Change the network", ppo)["agent"].networks.actor[1]
    assert isinstance(norm, torch.nn.LayerNorm) and (norm.weight != 1).any()


def test_an_encoder_for_a_dicts_image(cook):
    agent = cook("A convolution")["agent"]
    assert agent.task.fields[:2] == [(["direction"], [0, 4]), (["image"], [])]
    assert agent.networks.actor.conv[0].weight.shape == (8, 3, 3, 3)


def test_a_tensor_environment_is_learnt_without_numpy(cook, monkeypatch):
    monkeypatch.setattr(ppo_continuous.Report, "write", lambda *_: None)  # TensorBoard needs it
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    assert cook("An environment made of tensors")["summary"]["eval_return_mean"] > -1.5


def test_weights_and_biases():
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "PYTHONPATH": str(ROOT)}
    python("-c", recipe("Send the curves"), env=offline)
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"charts/SPS" in log.read_bytes()
