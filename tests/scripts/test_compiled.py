"""A compiled run does what an uncompiled one does. A graph break fails `fullgraph=True`."""

import pytest
import torch
from helpers import assert_same, both, checkpoint, curve, edited

DEFAULT_SIZES = {"num_envs": None, "num_steps": None, "num_minibatches": None, "bf16": True}


@both
@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_at_learning_rate_zero_every_compiled_ratio_is_one(ppo, small, cuda):
    sizes = DEFAULT_SIZES | {"total_timesteps": 8e4, "cuda": cuda}
    ppo.train(small(ppo, compile=True, learning_rate=0, run_dir="run", **sizes))
    assert max(curve("run", "losses/approx_kl")) < 1e-6
    assert set(curve("run", "losses/clipfrac")) == {0}


def test_other_numbers_compile_nothing_and_take_effect(ppo, small, monkeypatch):
    """The CPU draws the same samples either way, so the two runs differ only by rounding."""
    monkeypatch.setitem(ppo.CPU_OPTIONS, "cpp.an_option_that_torch_lacks", True)
    fixed = {"compile": True, "hidden_sizes": (8, 8)}
    numbers = {"gamma": 0.9, "gae_lambda": 0.5, "clip_coef": 0.01, "ent_coef": 0.3, "vf_coef": 2}
    numbers |= {"learning_rate": 0.02, "max_grad_norm": 0.1, "seed": 5, "total_timesteps": 256}
    ppo.train(small(ppo, run_dir="first", **fixed))
    with torch.compiler.set_stance("fail_on_recompile"):
        ppo.train(small(ppo, run_dir="other", **fixed | numbers))
        ppo.train(small(ppo, run_dir="again", **fixed))
    ppo.train(small(ppo, run_dir="eager", **fixed | numbers | {"compile": False}))
    assert_same(checkpoint("again")["agent"], checkpoint("first")["agent"])
    other, eager = (checkpoint(name)["agent"] for name in ["other", "eager"])
    torch.testing.assert_close(other, eager, atol=1e-3, rtol=1e-3)


def test_what_an_edit_changes_between_two_steps_reaches_the_compiled_one(ppo, small):
    """A coefficient changes at each epoch, and a plain attribute of the actor at one."""
    loop = "    for _ in range(args.update_epochs):\n"
    anneal = """\
    for epoch in range(args.update_epochs):
        args.ent_coef = epoch / 4
        networks.actor.sign = -1 if epoch == 2 else 1
"""
    flip = "total = policy_loss -", "total = actor.sign * policy_loss -"
    copy = edited(ppo, (loop, anneal), flip)
    rest = {"optimizer": "adam", "hidden_sizes": (4,), "learning_rate": 0.01}
    for script, name in [(copy, "compiled"), (copy, "eager"), (ppo, "unedited")]:
        script.train(small(script, run_dir=name, compile=name == "compiled", **rest))
    compiled, eager, unedited = (
        checkpoint(name)["agent"]["networks.actor.layers.0.weight"]
        for name in ["compiled", "eager", "unedited"]
    )
    assert (compiled - eager).abs().max() < 1e-3 < 0.02 < (unedited - eager).abs().max()


@pytest.mark.parametrize(
    ("start", "edit"),
    [
        ("torch.zeros(())", "actor.kept = 0.5 * actor.kept + entropy.detach().mean()"),
        ("0", "actor.kept += 1"),
    ],
    ids=["a tensor is replaced", "a number counts"],
)
def test_a_loss_that_keeps_state_in_python_is_refused(ppo, small, traced, start, edit):
    """A replay would run its kernels, but not its assignment."""
    term = "    total = policy_loss - args.ent_coef * entropy\n"
    made = "        self.actions = actions\n"
    copy = edited(
        ppo,
        (made, f"{made}        self.kept = {start}\n"),
        (term, f"{term}    {edit}\n    total = total * (1 + actor.kept)\n"),
    )
    with pytest.raises(copy.RunError, match="learn keeps state in Python.*--no-compile"):
        copy.train(small(copy, compile=True))
    assert copy.train(small(copy))["global_step"] == 512
