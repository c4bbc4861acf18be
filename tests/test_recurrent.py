"""The worked example in docs/examples/recurrent.py."""

import json
import runpy

import pytest
import torch
from helpers import ROOT, curve, edited, python

import ppo_continuous
import ppo_discrete

SCRIPT = ROOT / "docs" / "examples" / "recurrent.py"
example = runpy.run_path(str(SCRIPT))
SIZE = example["SIZE"]


@pytest.fixture
def play(small):
    """Trains a copy of a script with memory, at rate 0. Returns the copy and its rollouts."""

    def run(env_id="CartPole-v1", hide=(), remember=True, **changes):
        script = ppo_continuous if env_id == "Pendulum-v1" else ppo_discrete
        ppo = edited(script, ("gain=0.01", "gain=1"))  # so that a wrong memory would show in π
        example["add_memory"](ppo, example["Options"](env_id, hide, remember))
        kept, estimate = [], ppo.estimate_advantages
        ppo.estimate_advantages = lambda x, args: (
            estimate(x, args) or kept.append(ppo.Rollout(*map(torch.clone, x)))
        )
        rest = {"learning_rate": 0, "env_kwargs": {"max_episode_steps": 20}, "run_dir": "run"}
        ppo.train(small(ppo, env_id=env_id, total_timesteps=128 * 6, **rest | changes))
        return ppo, kept

    return run


@pytest.mark.parametrize("length", [1, 2, 5, 16])
def test_the_scan_is_the_recurrence(length):
    keep, new = torch.rand(2, length, 3)
    h = [new[0]]
    for t in range(1, length):
        h.append(keep[t] * h[-1] + new[t])
    torch.testing.assert_close(example["scan"](keep, new), torch.stack(h))


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "MiniGrid-MemoryS7-v0"])
def test_ratios_are_1_at_learning_rate_0(play, env_id):
    play(env_id)
    assert max(curve("run", "losses/approx_kl")) < 1e-7


def test_the_memory_crosses_rollouts_and_is_wiped_only_when_an_episode_begins(play):
    _, rollouts = play()
    obs, action, valid = (
        torch.cat([getattr(x, name)[:-1] for x in rollouts]) for name in ["obs", "action", "valid"]
    )
    first = obs[1:, :, 4] == 1
    assert torch.equal(first, ~valid[:-1]) and first.sum() > 32  # after ends, time limits and cuts
    assert torch.equal(obs[1:, :, 5:], action[:-1, :, 1:] * ~first[..., None])


@pytest.mark.parametrize("remember", [False, True])
def test_hidden_columns_change_nothing_and_a_memory_does(play, remember):
    ppo, rollouts = play(hide=(1, 3), remember=remember)
    networks = ppo.load_agent("run").networks
    rows = rollouts[-1].obs[3]

    def moves(column):
        shifted = rows + (torch.arange(5 + SIZE) == column)
        return not torch.equal(networks(shifted)[0].entropy(), networks(rows)[0].entropy())

    assert [moves(column) for column in [0, 1, 2, 3, 9]] == [True, False, True, False, remember]


def test_the_command_learns_compiled_and_its_run_is_scored_again():
    flags = "--hide 1 3 --total-timesteps 2e5 --num-envs 256 --num-minibatches 4 --run-dir run"
    python(SCRIPT, *flags.split(), env={"PYTHONPATH": str(ROOT)})
    score = curve("run", "eval/episodic_return")[-1]
    assert score > 70  # about 45 without memory
    again = python(SCRIPT, "--evaluate", "run", env={"PYTHONPATH": str(ROOT)})
    assert json.loads(again.stdout)["eval_return_mean"] == pytest.approx(score)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hide": (4,)}, "0 to 3"),
        ({"num_minibatches": 3}, "must divide"),
        ({"env_id": "Pong-v5"}, "needs vectors"),
    ],
)
def test_bad_input_is_refused(play, changes, message):
    with pytest.raises(ValueError, match=message):
        play(**changes)


@pytest.mark.parametrize("start", ["resume", "init_from", "evaluate"])
def test_a_saved_run_keeps_its_options_and_refuses_others(play, start):
    play(hide=(1, 3))
    for other in [{"hide": (0,)}, {"remember": False}]:
        with pytest.raises(ValueError, match="another --hide or --no-remember"):
            play(run_dir="next", **other, **{start: "run"})
    for name, hide in [("same", (1, 3)), ("unnamed", ())]:
        play(hide=hide, run_dir=name, **{start: "run"})


@pytest.mark.parametrize(("num_envs", "steps"), [(64, 256), (8192, 16)])
def test_a_rollout_has_at_least_16_steps(num_envs, steps):
    ppo = edited(ppo_discrete)
    example["add_memory"](ppo, example["Options"]())
    used, _ = ppo.prepare(ppo.Args(num_envs=num_envs, compile=False), None)
    assert used.num_steps == steps
