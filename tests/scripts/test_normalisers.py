"""The normalisers shrug off what is untidy, and still learn from what is rare."""

import pytest
import torch
from rig import Rig
from toys import toys


def shown(ppo, batches):
    normaliser = ppo.Normaliser(batches[0].shape[1])
    for x in batches:
        normaliser.update(x, torch.ones(len(x), dtype=torch.bool))
    return normaliser


def test_it_holds_the_moments_of_the_valid_rows(ppo):
    x, valid = 1000 + torch.randn(5, 5000, 2), torch.rand(5, 5000) < 0.7
    normaliser = ppo.Normaliser(2)
    for batch, counted in zip(x.where(valid[..., None], torch.nan), valid, strict=True):
        normaliser.update(batch, counted)
    assert normaliser.mean.tolist() == pytest.approx([1000] * 2, abs=0.05)
    assert normaliser.std.tolist() == pytest.approx([1] * 2, rel=0.03)


def test_a_batch_without_a_valid_row_changes_nothing(ppo):
    normaliser = shown(ppo, 5 + torch.randn(3, 100, 1))
    before = [x.clone() for x in normaliser.buffers()]
    normaliser.update(torch.zeros(9, 1), torch.zeros(9, dtype=torch.bool))
    torch.testing.assert_close([*normaliser.buffers()], before)


@pytest.mark.parametrize("when", [0, 1, 2, 15])
@pytest.mark.parametrize("size", [1e3, 1e6, -1e30])
def test_an_outlier_in_any_batch_is_shrugged_off(ppo, when, size):
    x = torch.randn(20, 2048, 1)
    x[when, 0] = size
    normaliser = shown(ppo, x)
    assert abs(normaliser.mean) < 0.1 and 0.9 < normaliser.std < 1.4


def test_it_follows_a_scale_that_grows(ppo):
    x = torch.randn(60, 2048, 1)
    x[10:] *= 1000
    assert 700 < shown(ppo, x).std < 1000


def test_batches_that_lie_close_together_as_after_a_resume_do_not_shrink_the_scale(ppo):
    x = torch.randn(60, 2048, 1)
    x[55:] /= 1000
    assert shown(ppo, x).std > 0.9


def test_all_batches_but_the_first_weigh_the_same(ppo):
    """Statistics that favour the latest batches would keep moving π while its rate anneals."""
    x = torch.randn(200, 256, 1) * torch.linspace(3, 1, 200).view(-1, 1, 1)
    normaliser = shown(ppo, x)
    torch.testing.assert_close(normaliser.std, x[1:].std((0, 1), correction=0))
    torch.testing.assert_close(normaliser.mean, x[1:].mean((0, 1)))


def test_a_clock_that_all_environments_share_keeps_its_whole_range(ppo):
    clock = (torch.arange(3000.0) % 1000).view(-1, 8, 1)
    normaliser = shown(ppo, clock)
    assert normaliser(torch.tensor([[0.0], [999.0]])).abs().max() < 5


def test_an_input_that_never_moved_is_ignored_until_it_does(ppo):
    still = torch.tensor([0.0, 7.0]).expand(5, 100, 2)
    assert not shown(ppo, still)(torch.tensor([1e-7, 8.0])).any()
    moved = shown(ppo, [*still, still[0] + torch.randn(100, 2)])
    assert (moved(torch.tensor([1.0, 8.0])) > 1).all()


def test_a_rare_category_stays_visible_and_its_noise_does_not(ppo):
    x = torch.zeros(600, 1000, 1)
    x[3, 0] = 1
    normaliser = shown(ppo, x)
    assert normaliser(torch.ones(1)) > 10 and abs(normaliser(torch.tensor([1e-7]))) < 0.01


def test_a_run_gives_a_constant_feature_the_value_zero(ppo, small):
    ppo.train(small(ppo, run_dir="run"), toys(ppo))
    assert ppo.load_agent("run").networks.obs_norm(torch.tensor([3.0, 7.1]))[1] == 0


@torch.no_grad()
def test_moving_the_value_normaliser_leaves_the_values_alone(ppo):
    def values_after(targets):
        run.rollout.target.copy_(targets)
        networks.critic.rescale(networks.value_norm, run.rollout)
        return networks.value_norm.undo(networks(obs)[1])

    run, obs = Rig(ppo).fill(), torch.randn(50, 2)
    networks = run.networks
    networks.critic.head.weight.zero_()  # as it is made
    first = values_after(torch.randn(9, 16) + 3)
    torch.testing.assert_close(first, networks.value_norm.mean.expand(50))
    networks.critic.head.weight.normal_(std=0.1)
    before = networks.value_norm.undo(networks(obs)[1])
    after = values_after(30 * torch.randn(9, 16) - 100)
    assert networks.value_norm.std > 10
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)
