"""The optimiser, the minibatches, the learning rate and the normalisers."""

import pytest
import torch
from helpers import assert_same, checkpoint, curve
from toys import toys


@pytest.mark.parametrize("bf16", [False, True])
def test_at_learning_rate_zero_every_ratio_is_one(ppo, small, bf16):
    ppo.train(small(ppo, learning_rate=0, adaptive_kl=0.02, bf16=bf16, run_dir="run"))
    assert max(curve("run", "losses/approx_kl")) < 1e-6
    assert set(curve("run", "losses/clipfrac")) == set(curve("run", "charts/learning_rate")) == {0}
    assert checkpoint("run")["agent"]["networks.obs_norm.mean"].abs().sum() > 0


def test_learning_equals_backward_clipping_and_torchs_adam(ppo, start):
    run = start(ppo, max_grad_norm=0.05, optimizer="adam")
    run.fill()
    weights = {k: w.clone().requires_grad_() for k, w in run.agent.networks.named_parameters()}
    reference = torch.optim.Adam(weights.values(), 1e-3, eps=1e-5)
    run.optimizer.learning_rate.fill_(1e-3)
    for rows in torch.randperm(144).view(4, -1):
        batch = ppo.Rollout(*[x.flatten(0, 1)[rows] for x in run.rollout])
        reference.zero_grad()
        (run.loss(weights, batch)[0] / batch.valid.sum()).backward()
        assert torch.nn.utils.clip_grad_norm_(weights.values(), 0.05) > 0.05
        reference.step()
        run.learn(rows)
    torch.testing.assert_close(dict(run.agent.networks.named_parameters()), weights)


def test_an_uneven_batch_uses_each_sample_once_an_epoch(ppo, start):
    run = start(ppo, toys(ppo, lengths=(99,)), num_minibatches=7, update_epochs=1)
    run.fill()
    seen = []
    ppo.update(run.rollout, lambda rows: seen.append(rows) or run.learn(rows), run.args)
    rows = torch.stack(seen).flatten()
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
    assert start(ppo, num_steps=steps, num_minibatches=chosen).args.num_minibatches == used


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
    factor = 1.0
    for _ in range(20):
        factor = ppo.steer(factor, 0.0, 0.02, rate)
    assert rate * factor == pytest.approx(highest)


def test_a_clipped_value_gains_nothing_beyond_the_range(ppo, start):
    run = start(ppo, toys(ppo), clip_vloss=True)
    run.fill()
    batch = run.rollout.flat()
    batch = batch._replace(value=batch.value - 1, target=batch.value)  # V has moved 1, onto y
    _, (metrics, _) = run.loss({}, batch)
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
    networks, valid = agent.networks, torch.ones(50, dtype=torch.bool)
    networks.critic_head.weight.zero_()  # as it is made
    networks.rescale_values(torch.randn(50) + 3, valid)
    torch.testing.assert_close(agent.value(obs), networks.value_norm.mean.expand(50))  # at first
    networks.critic_head.weight.normal_(std=0.1)
    before = agent.value(obs)
    networks.rescale_values(30 * torch.randn(50) - 100, valid)
    assert networks.value_norm.std > 10
    torch.testing.assert_close(agent.value(obs), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shared", [False, True])
def test_only_a_shared_encoder_gets_the_critics_gradient_from_the_first_step(ppo, small, shared):
    pixels = "Pong-v5" if ppo.SCRIPT == "ppo_discrete" else "CarRacing-v3"
    _, saved = ppo.prepare(small(ppo, **{"env_id": pixels} if shared else {}), None)
    networks = ppo.restore_agent(saved).networks
    networks.rescale_values(torch.randn(50), torch.ones(50, dtype=torch.bool))
    obs = torch.rand(2, networks.obs_size) * 255
    gradient = torch.func.grad(lambda obs: networks(obs)[1].sum())(obs)
    assert gradient.any() == shared


@pytest.mark.parametrize("shape", [(8, 32), (32, 8), (2, 64)])
def test_orthogonalising_keeps_the_directions_and_evens_their_lengths(ppo, shape):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    lengths = u.T @ ppo.orthogonalise(u * torch.logspace(0, -2, min(shape)) @ v) @ v.T
    torch.testing.assert_close(lengths, lengths.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < lengths.diag().min() < lengths.diag().max() < 1.25
    assert not ppo.orthogonalise(torch.zeros(shape)).any()


@pytest.mark.parametrize("name", ["actor.2.weight", "encoder.layers.2.weight"])
def test_muon_moves_a_matrix_as_torchs_does_and_a_convolution_as_its_filters(ppo, start, name):
    pixels = "Pong-v5" if ppo.SCRIPT == "ppo_discrete" else "CarRacing-v3"
    run = start(ppo, num_envs=1, **{"env_id": pixels} if "encoder" in name else {})
    weight = run.networks.get_parameter(name)
    before, theirs = weight.flatten(1).clone(), weight.flatten(1).clone()
    options = {"weight_decay": 0, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    reference = torch.optim.Muon([theirs], 0.01, **options)
    run.optimizer.learning_rate.fill_(0.01)
    for _ in range(3):
        gradients = {w: torch.randn_like(w) for w in run.networks.parameters()}
        run.optimizer.step(torch.cat([g.flatten() for g in gradients.values()]))
        theirs.grad = gradients[weight].flatten(1)
        reference.step()
    ours = weight.flatten(1)
    assert (ours - theirs).norm() < 0.05 * (ours - before).norm()  # torch's is in bfloat16


def test_products_stay_float32_without_bf16(ppo, start):
    start(ppo, optimizer="adam")
    x, y = torch.randn(2, 256, 256)
    assert (x @ y - x.double() @ y.double()).abs().max() < 1e-3


def test_the_same_seed_gives_the_same_weights_with_or_without_evaluation(ppo, small):
    for name, changes in {"a": {}, "b": {"eval_episodes": 2}, "c": {"seed": 2}}.items():
        ppo.train(small(ppo, run_dir=name, **changes))
    a, b, c = (checkpoint(name)["agent"] for name in "abc")
    assert_same(a, b)
    assert not torch.equal(a["networks.actor_head.weight"], c["networks.actor_head.weight"])
