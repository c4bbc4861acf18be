"""Threads are only a schedule: the weights are the same with and without them."""

import threading

import pytest
import torch
from helpers import assert_same, checkpoint, edited

TERM = "    total = policy_loss - args.ent_coef * entropy\n"
STATE = "        state = networks.encode(batch.obs)  # s, as both networks read it\n"
NORM = "        self.value_norm = Normaliser(1)  # so that rewards of any size are learnt alike\n"


@pytest.fixture
def weights(small, monkeypatch):
    """Trains with this many threads. Returns the weights, and how often a second thread ran."""

    def run(ppo, threads, compile=True, **changes):
        def added_up(logs):
            elsewhere.append(threading.current_thread() is not threading.main_thread())
            return usual(logs)

        elsewhere, usual = [], ppo.added_up
        with monkeypatch.context() as patch:
            patch.setattr(ppo, "added_up", added_up)
            patch.setattr(ppo, "cores", lambda: threads)
            torch.set_num_threads(threads)
            rest = {"hidden_sizes": (8,), "num_minibatches": 4, "learning_rate": 0.003}
            args = small(ppo, compile=compile, **rest | changes)
            ppo.train(args)
        return checkpoint(args.run_dir)["agent"], sum(elsewhere)

    return run


@pytest.fixture
def traced(monkeypatch):
    """Runs what torch.compile traced as it is, which is much quicker to start than C++."""
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graph.forward)


def close(first, second):
    torch.testing.assert_close(first, second, atol=2e-4, rtol=1e-3)


def test_generated_code_gives_the_same_weights_on_two_threads_and_repeats(ppo, weights):
    first, epochs = weights(ppo, 2)
    assert epochs == 4 * 4
    assert_same(weights(ppo, 2)[0], first)
    close(weights(ppo, 2, compile=False)[0], first)


def test_one_thread_takes_both_networks_in_one_step(ppo, weights, traced):
    copy = edited(ppo)
    one, epochs = weights(copy, 1)
    assert epochs == 0
    close(weights(copy, 2)[0], one)


def test_a_seed_repeats_when_both_losses_draw_noise(ppo, weights, traced):
    value = "    value = critic(state)\n"
    copy = edited(
        ppo,
        (TERM, TERM + "    total = total + torch.randn_like(total) * log_prob\n"),
        (value, value + "    value = value + torch.randn_like(value)\n"),
    )
    first, epochs = weights(copy, 2)
    assert epochs == 0
    assert_same(weights(copy, 2)[0], first)


@pytest.mark.parametrize(
    "edits",
    [
        [
            (NORM, NORM + "        self.gain = nn.Parameter(torch.ones(()))\n"),
            (STATE, STATE + "        state = State(state.inputs * networks.gain, state.vector)\n"),
        ],
        [(NORM, NORM + "        self.critic.layers = self.actor.layers\n")],
        [("FULLGRAPH = True", "FULLGRAPH = False")],
    ],
    ids=["a weight of neither", "a weight of both", "not one graph"],
)
def test_what_makes_them_learn_as_one(ppo, weights, traced, edits):
    copy = edited(ppo, *edits)
    compiled, epochs = weights(copy, 2)
    assert epochs == 0 and compiled.get("networks.gain", 0) != 1
    close(compiled, weights(copy, 2, compile=False)[0])


def test_a_loss_that_reads_the_other_network_is_not_threaded(ppo, weights, traced):
    line = "            losses.append(critic_loss(networks.critic, state, batch, args))\n"
    edit = "            losses.append(Loss(networks.actor(state).entropy().detach(), {}))\n"
    assert weights(edited(ppo, (line, line + edit)), 2)[1] == 0


@pytest.mark.parametrize(
    "edit",
    [
        "    actor.ema = 0.5 * actor.ema + entropy.mean().detach()\n",
        "    actor.ema.add_(0.1)\n",
    ],
    ids=["rebound", "in place"],
)
def test_state_that_a_loss_keeps_moves_at_every_step(ppo, weights, traced, edit):
    seen = "        self.seen = seen\n"
    ema = seen, seen + "        self.ema = Buffer(torch.zeros(()))\n"
    copy = edited(ppo, ema, (TERM, TERM + edit + "    total = total - actor.ema * entropy\n"))
    close(weights(copy, 2)[0], weights(copy, 2, compile=False)[0])


@pytest.mark.parametrize(("sizes", "threads"), [((8,), 1), ((2048, 2048), 4)])
def test_only_a_large_network_takes_all_the_cores(ppo, small, monkeypatch, sizes, threads):
    monkeypatch.setattr(ppo, "cores", lambda: 4)
    torch.set_num_threads(4)
    with ppo.training(small(ppo, hidden_sizes=sizes, compile=True)):
        assert torch.get_num_threads() == threads
