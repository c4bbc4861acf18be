"""However a run ends, its last whole iteration is saved, and it lets go of what it held."""

import errno
import gc
import os
import signal
import threading
import time
import weakref
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import ROOT, SMALL, checkpoint, command, python
from toys import toys


@pytest.mark.parametrize("again", [{"resume": "run"}, {"run_dir": "run"}])
def test_a_folder_has_one_owner(ppo, small, again):
    def intrude(numbers):
        with pytest.raises(ppo.RunError, match="another run is using|already holds a run"):
            ppo.train(small(ppo, **{"run_dir": None} | again))
        return True

    assert ppo.train(small(ppo, run_dir="run"), on_iteration=intrude)["global_step"] == 128
    assert ppo.train(ppo.Args(resume="run"), on_iteration=intrude)["global_step"] == 256
    assert ppo.train(ppo.Args(resume="run"))["global_step"] == 512


def test_a_folder_is_owned_before_its_first_checkpoint(ppo, small):
    def intrude(toy, actions):
        if len(toy.actions) == 1:
            with pytest.raises(ppo.RunError, match="another run is using run"):
                ppo.train(small(ppo, run_dir="run"))
        return 1

    assert ppo.train(small(ppo, run_dir="run"), toys(ppo, reward=intrude))["global_step"] == 512


def test_an_error_in_the_environment_or_the_callback_loses_no_iteration(ppo, small):
    envs = toys(ppo, reward=lambda toy, actions: 1 / (28 - len(toy.actions)))
    with pytest.raises(ZeroDivisionError):
        ppo.train(small(ppo, run_dir="env"), envs)
    with pytest.raises(ZeroDivisionError):
        ppo.train(small(ppo, run_dir="call"), None, lambda n: not 1 / (384 - n["global_step"]))
    assert checkpoint("env")["global_step"] == checkpoint("call")["global_step"] == 384


def test_closed_output_ends_the_run_with_its_work_saved(ppo, spawn):
    flags = ["--total-timesteps=1e9", "--eval-every=1280", "--eval-episodes=1", "--run-dir=run"]
    process = spawn(*command(ppo), *SMALL, *flags)
    next(line for line in process.stdout if line.startswith("evaluation at step 1,280"))
    process.stdout.close()
    assert process.wait(60) != 0 and checkpoint("run")["global_step"] >= 2560


def test_a_simulator_that_allows_one_instance(ppo, small):
    def make_envs(num_envs, seed):
        assert not taken, "the simulator is in use"
        env = toys(ppo)(num_envs, seed)
        taken.append(env)
        env.close = taken.clear
        return env

    taken = []
    with pytest.raises(ppo.RunError, match="simulator is in use.*--eval-episodes 0"):
        ppo.train(small(ppo, eval_episodes=2, eval_every=256, run_dir="run"), make_envs)
    assert checkpoint("run")["global_step"] == 256
    assert ppo.train(ppo.Args(resume="run"), make_envs)["eval_return_mean"] == 5  # only the last


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM, signal.SIGUSR2])
def number(request):
    """A signal whose usual course, during the test, is a KeyboardInterrupt."""
    before = signal.signal(request.param, signal.default_int_handler)
    yield request.param
    signal.signal(request.param, before)


def has_trained():
    return Path("run/checkpoint.pt").exists()


@pytest.mark.parametrize("step", [256, 512], ids=["short", "closing"])
def test_a_signal_ends_an_evaluation_at_once(ppo, small, number, step):
    def pay(toy, actions):
        if has_trained() and toy.num_envs == 2 and len(toy.actions) == 10:
            signal.raise_signal(number)
        return 1

    envs = toys(ppo, lengths=(20,), reward=pay)
    with pytest.raises(KeyboardInterrupt):
        ppo.train(small(ppo, eval_episodes=2, eval_every=step, run_dir="run"), envs)
    assert len(envs.built[-1].actions) == 10 and checkpoint("run")["global_step"] == step


def test_a_signal_that_also_ends_the_environments_workers_loses_no_iteration(ppo, small, number):
    def pay(toy, actions):
        if len(toy.actions) == 28:
            signal.raise_signal(number)
            raise EOFError
        return 1

    with pytest.raises(KeyboardInterrupt):
        ppo.train(small(ppo, run_dir="run"), toys(ppo, reward=pay))
    assert checkpoint("run")["global_step"] == 384


def test_ctrl_c_spares_the_environments_workers(ppo, small):
    def make_envs(num_envs, seed):
        built.append(gym.make_vec("CartPole-v1", num_envs, "async"))
        return built[-1]

    def interrupt_the_workers(numbers):
        for worker in built[-1].processes:
            os.kill(worker.pid, signal.SIGINT)
        time.sleep(0.1)

    built = []
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    summary = ppo.train(
        small(ppo, num_envs=2, total_timesteps=48), make_envs, interrupt_the_workers
    )
    signal.signal(signal.SIGINT, before)
    assert summary["global_step"] == 48


def test_a_disk_that_fills_under_the_log_gets_one_line(ppo):
    code = f"""
import os, {ppo.__name__} as ppo
from tensorboard.summary.writer.record_writer import RecordWriter
write = RecordWriter.write
def write_until_full(self, data):
    if os.path.exists("run/checkpoint.pt"):
        raise OSError({errno.ENOSPC}, "No space left on device")
    write(self, data)
RecordWriter.write = write_until_full
ppo.main()
"""
    done = python("-c", code, *SMALL, "--run-dir=run", env={"PYTHONPATH": str(ROOT)}, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: cannot write to run (No space left")
    assert checkpoint("run")["global_step"] >= 128


def test_a_finished_run_holds_on_to_nothing(ppo, small, monkeypatch):
    def remember(networks, pools, rollout, fast):
        held[:] = weakref.ref(rollout.obs), weakref.ref(networks)
        collect(networks, pools, rollout, fast)

    held, collect = [], ppo.collect
    monkeypatch.setattr(ppo, "collect", remember)
    gc.disable()  # it must not wait for a collection
    try:
        ppo.train(small(ppo, eval_episodes=1), on_iteration=lambda numbers: True)
        assert [reference() is None for reference in held] == [True, True]
    finally:
        gc.enable()


def test_a_signal_ends_a_run_whose_environment_hangs(ppo, small, number):
    def pay(toy, actions):
        if len(toy.actions) == 28:
            threading.Timer(0.1, os.kill, [os.getpid(), number]).start()
            time.sleep(1000)
        return 1

    with pytest.raises(KeyboardInterrupt):
        ppo.train(small(ppo, run_dir="run"), toys(ppo, reward=pay))
    assert checkpoint("run")["global_step"] == 384


def test_a_signal_during_the_last_save_loses_nothing(ppo, small, number, monkeypatch):
    def interrupt_twice(descriptor):
        if signals:
            signal.raise_signal(signals.pop())

    signals = []
    monkeypatch.setattr(os, "fsync", interrupt_twice)
    at_the_end = lambda x: signals.extend([number] * 2 * (x["global_step"] == 512))  # noqa: E731
    with pytest.raises(KeyboardInterrupt):
        ppo.train(small(ppo, run_dir="run"), on_iteration=at_the_end)
    assert checkpoint("run")["global_step"] == 512 and not signals


def test_a_run_is_saved_before_an_evaluation_and_before_its_environments_close(ppo, small):
    def make_envs(num_envs, seed):
        env = toys(ppo)(num_envs, seed)
        if num_envs > 1:
            env.close = lambda: seen.append((num_envs, checkpoint("run")["global_step"]))
        return env

    seen = []
    ppo.train(small(ppo, run_dir="run", eval_episodes=2, eval_every=384), make_envs)
    assert seen[:2] == [(2, 384), (16, 512)]


def test_a_worker_that_dies_ends_the_run_with_its_work_saved(ppo, small):
    class Mortal(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            return os._exit(139) if self.steps == 20 else super().step(action)

    def make_envs(num_envs, seed):
        kinds = [gym.Wrapper] * (num_envs - 1) + [Mortal]
        return gym.vector.AsyncVectorEnv([lambda x=x: x(gym.make("Acrobot-v1")) for x in kinds])

    with pytest.raises(EOFError):
        ppo.train(small(ppo, num_envs=3, run_dir="run"), make_envs)
    assert checkpoint("run")["global_step"] == 48


def test_a_run_that_was_stopped_while_scoring_is_scored_by_its_resume(ppo, small, number):
    def pay(toy, actions):
        if has_trained() and toy.num_envs == 2:
            signal.raise_signal(number)
        return 1

    with pytest.raises(KeyboardInterrupt):
        ppo.train(small(ppo, eval_episodes=2, eval_every=1e9, run_dir="run"), toys(ppo, reward=pay))
    summary = ppo.train(ppo.Args(resume="run"), toys(ppo))
    assert summary["eval_return_mean"] == 5 and summary["steps_per_second"] > 0
