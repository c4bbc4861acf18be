"""The three objectives, against values worked out by hand and against the true return."""

import itertools
import math

import pytest
import torch
from helpers import both
from rig import Rig

ALGORITHMS = ["actor_critic", "importance_sampling", "ppo"]


@pytest.mark.parametrize(
    ("advantage", "ratio", "value", "slope"),  # slope: d value / d log π, which is ω·A or 0
    [
        (2.0, 0.5, 1.0, 1.0),
        (2.0, 1.1, 2.2, 2.2),
        (2.0, 1.5, 2.4, 0.0),
        (-2.0, 0.5, -1.6, 0.0),
        (-2.0, 1.1, -2.2, -2.2),
        (-2.0, 1.5, -3.0, -3.0),
    ],
)
def test_the_six_regions_of_the_clipped_objective(ppo, advantage, ratio, value, slope):
    log_prob = torch.tensor(math.log(ratio) - 1, requires_grad=True)
    args = ppo.Args(clip_coef=0.2)
    result = ppo.objective(log_prob, (log_prob + 1).exp(), torch.tensor(advantage), args)
    result.backward()
    assert result.item() == pytest.approx(value)
    assert log_prob.grad.item() == pytest.approx(slope)


@both
def test_the_algorithms_share_their_gradient_at_ratio_one(ppo):
    run = Rig(ppo).fill()
    gradients = []
    for run.args.algorithm in ALGORITHMS:
        total, _ = run.loss(run.batch())
        gradients.append(torch.autograd.grad(total.sum(), run.networks.actor.head.weight)[0])
    assert gradients[0].abs().max() > 0.1
    torch.testing.assert_close(gradients[1:], gradients[:-1], rtol=1e-4, atol=1e-4)


def trajectories(ppo, theta):
    """Every 3-step path of a 2-state MDP: log π of each step, probability of the moves, return.

    The discrete policy has 2 actions. The Gaussian one is summed over a grid, which is exact to
    rounding for smooth rewards. A larger action makes state 1 likelier.
    """
    discrete = ppo.SCRIPT == "ppo_discrete"
    grid = torch.arange(2) if discrete else torch.arange(-7, 7.1, 0.5, dtype=torch.float64)
    actions, width = torch.cartesian_prod(grid, grid, grid), 1.0 if discrete else 0.5
    paths = []
    for later_states in itertools.product([0, 1], repeat=2):
        states = torch.tensor([0, *later_states]).expand_as(actions)
        out = theta[states.flatten()]
        policy = ppo.Policy(*[out] if discrete else [out[:, :1], out[:, 1:] / 4, None])
        to_one = 0.5 + 0.4 * torch.sin(actions[:, :2].double() - 0.5)
        moves = to_one.where(states[:, 1:] == 1, 1 - to_one).prod(1) * width**3
        returns = (torch.cos(actions.double() + states) + 2 * states).sum(1)
        taken = actions.flatten() if discrete else actions.reshape(-1, 1)
        paths.append((policy.log_prob(taken).view(-1, 3), moves, returns))
    return [torch.cat(column) for column in zip(*paths, strict=True)]


OLD = torch.tensor([[0.3, -0.2], [-0.5, 0.4]], dtype=torch.float64)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@both
def test_at_ratio_one_the_gradient_is_that_of_the_true_return(ppo, algorithm):
    theta = OLD.clone().requires_grad_()
    log_prob, moves, returns = trajectories(ppo, theta)
    probability = log_prob.sum(1).exp() * moves
    assert probability.sum().item() == pytest.approx(1)
    (true,) = torch.autograd.grad(probability @ returns, theta, retain_graph=True)
    ratio, advantage = (log_prob - log_prob.detach()).exp(), returns[:, None] - 1.7
    surrogate = ppo.objective(log_prob, ratio, advantage, ppo.Args(algorithm=algorithm)).sum(1)
    (estimate,) = torch.autograd.grad(probability.detach() @ surrogate, theta)
    assert true.abs().max() > 0.05
    torch.testing.assert_close(estimate, true, rtol=1e-5, atol=1e-5)


@both
def test_the_product_of_ratios_gives_the_new_policys_return(ppo):
    old, moves, returns = trajectories(ppo, OLD)
    new = trajectories(ppo, OLD.flip(0))[0]
    ratio, args = (new - old).exp().prod(1), ppo.Args(algorithm="importance_sampling")
    weighted = (old.sum(1).exp() * moves) @ ppo.objective(new.sum(1), ratio, returns, args)
    true = (new.sum(1).exp() * moves) @ returns
    assert abs(true - (old.sum(1).exp() * moves) @ returns) > 0.1
    assert weighted.item() == pytest.approx(true.item())


@both
def test_samples_and_entropy_follow_the_distribution(ppo):
    out = torch.tensor([[0.5, -1.0, 0.0]]).expand(40_000, 3)
    if ppo.SCRIPT == "ppo_discrete":
        policy = ppo.Policy(out)
        reference = torch.distributions.Categorical(logits=out[:, None])
    else:
        policy = ppo.Policy(out, out[0], bounds=None)
        reference = torch.distributions.Normal(out, out.exp())
    action = policy.sample()
    torch.testing.assert_close(
        policy.log_prob(action), reference.log_prob(action.view(40_000, -1)).sum(1)
    )
    torch.testing.assert_close(policy.entropy(), reference.entropy().sum(1))
    assert abs(policy.log_prob(action).mean() + policy.entropy()[0]) < 0.02


@both
@pytest.mark.parametrize("valid_rows", [0, 1])
def test_a_minibatch_with_almost_no_valid_rows_stays_finite(ppo, valid_rows):
    run = Rig(ppo).fill()
    run.rollout.valid.view(-1)[valid_rows:] = False
    run.advantages()
    assert all(x.isfinite().all() for x in [*run.update().values(), *run.networks.parameters()])


def test_a_term_has_one_number_for_each_sample_or_one_for_all(ppo, monkeypatch):
    def add(term):
        def critic_loss(*arguments):
            total, logged = usual(*arguments)
            return ppo.Loss(total + term(total), logged | {"mine": term(total).squeeze()})

        monkeypatch.setattr(ppo, "critic_loss", critic_loss)
        return Rig(ppo).fill().update()["losses/mine"]

    usual = ppo.critic_loss
    assert add(lambda total: torch.tensor(3.0)) == 3
    with pytest.raises(RuntimeError, match="expand"):  # a column would broadcast to a square
        add(lambda total: total[:, None])
