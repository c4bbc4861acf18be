"""A Gaussian policy's mean and deviation are kept where they can learn."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import curve
from toys import toys

import ppo_continuous as ppo


def penalty(mean, std, progress):
    args = ppo.Args(fence_coef=2)
    args.progress = torch.tensor(float(progress))
    policy = ppo.Policy(torch.tensor([mean]), torch.tensor(std).log(), bounds=None)
    return policy.penalty(args).item() / 2


@pytest.mark.parametrize(
    ("mean", "std", "progress", "right"),
    [
        ([-1.0, 1.0, 0.3, 0.0], [0.5, 1.0, 0.7, 0.6], 0, 0),
        ([-1.0, 1.0, 0.3, 0.0], [0.25, 0.6, 0.3, 0.4], 0.5, 0),
        ([-3.0, 2.0], [0.8, 0.8], 0, (4 + 1) / 2),
        ([0.0], [np.e**-2], 0, 40),
        ([0.0], [0.5 / np.e], 0.5, 10),
        ([0.0], [0.6 * np.e], 0.5, 10),
    ],
)
def test_only_what_lies_beyond_it_costs(mean, std, progress, right):
    assert penalty(mean, std, progress) == pytest.approx(right, abs=1e-4)


def halfway(small, reward, **changes):
    """The policy of a run that is stopped at half of its budget."""
    sizes = {"num_envs": 64, "total_timesteps": 64 * 8 * 80, "hidden_sizes": (8,), "gamma": 0}
    args = small(ppo, learning_rate=0.01, anneal_lr=False, run_dir="run", **sizes, **changes)
    ppo.train(args, toys(ppo, reward=reward), lambda x: x["global_step"] >= 64 * 8 * 40)
    return ppo.load_agent("run").policy(torch.tensor([[1.0, 7.0]]))


@pytest.mark.parametrize(("fence_coef", "low", "high"), [(1, 0.3, 0.4), (0, 0, 0.15)])
def test_costly_noise_does_not_die_out(small, fence_coef, low, high):
    policy = halfway(small, lambda toy, actions: -(actions**2).sum(1), fence_coef=fence_coef)
    assert low < policy.log_std.exp().mean() < high


@pytest.mark.parametrize(("fence_coef", "low", "high"), [(1, 0.5, 0.7), (0, 2, np.inf)])
def test_free_noise_does_not_grow_without_end(small, fence_coef, low, high):
    policy = halfway(small, lambda toy, actions: 0.0, fence_coef=fence_coef, ent_coef=0.1)
    assert low < policy.log_std.exp().mean() < high


@pytest.mark.parametrize(("fence_coef", "low", "high"), [(1, 1, 1.7), (0, 2, np.inf)])
def test_a_mean_stays_near_the_bound_that_pays_best(small, fence_coef, low, high):
    policy = halfway(
        small, lambda toy, actions: actions.sum(1), fence_coef=fence_coef, ent_coef=0.3
    )
    assert low < policy.mean.mean() < high


@pytest.mark.parametrize(
    ("high", "given", "right"), [(2, {}, 1), (np.inf, {}, 0), (np.inf, {"fence_coef": 1}, 1)]
)
def test_unbounded_actions_have_no_penalty_unless_asked(used, high, given, right):
    space = gym.spaces.Box(np.float32([-2, -2]), np.float32([2, high]))
    assert used(ppo, toys(ppo, action_space=space), **given)["fence_coef"] == right


def test_a_negative_weight_is_refused(small):
    with pytest.raises(
        ppo.RunError, match="--fence-coef is -1: it must be greater than or equal to 0"
    ):
        ppo.train(small(ppo, fence_coef=-1))


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (0, 1), (0, np.inf), (-np.inf, np.inf), (3, 3)])
@torch.no_grad()
def test_the_deterministic_action_is_the_mean_of_the_clipped_samples(low, high):
    actions = ppo.Actions(ppo.describe_actions(gym.spaces.Box(low, high, (1,))))
    means = torch.tensor([-30, -1.2, -1, 0, 0.5, 1, 30]).view(-1, 1)
    samples = actions.for_env(actions(means.repeat(100_000, 1), None).sample())
    right = samples.double().view(-1, 7, 1).mean(0).float()
    found = actions.for_env(actions(means, None).deterministic())
    torch.testing.assert_close(found, right, atol=0.01, rtol=0)


def test_the_noise_and_the_share_of_clipped_actions_are_logged(small):
    space = gym.spaces.Box(np.float32([-100, 0]), np.float32([100, 20]))
    args = small(ppo, learning_rate=0, num_envs=1024, run_dir="run")
    ppo.train(args, toys(ppo, action_space=space))
    assert curve("run", "charts/action_std") == pytest.approx([np.exp(-0.5) * (100 + 10) / 2])
    assert curve("run", "charts/clipped_actions") == pytest.approx([0.1], abs=0.01)


@pytest.mark.parametrize(("bound", "warns"), [(100, True), (2, False)])
def test_a_run_that_ends_below_its_untrained_policy_says_so(small, capsys, bound, warns):
    """It says so after a resume too."""
    space = gym.spaces.Box(-bound, bound, (2,))
    envs = toys(ppo, action_space=space, reward=lambda _, x: -((x - 0.3) ** 2).sum(1))
    args = small(ppo, total_timesteps=128 * 20, eval_episodes=4, gamma=0, run_dir="run")
    ppo.train(args, envs, lambda numbers: numbers["global_step"] >= 128 * 10)
    capsys.readouterr()
    ppo.train(ppo.Args(resume="run"), envs)
    printed = capsys.readouterr().out
    assert ("the return has fallen" in printed) == ("bounds" in printed) == warns
