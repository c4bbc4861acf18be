"""Time limits, terminations and the filler step."""

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from helpers import assert_same, checkpoint, curve
from toys import Toy, action_space_for, toys

import ppo_runner.continuous as ppo_continuous

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 4.095)])
def test_the_value_of_a_reward_of_one_for_five_steps(ppo, small, mode, terminates, value):
    args = small(ppo, gamma=0.9, total_timesteps=128 * 60, learning_rate=3e-3)
    ppo.train(args, toys(ppo, terminates=terminates, clock=terminates, mode=mode))
    learnt = ppo.load_agent(args.run_dir).value(torch.tensor([[0.0, 7.0]]))
    assert learnt.shape == (1,)
    assert learnt.item() == pytest.approx(value, rel=0.01)


@pytest.mark.parametrize(
    ("mode", "keeps_final", "step"),
    [(MODES[0], True, 5), (MODES[1], True, 5), (MODES[1], False, 4)],
)
def test_a_time_limit_bootstraps_from_the_last_observation_kept(
    ppo, trained, rollouts, mode, keeps_final, step
):
    class Forgetful(Toy):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    def make_envs(num_envs, seed):
        return (Toy if keeps_final else Forgetful)(num_envs, action_space_for(ppo), mode=mode)

    agent = trained(ppo, make_envs, run_dir="old")
    (rollout,) = rollouts(ppo, make_envs, resume="old", gamma=0.9, total_timesteps=384)
    values = agent.value([[t, 7.0] for t in range(6)])
    assert values.diff().abs().min() > 1e-3
    torch.testing.assert_close(rollout.target[4], (1 + 0.9 * values[step]).expand(16))
    assert curve("run", "charts/reward_per_step") == pytest.approx([1])  # and no V in it


@pytest.mark.parametrize("mode", MODES)
def test_a_time_limit_before_the_opponents_move_counts_its_value_against_us(
    ppo, trained, rollouts, mode
):
    class Duel(Toy):
        def step(self, actions):
            *rest, info = super().step(actions)
            return *rest, info | {"opponent_is_next": np.ones(self.num_envs, bool)}

    def make_envs(num_envs, seed):
        return Duel(num_envs, action_space_for(ppo), mode=mode)

    value = trained(ppo, make_envs, run_dir="old").value([5, 7])
    (rollout,) = rollouts(ppo, make_envs, resume="old", gamma=0.9, total_timesteps=384)
    assert value.abs() > 0.1
    torch.testing.assert_close(rollout.target[4], (1 - 0.9 * value).expand(16))


def test_what_the_filler_step_pays_changes_nothing(ppo, small):
    for name, pay in [("nothing", 0), ("plenty", 1000)]:
        ppo.train(small(ppo, run_dir=name), toys(ppo, filler_reward=pay, lengths=(3, 5)))
    assert_same(checkpoint("nothing")["agent"], checkpoint("plenty")["agent"])
    for tag in ["charts/episodic_return", "charts/episodic_length", "losses/explained_variance"]:
        assert curve("nothing", tag) == curve("plenty", tag)
    assert curve("plenty", "charts/reward_per_step") == [1, 1, 1, 1]


def test_an_end_on_the_last_step_makes_the_next_rollout_begin_with_a_filler(ppo, rollouts):
    first, second = rollouts(ppo, toys(ppo, lengths=(8, 100)), total_timesteps=256)
    assert first.valid[:-1].all() and second.valid[1:-1].all()
    assert second.valid[0].tolist() == [False, True] * 8


def test_first_episodes_are_cut_so_that_they_do_not_run_in_step(rollouts):
    sizes = {"num_envs": 64, "num_steps": 200, "total_timesteps": 64 * 400, "update_epochs": 1}
    rollout, _ = rollouts(ppo_continuous, **sizes)
    assert len((~rollout.valid).int().argmax(0).unique()) == 16
    assert (~rollout.valid[:-1]).sum(0).max() == 1
    # Every valid row is a real transition: Pendulum's angle follows from its speed.
    obs = rollout.obs
    valid = rollout.valid[:-1] & (obs[1:, :, 2].abs() < 8)  # the speed shown is clipped at 8
    angle = torch.atan2(obs[..., 1], obs[..., 0])
    assert (angle[:-1] + 0.05 * obs[1:, :, 2] - angle[1:])[valid].div(2).sin().abs().max() < 1e-4
    assert set(curve("run", "charts/episodic_length")) == {200}  # cuts are not logged
