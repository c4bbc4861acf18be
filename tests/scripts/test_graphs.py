"""A whole run with CUDA graphs, recorded and replayed by a stand-in, equals one without."""

import gc
from functools import partial

import pytest
import replay
import torch
import torch._inductor.compile_fx
import torch.distributed as dist
from helpers import assert_same, both, checkpoint, curve, edited
from rig import new_networks

import ppo_runner

ON_A_CPU = "self.graphs = on_gpu and", "self.graphs ="
SIZES = {"total_timesteps": 128 * 7, "update_epochs": 2, "hidden_sizes": (8,)}
LOOP = "    while schedule.step < args.total_timesteps:\n"
HALVE = '        optimizer.averages["actor"].mean = optimizer.averages["actor"].mean / 2\n'
MOVES_MID_RUN = LOOP, LOOP + HALVE


def doubled(x):
    return 2 * x


def add_to(total, x):
    total += x.sum()


def with_and_without(ppo, small, monkeypatch, *edits, fuse=False, **changes):
    replay.install(monkeypatch, fuse)
    copy = edited(ppo, ON_A_CPU, *edits)
    copy.Linear, copy.Activation = torch.nn.Linear, torch.nn.Tanh  # which round alike either way
    copy.train(small(copy, compile=True, run_dir="graphed", **SIZES | changes))
    copy.train(small(copy, compile=False, run_dir="plain", **SIZES | changes))
    assert replay.Graph.replays > 50
    return [(checkpoint(x)["agent"], curve(x, "losses/value_loss")) for x in ["graphed", "plain"]]


@both
def test_a_graphed_run_ends_with_the_same_weights(ppo, small, monkeypatch):
    assert_same(*with_and_without(ppo, small, monkeypatch))


def test_so_does_one_with_generated_kernels(ppo, small, monkeypatch):
    with torch._inductor.config.patch({"fallback_random": True, "cpp.vec_isa_ok": True}):
        runs = with_and_without(ppo, small, monkeypatch, MOVES_MID_RUN, fuse=True, optimizer="adam")
    torch.testing.assert_close(*runs, atol=1e-3, rtol=1e-3)


def test_a_graph_holds_the_sums_over_ranks(ppo, small, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    replay.install(monkeypatch, False)
    copy = edited(ppo, ON_A_CPU)
    copy = ppo_runner.load(copy)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        copy.train(small(copy, compile=True, run_dir="group", **SIZES))
    finally:
        dist.destroy_process_group()
    copy.train(small(copy, compile=True, run_dir="alone", **SIZES))
    assert_same(checkpoint("alone")["agent"], checkpoint("group")["agent"])


def test_edits_reach_a_graph_that_was_already_recorded(ppo, small, monkeypatch):
    """A number, a switch, a tensor that is read and one that is written all change mid-run."""
    edit = """\
        args.ent_coef = schedule.step / 1000
        args.gamma = 0.9 if schedule.step < 640 else 0.5
        args.clip_vloss = schedule.step >= 256
        networks.value_norm.std = networks.value_norm.std * 1.5
"""
    assert_same(*with_and_without(ppo, small, monkeypatch, (LOOP, LOOP + edit + HALVE)))


def test_a_tensor_that_is_replaced_while_collecting_takes_effect(ppo, small, monkeypatch):
    loop = "        for t in range(steps + 1):\n"
    edit = """\
            if t == 5:
                networks.obs_norm.std = networks.obs_norm.std * 2
"""
    assert_same(*with_and_without(ppo, small, monkeypatch, (loop, loop + edit)))


def test_an_edit_takes_effect_after_the_checks_have_become_rare(ppo, small, monkeypatch):
    late = "        if schedule.step == 128 * 30:\n    " + HALVE
    late += "            networks.obs_norm.std = networks.obs_norm.std * 2\n"
    runs = with_and_without(ppo, small, monkeypatch, (LOOP, LOOP + late), total_timesteps=128 * 32)
    assert_same(*runs)


@pytest.fixture
def fast(ppo, small, monkeypatch):
    replay.install(monkeypatch, False)
    copy = edited(ppo, ON_A_CPU)
    args = small(copy, compile=True, update_epochs=1)
    with copy.Fast(args, new_networks(copy)) as fast:
        yield fast


def test_a_result_outlasts_the_next_run(fast):
    x = torch.zeros(())
    results = [fast.run(doubled, x.fill_(i)) for i in range(8)]
    assert results == [2 * i for i in range(8)] and replay.Graph.replays == 5


def test_two_steps_of_one_function_keep_their_own_tensors(fast):
    first, second = torch.zeros(2), torch.zeros(2)
    for size in [2, 2, 2, 2, 2, 1]:
        fast.call(partial(add_to, first), torch.ones(size))
        fast.call(partial(add_to, second), -torch.ones(size))
    assert first.tolist() == [11, 11] and second.tolist() == [-11, -11]


def test_what_a_replay_would_get_wrong_is_refused(fast):
    step = fast.compile(partial(add_to, torch.zeros(2)), torch.ones(2))
    with pytest.raises(Exception, match="differ in size"):
        step(torch.ones(1))
    with pytest.raises(Exception, match="changes a tensor of its call"):
        fast.call(partial(add_to), torch.zeros(2), torch.ones(2))


@pytest.mark.parametrize(
    "bug",
    [
        ("buffer.copy_(x)", "pass"),
        ("        if self.graph:\n", "        if self.calls > 4:\n"),
    ],
    ids=["stale inputs", "the recorded step is lost"],
)
def test_a_planted_bug_is_caught(ppo, small, monkeypatch, bug):
    runs = with_and_without(ppo, small, monkeypatch, bug, optimizer="adam")
    with pytest.raises(AssertionError):
        assert_same(*runs)


def test_no_graph_outlives_its_run_or_its_process_group(ppo, small, monkeypatch):
    """NCCL waits for ever to end a group while a graph holds one of its calls."""

    def destroy(*group):
        alive_at_the_groups_end.append(len(replay.Graph.alive))
        real_destroy(*group)

    replay.install(monkeypatch, False)
    copy = edited(ppo, ON_A_CPU)
    job = dict(WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")  # its rendezvous finds only this rank
    alive_at_the_groups_end, real_destroy, during = [], dist.destroy_process_group, []
    monkeypatch.setattr(dist, "rendezvous", lambda _: iter([(dist.HashStore(), 0, 1)]))
    monkeypatch.setattr(dist, "destroy_process_group", destroy)

    def fail_at_the_end(numbers):
        during.append(len(replay.Graph.alive))
        return numbers["global_step"] == SIZES["total_timesteps"] and 1 / 0

    gc.disable()  # none may be left to the collector
    try:
        with pytest.raises(ZeroDivisionError):
            copy.train(small(copy, compile=True, **SIZES), None, fail_at_the_end)
        assert during[-1] == 8 and not replay.Graph.alive
        for name, value in job.items():
            monkeypatch.setenv(name, value)
        runner = ppo_runner.load(copy)
        runner.train(small(runner, compile=True, **SIZES))
    finally:
        gc.enable()
    assert alive_at_the_groups_end == [0]
