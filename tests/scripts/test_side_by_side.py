"""Threads are only a schedule: the weights are the same with and without them."""

import threading

import pytest
import torch
from helpers import assert_same, checkpoint, edited
from rig import new_networks

TERM = "    total = policy_loss - args.ent_coef * entropy\n"
STATE = "        state = networks.encode(batch.obs)  # s, as both networks read it\n"
NORM = "        self.value_norm = Normaliser(1)  # so that rewards of any size are learnt alike\n"


@pytest.fixture
def weights(small, monkeypatch):
    """Trains with this many threads. Returns the weights, and the steps of a second thread."""

    def run(ppo, threads, compile=True, **changes):
        def note(replay, *tensors):
            elsewhere.append(threading.current_thread() is not threading.main_thread())
            return usual(replay, *tensors)

        elsewhere, usual = [], ppo.Replay.__call__
        with monkeypatch.context() as patch:
            patch.setattr(ppo.Replay, "__call__", note)
            patch.setattr(ppo, "cores", lambda: threads)
            torch.set_num_threads(threads)
            rest = {"hidden_sizes": (8,), "num_minibatches": 4, "learning_rate": 0.003}
            args = small(ppo, compile=compile, **rest | changes)
            ppo.train(args)
        return checkpoint(args.run_dir)["agent"], sum(elsewhere)

    return run


def close(first, second):
    torch.testing.assert_close(first, second, atol=2e-4, rtol=1e-3)


def test_generated_code_gives_the_same_weights_on_two_threads_and_repeats(ppo, weights):
    first, steps = weights(ppo, 2)
    assert steps == 4 * 4 * 4 - 1  # the first step is not compiled
    assert_same(weights(ppo, 2)[0], first)
    close(weights(ppo, 2, compile=False)[0], first)


def test_one_thread_takes_both_networks_in_one_step(ppo, weights, traced):
    copy = edited(ppo)
    one, steps = weights(copy, 1)
    assert steps == 0
    close(weights(copy, 2)[0], one)


def test_a_seed_repeats_when_both_losses_draw_noise(ppo, weights, traced):
    value = "    value = critic(state)\n"
    copy = edited(
        ppo,
        (TERM, TERM + "    total = total + torch.randn_like(total) * log_prob\n"),
        (value, value + "    value = value + torch.randn_like(value)\n"),
    )
    first, steps = weights(copy, 2)
    assert steps == 0
    assert_same(weights(copy, 2)[0], first)


@pytest.mark.parametrize(
    "edits",
    [
        [
            (NORM, NORM + "        self.gain = nn.Parameter(torch.ones(()))\n"),
            (STATE, STATE + "        state = State(state.features * networks.gain, None)\n"),
        ],
        [(NORM, NORM + "        self.critic.layers = self.actor.layers\n")],
    ],
    ids=["a weight of neither", "a weight of both"],
)
def test_what_makes_them_learn_as_one(ppo, weights, traced, edits):
    copy = edited(ppo, *edits)
    compiled, steps = weights(copy, 2)
    assert steps == 0 and compiled.get("networks.gain", 0) != 1
    close(compiled, weights(copy, 2, compile=False)[0])


def test_a_loss_that_reads_the_other_network_is_not_threaded(ppo, weights, traced):
    line = "            losses.append(critic_loss(networks.critic, state, batch, args))\n"
    edit = "            losses.append(Loss(networks.actor(state).entropy().detach(), {}))\n"
    assert weights(edited(ppo, (line, line + edit)), 2)[1] == 0


def test_state_that_a_loss_changes_in_place_moves_at_every_step(ppo, weights, traced):
    made = "        self.actions = actions\n"
    mean = made, made + "        self.mean = nn.Buffer(torch.zeros(()))\n"
    edit = "    actor.mean.add_(0.1)\n    total = total - actor.mean * entropy\n"
    copy = edited(ppo, mean, (TERM, TERM + edit))
    compiled, steps = weights(copy, 2)
    assert steps > 0 and compiled["networks.actor.mean"] == pytest.approx(6.4)
    close(compiled, weights(copy, 2, compile=False)[0])


def test_a_rate_that_adapts_at_each_minibatch_does_not_race(ppo, weights, traced):
    edit = """\
        if "actor" in learners:
            kl = losses[0].logged["approx_kl"].detach().mean()
            optimizer.learning_rate.mul_(torch.where(kl > 1e-4, 0.9, 1.1))
"""
    line = "        record(log, rollout, rows, losses)\n"
    copy = edited(ppo, (line, line + edit))
    compiled, steps = weights(copy, 2)
    assert steps == 0
    close(compiled, weights(copy, 2, compile=False)[0])


def test_one_clip_for_both_gradients_stays_one(ppo, weights, traced):
    line = "{name: clip_norm(x, args.max_grad_norm) for name, x in gradients.items()}"
    length = "torch.cat([*gradients.values()]).norm()"
    edit = f"{{name: x * (5 / {length}).clamp(max=1) for name, x in gradients.items()}}"
    assert weights(edited(ppo, (line, edit)), 2)[1] == 0


@pytest.mark.parametrize("threads", [1, 2])
def test_an_edit_of_run_epoch_takes_effect(ppo, weights, traced, threads):
    copy = edited(
        ppo, ("        for rows in minibatches:\n", "        for rows in minibatches[::2]:\n")
    )
    close(weights(copy, threads)[0], weights(copy, threads, compile=False)[0])
    assert checkpoint("run0")["optimizer"]["averages.critic.steps"] == 1 + 4 * 4 * 2


@pytest.mark.parametrize(("sizes", "threads"), [((8,), 1), ((2048, 2048), 4)])
def test_only_a_large_network_takes_all_the_cores(ppo, monkeypatch, sizes, threads):
    monkeypatch.setattr(ppo, "cores", lambda: 4)
    torch.set_num_threads(4)
    args = ppo.Args(num_envs=16, num_steps=8, num_minibatches=2, hidden_sizes=sizes)
    task = new_networks(ppo).task
    with ppo.Fast(args, ppo.ActorCritic(args, task, ppo.Actions(task.actions))):
        assert torch.get_num_threads() == threads
