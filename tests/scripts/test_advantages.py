import pytest
import torch
from rig import Rig


@pytest.mark.parametrize("length", [1, 2, 7, 16, 33])
def test_advantages_equal_a_plain_sum_within_each_episode(ppo, length):
    run = Rig(ppo, num_steps=length, gamma=0.9, gae_lambda=0.8, norm_adv=False)
    rollout, done = run.rollout, torch.rand(length + 1, 16) < 0.25
    rollout.reward.normal_()
    rollout.value.normal_()
    rollout.valid[0] = torch.rand(16) < 0.8
    for t in range(1, length):
        rollout.valid[t] = ~(done[t - 1] & rollout.valid[t - 1])
    terminated = done & rollout.valid & (torch.rand(done.shape) < 0.5)
    rollout.continues.copy_(~terminated)
    run.advantages()

    expected = torch.zeros_like(rollout.advantage)
    for first, env in rollout.valid.nonzero().tolist():
        for t in range(first, length):
            following = 0 if terminated[t, env] else rollout.value[t + 1, env]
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


def test_a_step_after_which_the_opponent_moves_counts_its_future_against_us(ppo):
    """We move twice, then the opponent moves and wins."""
    run = Rig(ppo, num_envs=1, num_steps=3, gamma=0.9, gae_lambda=0.5, norm_adv=False)
    rollout = run.rollout
    rollout.valid[:3] = True
    rollout.continues[2] = 0
    rollout.reward[2] = 1
    rollout.continues[1] = -1
    rollout.value[:3, 0] = torch.tensor([0.1, 0.2, 0.6])
    run.advantages()
    last = 1 - 0.6
    middle = -0.9 * 0.6 - 0.2 - 0.45 * last
    first = 0.9 * 0.2 - 0.1 + 0.45 * middle
    assert rollout.advantage[:3, 0].tolist() == pytest.approx([first, middle, last])
