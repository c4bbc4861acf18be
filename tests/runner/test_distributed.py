"""Real processes under torchrun, on Gloo over the loopback address."""

import json
import os
import re
import signal
import socket
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import filelock
import joblib
import pytest
import ranks
import torch
from helpers import ROOT, SMALL, assert_same, checkpoint, command, events, python, wait_for

import ppo_runner.continuous as ppo_continuous
import ppo_runner.discrete as ppo_discrete
from ppo_runner import distributed


@pytest.fixture
def torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]


def summary():
    return json.loads(Path("run/summary.json").read_text())


def kill_a_rank(launcher):
    lists = Path(f"/proc/{launcher.pid}/task").glob("*/children")
    os.kill(max(int(pid) for file in lists for pid in file.read_text().split()), signal.SIGKILL)


def test_two_ranks_update_as_one_process_does(torchrun):
    python(*torchrun, "--nproc-per-node=2", ranks.__file__)
    ranks.one_update(ppo_continuous.runner.script)
    first, second, alone = (torch.load(f"{name}.pt") for name in ["0_of_2", "1_of_2", "0_of_1"])
    assert_same(first, second)
    torch.testing.assert_close(first, alone, atol=1e-5, rtol=1e-4)
    assert first["steps"] == 3 + 1  # --target-kl stopped both after one epoch


def test_ranks_have_their_own_seeds_and_a_signal_saves_their_last_iteration(spawn, torchrun):
    Path("job.py").write_text(f"""
import os, sys; sys.path.insert(0, {str(ROOT)!r})
import gymnasium as gym, ppo_runner.discrete as ppo
def make_envs(num_envs, seed):
    open("seed" + os.environ["RANK"], "w").write(str(seed))
    return gym.make_vec("CartPole-v1", num_envs)
args = ppo.Args(num_envs=16, num_steps=8, compile=False, cuda=False, run_dir="run")
ppo.train(args, make_envs, lambda numbers: print("at", int(numbers["global_step"]), flush=True))
""")
    job = spawn(*torchrun, "--nproc-per-node=2", "job.py")
    next(line for line in job.stdout if line == "at 384\n")
    job.terminate()
    steps = ["384", *re.findall(r"^at (\d+)", job.stdout.read(), re.MULTILINE)]
    assert checkpoint("run")["global_step"] == int(steps[-1])
    assert abs(int(Path("seed0").read_text()) - int(Path("seed1").read_text())) > 10**5


def test_two_ranks_learn_cartpole_and_one_process_resumes(torchrun):
    flags = ["--no-cuda", "--total-timesteps=3e5", "--run-dir=run"]
    python(*torchrun, "--nproc-per-node=2", *command(ppo_discrete), *flags)
    assert summary()["eval_return_mean"] > 400 and summary()["args"]["num_envs"] == 1024
    assert len(list(Path("run").glob("events.*"))) == 1
    step = summary()["global_step"]
    resumed = ppo_discrete.train(
        ppo_discrete.Args(resume="run", total_timesteps=step + 1, compile=False)
    )
    assert resumed["global_step"] == step + 8192 and resumed["eval_return_mean"] > 400


def test_two_nodes_form_one_job_and_resume_a_single_processs_run(small, spawn, torchrun):
    ppo_continuous.train(small(ppo_continuous, num_envs=15, run_dir="run"))
    job = [*command(ppo_continuous), "--resume=run", "--total-timesteps=1200"]
    nodes = [spawn(*torchrun, "--nnodes=2", f"--node-rank={i}", *job) for i in range(2)]
    first, second = (node.communicate(timeout=120)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], first + second
    assert "steps/s" in first and "steps/s" not in second
    assert [event.step for event in events("run").Scalars("charts/SPS")] == list(
        range(120, 1201, 120)
    )


def test_only_rank_0_says_that_a_run_is_finished(small, torchrun):
    ppo_discrete.train(small(ppo_discrete, run_dir="run"))
    done = python(*torchrun, "--nproc-per-node=2", *command(ppo_discrete), "--resume=run")
    assert done.stdout.count("is finished") == 1


def test_a_dead_rank_ends_the_job(spawn, torchrun):
    flags = [*SMALL, "--total-timesteps=1e9", "--run-dir=run"]
    job = spawn(*torchrun, "--nproc-per-node=2", *command(ppo_discrete), *flags)
    wait_for(Path("run/checkpoint.pt").exists)
    kill_a_rank(job)
    job.communicate(timeout=60)
    assert job.returncode != 0 and checkpoint("run")["global_step"] > 0


def test_a_restarted_job_goes_on_from_its_checkpoint(spawn, torchrun):
    flags = [*SMALL, "--total-timesteps=6400", "--eval-episodes=0", "--run-dir=run"]
    job = spawn(
        *torchrun, "--nproc-per-node=2", "--max-restarts=1", *command(ppo_continuous), *flags
    )
    wait_for(Path("run/checkpoint.pt").exists)
    kill_a_rank(job)
    output = job.communicate(timeout=120)[0]
    assert job.returncode == 0, output
    assert output.count("16 environments") == 2 and output.count("step 128,") == 1
    assert [event.step for event in events("run").Scalars("charts/SPS")] == list(
        range(128, 6401, 128)
    )


def test_a_restart_that_only_another_node_counted_goes_on(small, spawn, torchrun, monkeypatch):
    """The second node's launcher saw the run begin, and the first one is a replacement."""
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "launch_b/attempt_0/0/error.json")
    ppo_discrete.train(small(ppo_discrete, run_dir="run"))
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": torchrun[-1].split("=")[1], "WORLD_SIZE": "2"}
    flags, nodes = [*SMALL, "--total-timesteps=640", "--eval-episodes=0", "--run-dir=run"], []
    for rank, launch in ["0a", "1b"]:
        log = f"launch_{launch}/attempt_{rank}/0/error.json"
        elastic = {"TORCHELASTIC_ERROR_FILE": log, "TORCHELASTIC_RESTART_COUNT": rank}
        for name, value in (job | elastic | {"RANK": rank}).items():
            monkeypatch.setenv(name, value)
        nodes.append(spawn(*command(ppo_discrete), *flags))
    output = "".join(node.communicate(timeout=120)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], output
    assert "step 640," in output and "step 128," not in output


def test_a_restart_after_a_refusal_does_not_take_another_run(small, torchrun):
    ppo_discrete.train(small(ppo_discrete, run_dir="run"))
    before = Path("run/checkpoint.pt").read_bytes()
    job = [*command(ppo_discrete), *SMALL, "--total-timesteps=640", "--run-dir=run"]
    done = python(*torchrun, "--max-restarts=1", *job, check=False)
    assert done.returncode and done.stderr.count("already holds a run") == 2
    assert Path("run/checkpoint.pt").read_bytes() == before


def test_ranks_share_the_cores(ppo, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert ppo.cores() == 4


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--resume=nowhere", "there is no nowhere"),
        ("--run-dir=taken", "another run is using taken"),
        ("--run-dir=broken", "cannot write to broken"),
    ],
)
def test_rank_0s_error_ends_every_rank_with_its_message(
    spawn, torchrun, monkeypatch, flag, message
):
    Path("broken/checkpoint.partial").mkdir(parents=True)  # so that the first save fails
    lock = filelock.FileLock("taken/.lock")
    lock.acquire()
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": torchrun[-1].split("=")[1], "WORLD_SIZE": "2"}
    nodes = []
    for rank in "01":
        for name, value in (job | {"RANK": rank}).items():
            monkeypatch.setenv(name, value)
        nodes.append(spawn(*command(ppo_discrete), *SMALL, flag))
    for node in nodes:
        output = node.communicate(timeout=120)[0]
        assert f"error: {message}" in output and "Traceback" not in output
        assert node.returncode == 1


def test_no_thread_of_the_group_outlives_a_run(torchrun):
    """One that frees a tensor while Python exits aborts the process, though only now and then."""
    Path("job.py").write_text(f"""
import os, sys; sys.path[:0] = [{str(ROOT)!r}, {str(ROOT / "tests")!r}]
import helpers, pytest, ppo_runner.discrete as ppo
def threads():
    return os.popen("cat /proc/%d/task/*/comm" % os.getpid()).read().count("gloo")
def none_left():  # Linux lists a thread for a moment after it has ended
    helpers.wait_for(lambda: threads() == 0, seconds=10)
args = ppo.Args(num_envs=16, num_steps=8, total_timesteps=256, cuda=False, run_dir="run")
during = []
ppo.train(args, None, lambda _: during.append(threads()))  # compiled
assert all(during)  # rank 1 gets no calls
none_left()
ppo.train(ppo.Args(resume="run"))  # finished
none_left()
with pytest.raises(ppo.RunError, match="already holds a run"):
    ppo.train(args)
none_left()
with pytest.raises((ZeroDivisionError, RuntimeError)):  # rank 0 fails, and rank 1 loses it
    ppo.train(ppo.Args(resume="run", total_timesteps=512), None, lambda _: 1 / 0)
""")
    python(*torchrun, "--nproc-per-node=2", "job.py")


def test_compiled_code_notices_a_group_that_comes_and_goes(ppo, monkeypatch):
    def telling(graph, examples):  # in place of the sum, it returns whether the ranks would talk
        return lambda x: [torch.tensor("all_reduce" in graph.code)]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    talks = torch.compile(lambda x: ppo.sum_over_processes(x + 1), backend=telling, fullgraph=True)
    assert not talks(torch.ones(1))
    torch.distributed.init_process_group("gloo", None, None, 1, 0, torch.distributed.HashStore())
    try:
        assert talks(torch.ones(1))
    finally:
        torch.distributed.destroy_process_group()
    assert not talks(torch.ones(1))


def test_a_rank_that_fails_on_a_gpu_does_not_wait_to_leave_the_group(ppo, small, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(ppo, "pick_device", lambda _: "cuda")
    monkeypatch.setattr(torch, "cuda", mock.MagicMock(device_count=lambda: 2))
    dist = mock.Mock(rendezvous=lambda _: iter([(mock.Mock(), 0, 2)]), is_initialized=lambda: False)
    monkeypatch.setattr(distributed, "dist", dist)
    with pytest.raises(ZeroDivisionError), ExitStack() as cleanup:
        distributed.join(ppo, small(ppo), cleanup)
        raise ZeroDivisionError
    assert not dist.destroy_process_group.called
    with ExitStack() as cleanup:
        distributed.join(ppo, small(ppo), cleanup)
    assert dist.destroy_process_group.called
