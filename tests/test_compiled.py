"""The compiled steps, at the default sizes and precision. A graph break fails `fullgraph=True`."""

import copy
from functools import partial

import pytest
import torch
from helpers import assert_same, checkpoint

DEFAULT_SIZES = {"num_envs": None, "num_steps": None, "num_minibatches": None, "bf16": True}


@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_the_compiled_steps(ppo, start, cuda):
    """One test for many cases, since each compilation takes half a minute."""
    run = start(ppo, compile=True, cuda=cuda, **DEFAULT_SIZES)
    networks, optimizer, rollout, eager_learn = run.networks, run.optimizer, run.rollout, run.learn
    compiled = [ppo.Compiled(f, fullgraph=True, dynamic=False) for f in (ppo.act, ppo.learn)]
    run.act, run.learn = (ppo.CudaGraph(f) if cuda else f for f in run.bind(*compiled))
    tolerance = 0.03 if networks.bf16 or cuda else 1e-3  # a fused kernel rounds less often

    for rate in [1e-3, 5e-4, 0.0]:
        optimizer.learning_rate.fill_(rate)
        run.fill()
        networks.rescale_values(rollout.target, rollout.valid)
        losses, _ = run.update()
        ppo.review(networks, rollout)
    assert losses.approx_kl < 1e-6 and losses.clipfrac == 0  # at rate 0
    assert all(f.kernels for f in compiled)  # they have gone around torch's checks

    # Acting draws new samples each time, from the newest weights, into the rows that it is given.
    (first,), (second,) = run.collector.rows[:2]
    obs = rollout.obs[3].clone()
    assert not torch.equal(run.act(first, obs).clone(), run.act(second, obs))
    assert torch.equal(rollout.obs[0], obs) and torch.equal(rollout.obs[1], obs)
    policy, value = networks(obs)
    assert (rollout.log_prob[1] - policy.log_prob(rollout.action[1])).abs().mean() < tolerance
    assert (networks.value_norm(rollout.value[1]) - value).abs().mean() < tolerance

    # A step equals the eager one, and its size follows the learning rate.
    run.fill()
    state, changes = copy.deepcopy([networks.state_dict(), optimizer.state_dict()]), []
    flat = partial(torch.nn.utils.parameters_to_vector, optimizer.weights)
    rows = torch.randperm(rollout.valid.numel(), device=run.device)[:1024]
    for step, rate in [(eager_learn, 1e-3), (run.learn, 1e-3), (run.learn, 2e-3)]:
        networks.load_state_dict(state[0])
        optimizer.load_state_dict(state[1])
        optimizer.learning_rate.fill_(rate)
        weights = flat()
        step(rows)
        changes.append((flat() - weights) / rate)
    assert (changes[1] - changes[0]).norm() < 5 * tolerance * changes[0].norm()
    assert (changes[2] - changes[1]).norm() < 1e-2 * changes[1].norm()


def test_other_numbers_compile_nothing_and_take_effect(ppo, small, monkeypatch):
    monkeypatch.setitem(ppo.CPU_OPTIONS, "cpp.an_option_that_torch_lacks", True)
    fixed = {"compile": True, "optimizer": "adam", "hidden_sizes": (8,)}
    numbers = {"gamma": 0.9, "gae_lambda": 0.5, "clip_coef": 0.01, "ent_coef": 0.3, "vf_coef": 2}
    numbers |= {"learning_rate": 0.02, "max_grad_norm": 0.1, "seed": 5, "total_timesteps": 256}
    ppo.train(small(ppo, run_dir="first", **fixed))
    with torch.compiler.set_stance("fail_on_recompile"):
        ppo.train(small(ppo, run_dir="other", **fixed | numbers))
        ppo.train(small(ppo, run_dir="again", **fixed))
    ppo.train(small(ppo, run_dir="eager", **fixed | numbers | {"compile": False}))
    assert_same(checkpoint("again")["agent"], checkpoint("first")["agent"])
    torch.testing.assert_close(
        *(checkpoint(r)["agent"] for r in ["other", "eager"]), atol=1e-3, rtol=1e-3
    )
