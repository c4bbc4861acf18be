"""The optimiser, the minibatches, the learning rate and the normalisers."""

import copy

import pytest
import torch
from helpers import assert_same, both, checkpoint, curve
from rig import Rig, encoder, new_networks
from toys import toys


@pytest.mark.parametrize("bf16", [False, True])
@both
def test_at_learning_rate_zero_every_ratio_is_one(ppo, small, bf16):
    ppo.train(small(ppo, learning_rate=0, adaptive_kl=0.02, bf16=bf16, run_dir="run"))
    assert max(curve("run", "losses/approx_kl")) < 1e-6
    assert set(curve("run", "losses/clipfrac")) == set(curve("run", "charts/learning_rate")) == {0}
    assert checkpoint("run")["agent"]["networks.obs_norm.mean"].abs().sum() > 0


@both
def test_learning_equals_backward_clipping_and_torchs_adam(ppo):
    run = Rig(ppo, max_grad_norm=0.05, optimizer="adam").fill()
    theirs = copy.deepcopy(run.networks)
    reference = torch.optim.Adam(theirs.parameters(), 1e-3, eps=1e-5)
    table = run.rollout.flat()
    for rows in torch.randperm(144).view(4, -1):
        batch = ppo.Rollout(*[x[rows[table.valid[rows]]] for x in table])
        reference.zero_grad()
        ppo.loss(theirs, batch, run.args)[0].mean().backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.05) > 0.05
        reference.step()
        run.learn(rows)
    torch.testing.assert_close(run.networks.state_dict(), theirs.state_dict())


def test_a_frozen_weight_and_one_that_the_loss_does_not_reach_stay(ppo):
    networks = new_networks(ppo)
    networks.idle = torch.nn.Linear(3, 3)
    networks.actor[0].requires_grad_(False)
    before = copy.deepcopy(networks.state_dict())
    Rig(ppo, networks=networks).fill().update()
    same = {name for name, x in networks.named_parameters() if torch.equal(x, before[name])}
    assert same == {"idle.weight", "idle.bias", "actor.0.weight", "actor.0.bias"}


def test_an_uneven_batch_uses_each_sample_once_an_epoch(ppo, monkeypatch):
    run = Rig(ppo, {"lengths": (99,)}, num_minibatches=7, update_epochs=1).fill()
    run.rollout.reward.view(-1).copy_(torch.arange(9 * 16))  # names each sample
    seen, loss = [], ppo.loss
    monkeypatch.setattr(ppo, "loss", lambda *x: seen.append(x[1].reward[x[1].valid]) or loss(*x))
    run.update()
    assert sorted(torch.cat(seen).tolist()) == list(range(128)) and run.optimizer.steps == 7


@pytest.mark.parametrize(("target_kl", "epochs"), [(1e-9, 1), (1e9, 3)])
def test_how_many_epochs_an_update_takes(ppo, small, target_kl, epochs):
    ppo.train(small(ppo, update_epochs=3, run_dir="run", target_kl=target_kl))
    assert checkpoint("run")["optimizer"]["steps"] == 4 * epochs * 2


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


@torch.no_grad()
def test_moving_the_value_normaliser_leaves_the_values_alone(ppo):
    def values_after(targets):
        run.rollout.target.copy_(targets)
        ppo.update_value_normaliser(networks, run.rollout)
        return networks.value_norm.undo(networks(obs)[1])

    run, obs = Rig(ppo).fill(), torch.randn(50, 2)
    networks = run.networks
    networks.critic_head.weight.zero_()  # as it is made
    first = values_after(torch.randn(9, 16) + 3)
    torch.testing.assert_close(first, networks.value_norm.mean.expand(50))
    networks.critic_head.weight.normal_(std=0.1)
    before = networks.value_norm.undo(networks(obs)[1])
    after = values_after(30 * torch.randn(9, 16) - 100)
    assert networks.value_norm.std > 10
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shared", [False, True])
def test_only_a_shared_encoder_gets_the_critics_gradient_from_the_first_step(ppo, shared):
    networks = ppo.ActorCritic(2, ppo.Actions([3]), (8,), [encoder(ppo, 36, 36)] * shared)
    obs = torch.rand(2, 2 + 36 * 36 * shared, requires_grad=True)
    assert torch.autograd.grad(networks(obs)[1].sum(), obs)[0].any() == shared


@pytest.mark.parametrize("shape", [(8, 32), (32, 8), (2, 64)])
def test_orthogonalising_keeps_the_directions_and_evens_their_lengths(ppo, shape):
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    lengths = u.T @ ppo.orthogonalise([u * torch.logspace(0, -2, min(shape)) @ v])[0] @ v.T
    torch.testing.assert_close(lengths, lengths.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < lengths.diag().min() < lengths.diag().max() < 1.25
    assert not ppo.orthogonalise([torch.zeros(shape)])[0].any()


def test_a_matrix_is_orthogonalised_alike_in_any_batch_and_nearly_so_in_bfloat16(ppo):
    matrices = [torch.randn(shape) for shape in [(64, 4), (2, 64), (64, 64), (96, 200), (30, 7)]]
    alone = [ppo.orthogonalise([x])[0] for x in matrices]
    torch.testing.assert_close(ppo.orthogonalise(matrices), alone, atol=1e-4, rtol=0)
    for coarse, fine in zip(ppo.orthogonalise(matrices, bf16=True), alone, strict=True):
        assert coarse.dtype == torch.float32 and (coarse - fine).norm() < 0.1 * fine.norm()


@torch.no_grad()
def test_muon_moves_each_matrix_as_torchs_does_and_a_convolution_as_its_filters(ppo):
    shapes = [(64, 4), (64, 64), (64, 4), (2, 64), (64, 64), (16, 3, 3, 3), (64, 128)]
    ours = torch.nn.ParameterList([torch.zeros(shape) for shape in shapes])
    theirs = [torch.zeros(shape).flatten(1) for shape in shapes]
    options = {"weight_decay": 0, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    reference = torch.optim.Muon(theirs, 0.01, **options)
    optimizer = ppo.Optimizer(ours, muon=True)
    optimizer.learning_rate.fill_(0.01)
    for _ in range(3):
        for scale, weight in enumerate(theirs):
            weight.grad = torch.randn_like(weight) * 3**scale
        optimizer.step(torch.cat([weight.grad.flatten() for weight in theirs]))
        reference.step()
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine.flatten(1) - other).norm() < 0.05 * other.norm()  # torch's is in bfloat16


@torch.no_grad()
@pytest.mark.parametrize(("blocks", "rows"), [(True, 128), (False, 300)])
def test_muon_moves_a_very_large_matrix_as_blocks_of_rows(ppo, blocks, rows):
    gradient = torch.randn(300, 3500)
    optimizer = ppo.Optimizer(torch.nn.ParameterList([torch.zeros_like(gradient)]), muon=True)
    optimizer.blocks = blocks
    optimizer.learning_rate.fill_(1)
    optimizer.step(gradient.flatten())
    right = torch.cat([ppo.orthogonalise([x])[0] for x in gradient.split(rows)])
    torch.testing.assert_close(optimizer.weights[0], -0.2 * 3500**0.5 * right, atol=1e-3, rtol=0)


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
    assert not torch.equal(a["networks.actor_head.weight"], c["networks.actor_head.weight"])


@pytest.mark.parametrize(
    ("toy", "given", "pauses"),
    [
        ({}, {}, True),
        ({}, {"learning_rate": 1e-3}, False),
        ({"lengths": (1000,)}, {}, False),
        ({"reward": lambda toy, _: 0.0}, {}, False),
        ({"reward": lambda toy, _: -1.0}, {}, False),
        ({"reward": lambda toy, _: 1 + toy.t % 2 / 100}, {}, False),
    ],
    ids=["flawless", "a given rate", "never lost", "no reward", "a penalty", "rewards differ"],
)
def test_nothing_moves_the_policy_while_it_plays_flawlessly(ppo, small, toy, given, pauses):
    """Episodes are lost in the first and the fifth batch, and between them none ends."""

    def run(batches):
        args = small(ppo, total_timesteps=128 * batches, anneal_lr=False, **given)
        saved = checkpoint(ppo.train(args, make_envs)["args"]["run_dir"])["agent"]
        return [x for name, x in saved.items() if "actor" in name or "obs_norm" in name]

    def lengthen(toy, actions):
        toy.lengths = toy.lengths + 24 * ((toy.t == 0) & (toy.lengths == 4))
        return reward(toy, actions)

    reward = toy.get("reward", lambda toy, _: 1.0)
    make_envs = toys(ppo, terminates=True, lengths=toy.get("lengths", (4,)), reward=lengthen)
    first, third, fifth = run(1), run(3), run(5)
    assert all(map(torch.equal, first, third)) == pauses
    assert not any(map(torch.equal, third, fifth))


@pytest.mark.parametrize(("first_length", "pauses"), [(4, True), (1000, False)])
@pytest.mark.parametrize("start", ["resume", "init_from"])
def test_a_saved_agent_remembers_whether_it_has_lost(ppo, small, start, first_length, pauses):
    def lasting(steps):
        return toys(ppo, terminates=True, lengths=(steps,), reward=lambda toy, _: 1.0)

    ppo.train(small(ppo, total_timesteps=128, run_dir="first"), lasting(first_length))
    ppo.train(small(ppo, run_dir="second", **{start: "first"}), lasting(1000))
    heads = [checkpoint(x)["agent"]["networks.actor_head.weight"] for x in ["first", "second"]]
    assert torch.equal(*heads) == pauses


def test_a_task_that_ever_paid_a_bonus_learns_from_the_batches_without_one(ppo, small):
    """Its episodes run in step, so early actions never share a batch with the bonus they earn."""

    def head(batches):
        args = small(ppo, total_timesteps=128 * batches, anneal_lr=False)
        ppo.train(args, make_envs)
        return checkpoint(args.run_dir)["agent"]["networks.actor_head.weight"]

    make_envs = toys(ppo, terminates=True, lengths=(30,), reward=lambda toy, _: 1.0 + (toy.t > 26))
    assert not torch.equal(head(4), head(6))
