"""The code in docs/recipes.md, run as it stands."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, python

import ppo_continuous
import ppo_discrete

SECTIONS = (ROOT / "docs" / "recipes.md").read_text().split("\n## ")[1:]


def recipe(heading):
    (section,) = (text for text in SECTIONS if text.startswith(heading))
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


@pytest.fixture
def cook(monkeypatch):
    for ppo in (ppo_discrete, ppo_continuous):
        monkeypatch.setattr(ppo, "mlp", ppo.mlp)  # puts it back afterwards

    def run(heading, ppo=None):
        code, names = recipe(heading), {}
        exec(re.sub(r"ppo_(discrete|continuous)", ppo.SCRIPT, code) if ppo else code, names)
        return names

    return run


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
