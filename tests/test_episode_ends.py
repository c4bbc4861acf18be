"""Time limits, terminations and the filler step."""

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from helpers import assert_same, checkpoint, curve
from toys import toys

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 4.095)])
def test_the_value_of_a_reward_of_one_for_five_steps(ppo, small, mode, terminates, value):
    args = small(ppo, gamma=0.9, total_timesteps=128 * 60, learning_rate=3e-3)
    ppo.train(args, toys(ppo, terminates=terminates, clock=terminates, mode=mode))
    learnt = ppo.load_agent(args.run_dir).value(torch.tensor([[0.0, 7.0]]))
    assert learnt.shape == (1,)
    assert learnt.item() == pytest.approx(value, rel=0.01)


@pytest.mark.parametrize("mode", MODES)
def test_a_time_limit_bootstraps_from_the_final_observation(ppo, start, mode):
    run = start(ppo, toys(ppo, mode=mode), gamma=0.9)
    run.fill()
    first, final = run.agent.value(torch.tensor([[0.0, 7.0], [5.0, 7.0]]))
    assert abs(first - final) > 0.01
    torch.testing.assert_close(run.rollout.target[4], (1 + 0.9 * final).expand(16))


def test_what_the_filler_step_pays_changes_nothing(ppo, small):
    for name, pay in [("nothing", 0), ("plenty", 1000)]:
        ppo.train(small(ppo, run_dir=name), toys(ppo, filler_reward=pay, lengths=(3, 5)))
    assert_same(checkpoint("nothing")["agent"], checkpoint("plenty")["agent"])
    for tag in ["charts/episodic_return", "charts/episodic_length", "losses/explained_variance"]:
        assert curve("nothing", tag) == curve("plenty", tag)
    assert curve("plenty", "charts/reward_per_step") == [1, 1, 1, 1]


def test_an_end_on_the_last_step_makes_the_next_rollout_begin_with_a_filler(ppo, start):
    run = start(ppo, toys(ppo, lengths=(8, 100)))
    run.fill()
    assert run.rollout.valid[:-1].all()
    run.fill()
    assert run.rollout.valid[0].tolist() == [False, True] * 8
    assert run.rollout.valid[1:-1].all()


def test_first_episodes_are_cut_so_that_they_do_not_run_in_step(start, small):
    import ppo_continuous as ppo

    run = start(ppo, num_envs=64, num_steps=200)
    run.fill()
    assert len(np.unique(run.envs.tally.lengths)) == 16
    assert (~run.rollout.valid[:-1]).sum(0).max() == 1
    # Every valid row is a real transition: Pendulum's angle follows from its speed.
    obs = run.rollout.obs
    valid = run.rollout.valid[:-1] & (obs[1:, :, 2].abs() < 8)  # the speed shown is clipped at 8
    angle = torch.atan2(obs[..., 1], obs[..., 0])
    assert (angle[:-1] + 0.05 * obs[1:, :, 2] - angle[1:])[valid].div(2).sin().abs().max() < 1e-4
    ppo.train(small(ppo, num_envs=64, num_steps=100, total_timesteps=64 * 400, run_dir="run"))
    assert np.unique(curve("run", "charts/episodic_length")).tolist() == [
        200
    ]  # cuts are not logged
