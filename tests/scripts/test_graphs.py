"""A whole run with CUDA graphs, recorded and replayed by a stand-in, equals one without."""

import pytest
import replay
import torch
import torch._inductor.compile_fx
import torch.distributed as dist
from helpers import assert_same, both, checkpoint, curve, edited

ON_A_CPU = "record = on_gpu(args) and", "record ="
SIZES = {"total_timesteps": 128 * 7, "update_epochs": 2, "hidden_sizes": (8,)}
LOOP = "    while step < args.total_timesteps:\n"
HALVE = '        optimizer.averages["actor"].mean = optimizer.averages["actor"].mean / 2\n'
MOVES_MID_RUN = LOOP, LOOP + HALVE


def with_and_without(ppo, small, monkeypatch, *edits, fuse=False, **changes):
    replay.install(monkeypatch, fuse)
    copy = edited(ppo, ON_A_CPU, *edits)
    copy.train(small(copy, compile=True, run_dir="graphed", **SIZES | changes))
    monkeypatch.setattr(torch.compiler, "is_dynamo_compiling", lambda: True)  # the same layers
    copy.train(small(copy, compile=False, run_dir="plain", **SIZES | changes))
    assert replay.Graph.replays > 50
    return [(checkpoint(x)["agent"], curve(x, "losses/value_loss")) for x in ["graphed", "plain"]]


@both
def test_a_graphed_run_ends_with_the_same_weights(ppo, small, monkeypatch):
    assert_same(*with_and_without(ppo, small, monkeypatch))


def test_so_does_one_with_generated_kernels(ppo, small, monkeypatch):
    """They alone tell the graph which of its inputs it writes to."""
    with torch._inductor.config.patch({"fallback_random": True, "cpp.vec_isa_ok": True}):
        runs = with_and_without(ppo, small, monkeypatch, MOVES_MID_RUN, fuse=True, optimizer="adam")
    torch.testing.assert_close(*runs, atol=1e-3, rtol=1e-3)


def test_a_graph_holds_the_sums_over_ranks(ppo, small, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    replay.install(monkeypatch, False)
    copy = edited(ppo, ON_A_CPU)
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
        args.ent_coef = step / 1000
        args.gamma = 0.9 if step < 640 else 0.5
        args.clip_vloss = step >= 256
        networks.value_norm.std = networks.value_norm.std * 1.5
"""
    assert_same(*with_and_without(ppo, small, monkeypatch, (LOOP, LOOP + edit + HALVE)))


@pytest.mark.parametrize(
    "bug",
    [
        ("inputs[i].copy_(x)", "pass"),
        ("return [x.clone() for x in outputs]", "return outputs"),
        ("if calls >= 4:", "if calls > 4:"),
    ],
    ids=["stale inputs", "results overwritten", "the recorded step is lost"],
)
def test_a_planted_bug_is_caught(ppo, small, monkeypatch, bug):
    runs = with_and_without(ppo, small, monkeypatch, bug, optimizer="adam")
    with pytest.raises(AssertionError):
        assert_same(*runs)
