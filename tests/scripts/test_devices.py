"""What can be shown about a GPU without one, and what needs one."""

import warnings

import pytest
import torch
from helpers import both, checkpoint, curve, refused
from rig import IMAGE, VECTOR, Rig, new_networks
from toys import toys

from ppo_runner import machine


@both
@pytest.mark.parametrize("image", [False, True])
@torch.no_grad()
def test_the_steps_stay_on_their_device_and_read_nothing_back(ppo, image):
    """A meta tensor has no values to read, and refuses to mix with one on the CPU."""
    networks = new_networks(ppo, IMAGE if image else VECTOR).to("meta")
    run = Rig(ppo, networks=networks, clip_vloss=True, adaptive_kl=0.02)
    rollout = run.rollout
    run.args = ppo.TensorArgs(run.args, networks.device)
    outputs = [ppo.act(networks, rollout.flat(), torch.arange(16, device="meta"), rollout.obs[0])]
    run.advantages()
    outputs += run.update().values()
    assert all(x.is_meta for x in [*outputs, *rollout, *networks.state_dict().values()])
    run.args.target_kl = 0.01  # the one read that there is, which shows that a read is noticed
    with pytest.raises(RuntimeError, match="meta"):
        run.update()


@pytest.mark.parametrize(("lacks", "message"), [("CC", "no-such"), ("Python.h", "python3-dev")])
def test_compiling_for_a_gpu_names_its_own_needs(ppo, small, monkeypatch, lacks, message):
    monkeypatch.setenv("CXX", "no-such")  # which only a CPU needs
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr(ppo, "pick_device", lambda _: "cuda")
    ppo.check_compiler(small(ppo, compile=True))
    if lacks == "CC":
        monkeypatch.setenv("CC", "no-such")
    else:
        monkeypatch.setattr(ppo.sysconfig, "get_path", lambda *_: "nowhere")
    ppo.check_compiler(small(ppo))
    with pytest.raises(ppo.RunError, match=f"{message}.*--no-compile"):
        ppo.check_compiler(small(ppo, compile=True))


@pytest.mark.parametrize("ppo", ["ppo_runner.discrete"], indirect=True)
def test_the_runner_names_a_card_that_torch_cannot_use_and_a_missing_triton(
    ppo, small, monkeypatch
):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with more")

    monkeypatch.setattr(torch, "ones", fail)
    refused(ppo, small(ppo), "no kernel image.*--no-cuda")
    monkeypatch.setattr(torch, "ones", lambda *_, **__: torch.zeros(1))
    monkeypatch.setattr(ppo, "pick_device", lambda _: "cuda")
    monkeypatch.setattr(machine, "has_triton", lambda: False)
    with pytest.raises(ppo.RunError, match="Triton.*--no-compile"):
        machine.check_device(ppo, small(ppo, compile=True))


def test_a_callers_precision_is_read_and_put_back(ppo, small, monkeypatch):
    networks = new_networks(ppo)
    monkeypatch.setattr(ppo.ActorCritic, "device", torch.device("cuda"))
    for callers in ["ieee", "tf32", "none"]:  # the last is torch's default
        torch.backends.cuda.matmul.fp32_precision = callers
        with ppo.Fast(small(ppo, bf16=True), networks):
            assert not networks.bf16 and torch.backends.cuda.matmul.fp32_precision == "tf32"
            assert callers == "tf32" or torch.backends.cuda.matmul.allow_tf32  # both agree
        assert torch.backends.cuda.matmul.fp32_precision == callers


@pytest.mark.cuda
def test_an_iteration_waits_once_a_step_and_twice_besides(ppo, small):
    def count(numbers):
        torch.cuda.set_sync_debug_mode("warn")
        waits.append(sum("synchroniz" in str(x.message) for x in caught))

    waits = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            ppo.train(small(ppo, cuda=True, compile=True, total_timesteps=128 * 9), None, count)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert waits[-1] - waits[-2] <= 8 + 2


@pytest.mark.cuda
def test_the_update_never_waits_for_the_gpu(ppo, small, monkeypatch):
    def strict_update(*arguments):
        calls.append(1)
        torch.cuda.set_sync_debug_mode("error" if len(calls) > 5 else "default")  # once recorded
        try:
            return update(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    calls, update = [], ppo.update
    monkeypatch.setattr(ppo, "update", strict_update)
    ppo.train(small(ppo, cuda=True, compile=True, total_timesteps=128 * 8))
    assert len(calls) == 8


@pytest.mark.cuda
def test_a_busy_gpu_gets_every_step_into_its_own_row(ppo, small, monkeypatch):
    def pay(toy, actions):
        torch.cuda._sleep(20_000_000)
        return toy.t

    def collect_and_keep(networks, pools, rollout, fast):
        collect(networks, pools, rollout, fast)
        kept.append((rollout.obs[:, 0, 0].tolist(), rollout.reward[:-1, 0].tolist()))

    kept, collect = [], ppo.collect
    monkeypatch.setattr(ppo, "collect", collect_and_keep)
    args = small(ppo, cuda=True, compile=True, learning_rate=0, run_dir="run")
    ppo.train(args, toys(ppo, lengths=(99,), reward=pay))
    assert kept[0] == (list(range(9)), list(range(1, 9)))
    assert max(curve("run", "losses/approx_kl")) < 1e-6


@pytest.mark.cuda
def test_a_run_moves_between_gpu_and_cpu(ppo, small):
    assert ppo.train(small(ppo, cuda=True, compile=True, run_dir="run"))["device"] == "cuda"
    for total, cuda in [(1024, False), (1536, True)]:
        summary = ppo.train(ppo.Args(resume="run", total_timesteps=total, cuda=cuda, compile=cuda))
        assert summary["device"] == ("cuda" if cuda else "cpu")
        assert checkpoint("run")["global_step"] == total
    assert len(curve("run", "charts/SPS")) == 12
