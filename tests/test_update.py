"""The optimiser, the minibatches, the learning rate and the normalisers."""

import pytest
import torch
from helpers import assert_same, checkpoint, curve, fill, steps
from toys import toys


@pytest.mark.parametrize("bf16", [False, True])
def test_at_learning_rate_zero_every_ratio_is_one(ppo, small, bf16):
    ppo.train(small(ppo, learning_rate=0, adaptive_kl=0.02, bf16=bf16, run_dir="run"))
    assert max(curve("run", "losses/approx_kl")) < 1e-6
    assert set(curve("run", "losses/clipfrac")) == set(curve("run", "charts/learning_rate")) == {0}
    assert checkpoint("run")["agent"]["networks.obs_norm.mean"].abs().sum() > 0


def test_learning_equals_backward_clipping_and_torchs_adam(ppo, start):
    run = start(ppo, max_grad_norm=0.05)
    act, advantages, learn = steps(run, ppo)
    fill(run, ppo, act, advantages)
    weights = {k: w.clone().requires_grad_() for k, w in run.agent.networks.named_parameters()}
    reference = torch.optim.Adam(weights.values(), 1e-3, eps=1e-5)
    run.optimizer.learning_rate.fill_(1e-3)
    for rows in torch.randperm(144).view(4, -1):
        batch = ppo.Rollout(*[x.flatten(0, 1)[rows] for x in run.rollout])
        reference.zero_grad()
        (ppo.loss(weights, run.agent, batch, run.args)[0] / batch.valid.sum()).backward()
        assert torch.nn.utils.clip_grad_norm_(weights.values(), 0.05) > 0.05
        reference.step()
        learn(rows)
    torch.testing.assert_close(dict(run.agent.networks.named_parameters()), weights)


def test_an_uneven_batch_uses_each_sample_once_an_epoch(ppo, start):
    run = start(ppo, toys(ppo, lengths=(99,)), num_minibatches=7, update_epochs=1)
    act, advantages, learn = steps(run, ppo)
    fill(run, ppo, act, advantages)
    ppo.update(run.rollout, run.order, learn, run.args)
    rows = run.order.flatten()
    assert sorted(rows[run.rollout.valid.flatten()[rows]].tolist()) == list(range(128))
    assert run.optimizer.steps == 7


@pytest.mark.parametrize(
    ("changes", "epochs"),
    [({"target_kl": 1e-9}, 1), ({"target_kl": 1e9}, 3), ({"algorithm": "actor_critic"}, 1)],
)
def test_how_many_epochs_an_update_takes(ppo, small, changes, epochs):
    ppo.train(small(ppo, update_epochs=3, run_dir="run", **changes))
    assert checkpoint("run")["optimizer"]["steps"] == 4 * epochs * 2


@pytest.mark.parametrize(
    ("steps", "chosen", "used"), [(128, None, 2), (8192, None, 32), (8, 64, 64)]
)
def test_a_large_batch_gets_larger_minibatches_not_more(ppo, start, steps, chosen, used):
    assert len(start(ppo, num_steps=steps, num_minibatches=chosen).order) == used


def test_a_chosen_rate_anneals_linearly_or_stays(ppo, small):
    ppo.train(small(ppo, learning_rate=0.004, run_dir="down"))
    ppo.train(small(ppo, learning_rate=0.004, anneal_lr=False, run_dir="flat"))
    assert curve("down", "charts/learning_rate") == pytest.approx([0.004, 0.003, 0.002, 0.001])
    assert curve("flat", "charts/learning_rate") == pytest.approx([0.004] * 4)


@pytest.mark.parametrize(("goal", "direction"), [(10.0, 1), (1e-9, -1)])
def test_the_kl_steers_the_rate(ppo, small, goal, direction):
    ppo.train(small(ppo, learning_rate=1e-3, adaptive_kl=goal, anneal_lr=False, run_dir="run"))
    first, second, *_ = curve("run", "charts/learning_rate")
    assert direction * (second - first) > 1e-4


@pytest.mark.parametrize(
    ("rate", "discrete", "continuous"), [(1e-4, 1e-3, 1e-3), (2e-3, 0.01, 3e-3), (0.02, 0.02, 0.02)]
)
def test_the_steered_rate_has_a_ceiling(ppo, rate, discrete, continuous):
    highest = discrete if ppo.SCRIPT == "ppo_discrete" else continuous
    factor, args = 1.0, ppo.Args(learning_rate=rate, adaptive_kl=0.02)
    for _ in range(20):
        factor = ppo.steer(factor, 0.0, 1.0, args)
    assert rate * factor == pytest.approx(highest)


def test_a_clipped_value_gains_nothing_beyond_the_range(ppo, start):
    run = start(ppo, toys(ppo), clip_vloss=True)
    fill(run, ppo, *steps(run, ppo)[:2])
    batch = ppo.Rollout(*[x.flatten(0, 1) for x in run.rollout])
    batch = batch._replace(value=batch.value - 1, target=batch.value)  # V has moved 1, onto y
    _, (metrics, _) = ppo.loss({}, run.agent, batch, run.args)
    assert metrics[1] / batch.valid.sum() == pytest.approx(0.5 * 0.8**2)


def test_a_normaliser_holds_the_moments_of_the_valid_rows(ppo):
    x, valid = 1000 + torch.randn(3, 5000, 2), torch.rand(3, 5000) < 0.7
    normaliser = ppo.Normaliser(2)
    normaliser.update(x[:1], valid[:1])
    normaliser.update(x[1:], valid[1:])
    torch.testing.assert_close(normaliser.mean, x[valid].mean(0))
    torch.testing.assert_close(normaliser.std, x[valid].std(0, correction=0))


def test_a_feature_that_never_changes_is_normalised_to_zero(ppo, small):
    ppo.train(small(ppo, run_dir="run"), toys(ppo))
    assert ppo.load_agent("run").networks.obs_norm(torch.tensor([3.0, 7.0]))[1] == 0


def test_moving_the_value_normaliser_leaves_the_values_alone(ppo, start):
    agent, obs = start(ppo, toys(ppo)).agent, torch.randn(50, 2)
    agent.networks.obs_norm.update = lambda *_: None
    before = agent.value(obs)
    agent.update_normalisers(obs, 30 * torch.randn(50) - 100, torch.ones(50, dtype=torch.bool))
    assert agent.value_norm.std > 10
    torch.testing.assert_close(agent.value(obs), before, atol=1e-4, rtol=0)


def test_the_same_seed_gives_the_same_weights_with_or_without_evaluation(ppo, small):
    for name, changes in {"a": {}, "b": {"eval_episodes": 2}, "c": {"seed": 2}}.items():
        ppo.train(small(ppo, run_dir=name, **changes))
    a, b, c = (checkpoint(name)["agent"] for name in "abc")
    assert_same(a, b)
    assert not torch.equal(a["networks.actor_head.weight"], c["networks.actor_head.weight"])
