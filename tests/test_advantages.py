import pytest
import torch
from rig import Rig
from toys import toys


@pytest.mark.parametrize("length", [1, 2, 7, 16, 33])
def test_advantages_equal_a_plain_sum_within_each_episode(ppo, length):
    run = Rig(ppo, num_steps=length, gamma=0.9, gae_lambda=0.8, norm_adv=False)
    rollout, done = run.rollout, torch.rand(length + 1, 16) < 0.25
    rollout.reward.normal_()
    rollout.value.normal_()
    rollout.valid[0] = torch.rand(16) < 0.8
    for t in range(1, length):
        rollout.valid[t] = ~(done[t - 1] & rollout.valid[t - 1])
    rollout.terminated.copy_(done & rollout.valid & (torch.rand(done.shape) < 0.5))
    run.advantages()

    expected = torch.zeros_like(rollout.advantage)
    for first, env in rollout.valid.nonzero().tolist():
        for t in range(first, length):
            following = 0 if rollout.terminated[t, env] else rollout.value[t + 1, env]
            delta = rollout.reward[t, env] + 0.9 * following - rollout.value[t, env]
            expected[first, env] += (0.9 * 0.8) ** (t - first) * delta
            if done[t, env]:
                break
    torch.testing.assert_close(rollout.advantage, expected)
    torch.testing.assert_close(rollout.target, expected + rollout.value)


def test_advantages_are_normalised_over_valid_rows_alone(ppo):
    run = Rig(ppo)
    run.rollout.valid[:-1] = torch.rand(8, 16) < 0.5
    run.rollout.reward.normal_(5, 3).masked_fill_(~run.rollout.valid, float("nan"))
    run.advantages()
    advantage = run.rollout.advantage[run.rollout.valid]
    assert advantage.mean().item() == pytest.approx(0, abs=1e-5)
    assert advantage.std(correction=0).item() == pytest.approx(1)


@pytest.mark.parametrize("terminates", [False, True])
def test_levelling_takes_a_common_error_out_of_the_critic_and_its_values(ppo, terminates):
    run = Rig(ppo, num_steps=4000)
    rollout, networks = run.rollout, run.networks
    networks.value_norm.std.fill_(3)
    rollout.valid[:-1] = torch.rand(4000, 16) < 0.9
    rollout.terminated[:-1:10] = terminates
    # A reward of 2 is worth 20 for ever, and 2 / 0.19 if every tenth step ends the task.
    rollout.reward.fill_(2).masked_fill_(~rollout.valid, float("nan"))
    rollout.value.fill_(-5)
    before = networks.value_norm.undo(torch.ones(1))
    ppo.level_values(networks, rollout, run.args)
    assert rollout.value.unique().item() == pytest.approx(2 / 0.19 if terminates else 20, rel=0.01)
    torch.testing.assert_close(
        networks.value_norm.undo(torch.ones(1)), before + rollout.value[0, 0] + 5
    )


def test_levelling_stays_small_where_a_batch_cannot_tell_the_level(ppo):
    """With no discount and no episode's end, every level fits the batch equally well."""
    run = Rig(ppo)
    run.rollout.valid[0] = True
    run.rollout.reward.fill_(1)
    ppo.level_values(run.networks, run.rollout, ppo.Args(gamma=1.0))
    assert 0 < run.rollout.value.max() < 2


def test_levelling_leaves_a_hopeful_critic_alone(ppo):
    run = Rig(ppo)
    run.rollout.valid[:-1] = True
    run.rollout.reward.fill_(-1)
    ppo.level_values(run.networks, run.rollout, run.args)
    assert not run.rollout.value.any() and not run.networks.value_norm.mean.any()


@pytest.mark.parametrize("level", [False, True])
def test_a_levelled_run_learns_the_worth_of_a_steady_reward_in_a_few_batches(ppo, small, level):
    steady = toys(ppo, lengths=(9999,), reward=lambda toy, actions: 1 + 0 * toy.t)
    sizes = {"num_envs": 16, "num_steps": 8, "num_minibatches": 1, "total_timesteps": 20 * 128}
    args = small(ppo, level_values=level, gamma=0.99, gae_lambda=0, learning_rate=0, **sizes)
    ppo.train(args, steady)
    value = ppo.load_agent(args.run_dir).value(steady(1, 0).reset()[0]).item()
    assert 85 < value < 100 if level else value < 2  # it is worth 1 / (1 − γ)


def test_a_shifted_normaliser_equals_one_that_was_shown_shifted_rows(ppo):
    x, valid = torch.randn(50, 1).double() + 3, torch.ones(50, dtype=torch.bool)
    shifted, shown = ppo.Normaliser(1), ppo.Normaliser(1)
    shifted.update(x, valid)
    shifted.shift(torch.tensor(1000.0))
    shown.update(x + 1000, valid)
    torch.testing.assert_close(shifted.state_dict(), shown.state_dict())
