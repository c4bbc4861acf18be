"""Schedulers, file systems and host programs."""

import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import gymnasium as gym
import pytest
import torch
from helpers import ROOT, SMALL, assert_same, both, checkpoint, command, python, refused
from toys import samplers, toys


def test_one_command_starts_a_run_and_goes_on_with_it(ppo, small):
    ppo.train(small(ppo, run_dir="base"))
    args = small(ppo, run_dir="job", resume="./job/", init_from="base")
    steps = [ppo.train(args, None, lambda _: True)["global_step"] for _ in range(2)]
    assert steps == [128, 256] and checkpoint("job")["agent"]["networks.obs_norm.batches"] == 4 + 2
    refused(ppo, ppo.Args(resume="jbo"), "there is no jbo")


def test_a_callers_own_handler_runs_once_the_work_is_saved(ppo, small):
    def warn(numbers):
        if numbers["global_step"] == 256:
            signal.raise_signal(signal.SIGUSR1)

    saved = []
    before = signal.signal(signal.SIGUSR1, lambda *_: saved.append(checkpoint("run")))
    ppo.train(small(ppo, run_dir="run"), None, warn)
    signal.signal(signal.SIGUSR1, before)
    assert [x["global_step"] for x in saved] == [256]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_a_file_system_without_locks(ppo, small, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", fail)
    assert ppo.train(small(ppo))["global_step"] == 512


def test_a_network_that_draws_noise_opens_and_its_seed_repeats(ppo, small, monkeypatch):
    class Noise(torch.nn.Module):
        def forward(self, x):
            return x + 0.1 * torch.randn_like(x)

    usual = ppo.mlp
    monkeypatch.setattr(ppo, "mlp", lambda *sizes: usual(*sizes).append(Noise()))
    for name, seconds in [("seldom", 180), ("often", 0)]:
        monkeypatch.setattr(ppo, "CHECKPOINT_SECONDS", seconds)
        ppo.train(small(ppo, run_dir=name))
    assert_same(ppo.load_agent("seldom").state_dict(), ppo.load_agent("often").state_dict())


def test_another_actor_is_refused_where_a_mask_forbids_the_first_action(ppo, small, monkeypatch):
    space = gym.spaces.Dict(x=gym.spaces.Box(0, 1, (2,)), action_mask=gym.spaces.MultiBinary(3))
    ppo.train(small(ppo, run_dir="run", learning_rate=0.1), samplers(space, gym.spaces.Discrete(3)))
    actions = ppo.runner.script.Actions
    usual = actions.forward
    monkeypatch.setattr(actions, "forward", lambda self, x, obs: usual(self, 2 * x, obs))
    with pytest.raises(ppo.RunError, match="saved network differs"):
        ppo.load_agent("run")


def test_runs_in_threads_give_what_they_give_alone(ppo, small):
    def weights(args):
        ppo.train(args)
        return checkpoint(args.run_dir)["agent"]

    alone = [weights(small(ppo, seed=seed)) for seed in (1, 2)]
    with ThreadPoolExecutor(2) as threads:
        assert_same([*threads.map(weights, [small(ppo, seed=seed) for seed in (1, 2)])], alone)


@both
@pytest.mark.parametrize(
    ("change", "odd", "usual"),
    [
        (torch.set_default_dtype, torch.float64, torch.float32),
        (torch.set_default_device, "meta", None),
    ],
)
def test_torchs_defaults_change_nothing(ppo, small, change, odd, usual):
    """A meta tensor has no values, so any tensor that took the default device would show."""
    envs = toys(ppo, mode=gym.vector.AutoresetMode.SAME_STEP)
    ppo.train(small(ppo, run_dir="usual"), envs)
    change(odd)
    try:
        ppo.train(small(ppo, run_dir="odd", eval_episodes=2), envs)
        action = ppo.load_agent("odd")([1, 7])
    finally:
        change(usual)
    assert_same(checkpoint("odd")["agent"], checkpoint("usual")["agent"])
    assert_same(action, ppo.load_agent("usual")([1, 7]))


def test_a_compile_cache_that_cannot_be_made(ppo):
    Path("file").touch()
    env = {"TORCHINDUCTOR_CACHE_DIR": "file/cache"}
    flags = [*SMALL, "--total-timesteps=1", "--eval-episodes=0"]
    python(*command(ppo), *flags, env=env)
    (line,) = python(*command(ppo), *flags[1:], env=env, check=False).stderr.splitlines()
    assert "TORCHINDUCTOR_CACHE_DIR" in line


def test_main_prints_to_a_stream_of_text_such_as_a_notebooks():
    code = """
import contextlib, io, ppo_runner.discrete
with contextlib.redirect_stdout(io.StringIO()) as text:
    ppo_runner.discrete.main()
print(text.getvalue())
"""
    flags = [*SMALL, "--total-timesteps=1", "--eval-episodes=0"]
    assert "on cpu" in python("-c", code, *flags, env={"PYTHONPATH": str(ROOT)}).stdout


def test_a_containers_first_process_does_not_report_success_when_it_is_stopped(ppo, small):
    """The kernel spares process 1 every signal that it has no handler for."""
    real = signal.raise_signal

    def as_process_1(number):
        if signal.getsignal(number) != signal.SIG_DFL:
            real(number)

    with mock.patch("signal.raise_signal", as_process_1), pytest.raises(SystemExit) as raised:
        ppo.train(small(ppo, run_dir="run"), None, lambda _: as_process_1(signal.SIGTERM))
    assert raised.value.code == 128 + signal.SIGTERM and checkpoint("run")["global_step"] == 128
