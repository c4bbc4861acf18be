"""The optimiser, the minibatches and the learning rate."""

import copy
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same, both, checkpoint, curve, edited
from rig import IMAGE, VECTOR, Rig, new_networks


@pytest.mark.parametrize("bf16", [False, True])
@both
def test_at_learning_rate_zero_every_ratio_is_one(ppo, small, bf16):
    ppo.train(small(ppo, learning_rate=0, adaptive_kl=0.02, bf16=bf16, run_dir="run"))
    assert max(curve("run", "losses/approx_kl")) < 1e-6
    assert set(curve("run", "losses/clipfrac")) == set(curve("run", "charts/learning_rate")) == {0}
    assert checkpoint("run")["agent"]["networks.obs_norm.mean"].abs().sum() > 0


@both
def test_learning_equals_backward_a_clip_for_each_network_and_torchs_adam(ppo):
    run = Rig(ppo, max_grad_norm=0.05, optimizer="adam").fill()
    theirs = copy.deepcopy(run.networks)
    reference = torch.optim.Adam(theirs.parameters(), 1e-3, eps=1e-5)
    table = run.rollout.flat()
    for rows in torch.randperm(144).view(4, -1):
        batch = ppo.Rollout(*[x[rows[table.valid[rows]]] for x in table])
        reference.zero_grad()
        run.loss(batch, theirs)[0].mean().backward()
        for network in (theirs.actor, theirs.critic):
            assert torch.nn.utils.clip_grad_norm_(network.parameters(), 0.05) > 0.05
        reference.step()
        run.learn(rows)
    torch.testing.assert_close(run.networks.state_dict(), theirs.state_dict())


def test_a_frozen_weight_and_one_that_the_loss_does_not_reach_stay(ppo):
    networks = new_networks(ppo)
    networks.idle = torch.nn.Linear(3, 3)
    networks.actor.layers[0].requires_grad_(False)
    before = copy.deepcopy(networks.state_dict())
    Rig(ppo, networks=networks).fill().update()
    same = {name for name, x in networks.named_parameters() if torch.equal(x, before[name])}
    assert same == {"idle.weight", "idle.bias", "actor.layers.0.weight", "actor.layers.0.bias"}


def test_an_uneven_batch_uses_each_sample_once_an_epoch(ppo, monkeypatch):
    run = Rig(ppo, {"lengths": (99,)}, num_minibatches=7, update_epochs=1).fill()
    run.rollout.reward.view(-1).copy_(torch.arange(9 * 16))  # names each sample
    seen, loss = [], ppo.critic_loss
    note = lambda *x: seen.append(x[2].reward[x[2].valid]) or loss(*x)  # noqa: E731
    monkeypatch.setattr(ppo, "critic_loss", note)
    run.update()
    assert sorted(torch.cat(seen).tolist()) == list(range(128)) and run.steps == 7


@pytest.mark.parametrize(("target_kl", "epochs"), [(1e-9, 1), (1e9, 3)])
def test_how_many_epochs_an_update_takes(ppo, small, target_kl, epochs):
    ppo.train(small(ppo, update_epochs=3, run_dir="run", target_kl=target_kl))
    assert checkpoint("run")["optimizer"]["averages.actor.steps"] == 4 * epochs * 2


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


@both
@pytest.mark.parametrize(
    ("rate", "discrete", "continuous"), [(1e-4, 1e-3, 1e-3), (2e-3, 0.01, 3e-3), (0.02, 0.02, 0.02)]
)
def test_the_steered_rate_has_a_ceiling(ppo, small, rate, discrete, continuous):
    rest = {"anneal_lr": False, "total_timesteps": 128 * 8, "update_epochs": 1, "run_dir": "run"}
    ppo.train(small(ppo, learning_rate=rate, adaptive_kl=1e6, **rest))
    highest = discrete if ppo.SCRIPT == "ppo_discrete" else continuous
    assert curve("run", "charts/learning_rate")[-1] == pytest.approx(highest)


def test_a_clipped_value_gains_nothing_beyond_the_range(ppo):
    run = Rig(ppo, clip_vloss=True).fill()
    batch = run.batch()
    _, logged = run.loss(batch._replace(value=batch.value - 1, target=batch.value))  # V has moved 1
    assert logged["value_loss"].tolist() == pytest.approx([0.5 * 0.8**2] * len(batch.obs))


@pytest.mark.parametrize("shared", [False, True])
def test_only_a_shared_encoder_gets_the_critics_gradient_from_the_first_step(ppo, shared):
    networks = new_networks(ppo, IMAGE if shared else VECTOR, spread_values=False)
    obs = torch.rand(2, networks.task.obs_size, requires_grad=True)
    assert torch.autograd.grad(networks(obs)[1].sum(), obs)[0].any() == shared


def orthogonalised(ppo, matrices, iterations=3, **options):
    """Muon's steps, without the factor that gives them the size of Adam's."""
    return [x / (0.2 * max(x.shape) ** 0.5) for x in ppo.muon_step(matrices, iterations, **options)]


@pytest.mark.parametrize("shape", [(8, 32), (32, 8), (2, 64)])
@pytest.mark.parametrize("iterations", [3, 5])
def test_orthogonalising_keeps_the_directions_and_evens_their_lengths(ppo, shape, iterations):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    uneven = u * torch.logspace(0, -1.9, min(shape)) @ v
    lengths = u.T @ orthogonalised(ppo, [uneven], iterations)[0] @ v.T
    torch.testing.assert_close(lengths, lengths.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < lengths.diag().min() < lengths.diag().max() < 1.3
    assert not orthogonalised(ppo, [torch.zeros(shape)])[0].any()


def test_a_matrix_is_orthogonalised_alike_in_any_batch_and_nearly_so_in_bfloat16(ppo):
    matrices = [torch.randn(shape) for shape in [(64, 4), (2, 64), (64, 64), (96, 200), (30, 7)]]
    alone = [orthogonalised(ppo, [x])[0] for x in matrices]
    torch.testing.assert_close(orthogonalised(ppo, matrices), alone, atol=1e-4, rtol=0)
    for coarse, fine in zip(orthogonalised(ppo, matrices, bf16=True), alone, strict=True):
        assert coarse.dtype == torch.float32 and (coarse - fine).norm() < 0.1 * fine.norm()


def holding(weights):
    """Networks that are no more than these weights, all the actor's."""
    networks = torch.nn.Module()
    networks.actor = torch.nn.ParameterList(weights)
    networks.critic = torch.nn.Module()
    networks.bf16 = False
    networks.value_norm = SimpleNamespace(mean=torch.zeros(1))
    return networks


@torch.no_grad()
def test_muon_moves_each_matrix_as_torchs_does_and_a_convolution_as_its_filters(ppo):
    shapes = [(64, 4), (64, 64), (64, 4), (2, 64), (64, 64), (16, 3, 3, 3), (64, 128)]
    ours = holding([torch.zeros(shape) for shape in shapes])
    theirs = [torch.zeros(shape).flatten(1) for shape in shapes]
    options = {"weight_decay": 0, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    reference = torch.optim.Muon(theirs, 0.01, **options)
    optimizer = ppo.Optimizer(ours, ppo.Args())
    optimizer.newton_schulz_steps = 5
    optimizer.learning_rate.fill_(0.01)
    for _ in range(3):
        for scale, weight in enumerate(theirs):
            weight.grad = torch.randn_like(weight) * 3**scale
        optimizer.step({"actor": torch.cat([weight.grad.flatten() for weight in theirs])})
        reference.step()
    for mine, other in zip(ours.actor, theirs, strict=True):
        assert (mine.flatten(1) - other).norm() < 0.05 * other.norm()  # torch's is in bfloat16


@torch.no_grad()
@pytest.mark.parametrize(("split_above", "rows"), [(2**20, 128), (float("inf"), 300)])
def test_muon_moves_a_very_large_matrix_as_blocks_of_rows(ppo, split_above, rows):
    gradient = torch.randn(300, 3500)
    optimizer = ppo.Optimizer(holding([torch.zeros_like(gradient)]), ppo.Args())
    optimizer.split_above = split_above
    optimizer.learning_rate.fill_(1)
    optimizer.step({"actor": gradient.flatten()})
    right = torch.cat([orthogonalised(ppo, [x])[0] for x in gradient.split(rows)])
    (weight,) = optimizer.weights["actor"]
    torch.testing.assert_close(weight, -0.2 * 3500**0.5 * right, atol=1e-3, rtol=0)


@pytest.mark.parametrize("compiling", [False, True])
@pytest.mark.parametrize("sizes", [(3, 64), (64, 64), (64, 2), (3, 1)])
def test_each_form_of_a_layer_is_torchs_linear(ppo, monkeypatch, sizes, compiling):
    monkeypatch.setattr(torch.compiler, "is_dynamo_compiling", lambda: compiling)
    ours = ppo.Linear(*sizes)
    x = torch.randn(5, 7, sizes[0])
    outputs = [ours(x), torch.nn.Linear.forward(ours, x)]
    torch.testing.assert_close(*outputs)
    gradients = [torch.autograd.grad(y.square().mean(), ours.parameters()) for y in outputs]
    torch.testing.assert_close(*gradients)


def test_products_stay_float32_without_bf16(ppo, small):
    x, y = torch.randn(2, 256, 256)
    errors = []
    note = lambda _: errors.append((x @ y - x.double() @ y.double()).abs().max())  # noqa: E731
    ppo.train(small(ppo, optimizer="adam"), on_iteration=note)
    assert max(errors) < 1e-3


def test_the_same_seed_gives_the_same_weights_with_or_without_evaluation(ppo, small):
    for name, changes in {"a": {}, "b": {"eval_episodes": 2}, "c": {"seed": 2}}.items():
        ppo.train(small(ppo, run_dir=name, **changes))
    a, b, c = (checkpoint(name)["agent"] for name in "abc")
    assert_same(a, b)
    assert not torch.equal(a["networks.actor.head.weight"], c["networks.actor.head.weight"])


def test_the_compiled_form_of_tanh_has_its_value_and_its_slope(ppo, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_dynamo_compiling", lambda: True)
    x = torch.linspace(-20, 20, 4001, requires_grad=True)
    outputs = [ppo.Activation()(x), x.tanh()]
    assert 0 < (outputs[0] - outputs[1]).abs().max() < 1e-5
    slopes = [torch.autograd.grad(y.sum(), x) for y in outputs]
    torch.testing.assert_close(*slopes, atol=2e-5, rtol=0)


def test_training_does_not_depend_on_the_other_logged_numbers(ppo, small):
    silent = edited(
        ppo,
        ('{"policy_loss": policy_loss, "entropy": entropy}', "{}"),
        ('logged["clipfrac"] =', "_ ="),
        ('logged["old_approx_kl"] =', "_ ="),
        ('{"value_loss": value_loss}', "{}"),
    )
    for script, name in [(ppo, "usual"), (silent, "silent")]:
        script.train(small(script, run_dir=name, target_kl=1e-3))
    assert_same(checkpoint("silent")["agent"], checkpoint("usual")["agent"])
