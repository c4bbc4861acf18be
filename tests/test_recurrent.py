"""The worked example in docs/examples/recurrent.py."""

import runpy

import pytest
import torch
from helpers import ROOT, curve, python
from rig import eager

SCRIPT = ROOT / "docs" / "examples" / "recurrent.py"
example = runpy.run_path(str(SCRIPT))
Options, Remembering = example["Options"], example["Remembering"]
SMALL = {"num_envs": 16, "num_steps": 8, "num_minibatches": 2, "compile": False}


def play(env_id, iterations, **changes):
    """Yields the agent, each iteration's ratios and the rows that each step returned."""
    options = Options(env_id, total_timesteps=128 * iterations, **SMALL | changes)
    ppo, args, agent = example["set_up"](options)
    agent.networks.actor_head.weight.data *= 100  # so that a wrong memory would show in π
    args.env_kwargs = {"max_episode_steps": 20}
    with ppo.open_envs(args, None, 16, 0) as envs:
        envs.for_training(agent.networks, args)
        steps = []

        def step(*inputs):
            steps.append((agent.step(*inputs), envs.resetting, envs.tally.lengths))
            return steps[-1][0]

        pool = Remembering(envs, agent, options, step)
        ratios = [x.ratio for x in example["iterate"](ppo, args, agent, [pool], eager)]
    return agent, torch.cat(ratios), steps


@pytest.mark.parametrize("length", [1, 2, 5, 16])
def test_the_scan_is_the_recurrence(length):
    keep, new = torch.rand(2, length, 3)
    h = [new[0]]
    for t in range(1, length):
        h.append(keep[t] * h[-1] + new[t])
    torch.testing.assert_close(example["scan"](keep, new), torch.stack(h))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "MiniGrid-MemoryS7-v0"])
def test_ratios_are_1_at_learning_rate_0(env_id):
    _, ratios, _ = play(env_id, 6, learning_rate=0.0)
    assert (ratios[~ratios.isnan()] - 1).abs().max() < 1e-4


def test_the_memory_crosses_rollouts_and_is_wiped_only_when_an_episode_begins():
    agent, _, steps = play("CartPole-v1", 6, learning_rate=0.0)
    assert len(steps) == 1 + 6 * 8  # no observation is read twice
    first = torch.stack([rows[:, agent.seen] for rows, _, _ in steps])
    lengths = torch.stack([torch.as_tensor(length) for _, _, length in steps])
    assert torch.equal(first == 1, lengths == 0)  # after terminations, time limits and cuts
    assert first[1:].sum() > 32

    before = steps[-2][0]
    obs, start = before[:, : agent.seen], torch.ones(16, 1)
    assert torch.equal(agent.step(obs, start, before), agent.step(obs, start, before * torch.nan))
    assert not torch.equal(agent.step(obs, 0 * start, before), agent.step(obs, start, before))


def test_without_memory_every_step_is_a_first_and_hidden_columns_are_blank():
    agent, _, steps = play("CartPole-v1", 2, remember=False, hide=(1, 3))
    rows = torch.cat([rows for rows, _, _ in steps])
    assert rows[:, agent.seen].all() and rows[:, 0].any() and not rows[:, [1, 3]].any()


def test_the_command_learns_compiled_and_saves():
    flags = "--hide 1 3 --total-timesteps 2e5 --num-envs 256 --num-minibatches 4 --run-dir run"
    python(SCRIPT, *flags.split(), env={"PYTHONPATH": str(ROOT)})
    assert curve("run", "eval/episodic_return")[0] > 70  # about 45 without memory
    options = Options(hide=(1, 3), eval_episodes=100)
    ppo, args, agent = example["set_up"](options)
    agent.load_state_dict(torch.load("run/agent.pt"))
    score = example["evaluate"](ppo, args, agent, options)["eval_return_mean"]
    assert score == pytest.approx(curve("run", "eval/episodic_return")[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hide": (4,)}, "0 to 3"),
        ({"num_minibatches": 3}, "multiple"),
        ({"env_id": "Pong-v5"}, "needs vectors"),
        ({"env_id": "Pendulum-v1", "seed": -1}, "--seed"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        example["train"](Options(**SMALL | changes))
