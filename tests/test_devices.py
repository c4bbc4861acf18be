"""What can be shown about a GPU without one, and what needs one."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import checkpoint, curve
from torch.overrides import TorchFunctionMode
from toys import toys


@pytest.mark.parametrize("image", [False, True])
def test_the_steps_stay_on_their_device_and_read_nothing_back(ppo, start, image):
    """A meta tensor has no values to read, and refuses to mix with one on the CPU."""
    pixels = "Pong-v5" if ppo.SCRIPT == "ppo_discrete" else "CarRacing-v3"
    run = start(ppo, num_envs=2, clip_vloss=True, **{"env_id": pixels} if image else {})
    networks = run.networks.to("meta")
    run.optimizer = ppo.Optimizer(networks, muon=True)
    run.settings = ppo.Settings.of(run.args, torch.device("meta"))
    run.rollout = rollout = ppo.allocate_rollout(networks, 8, 2, pixels=image)
    run.act, run.learn = run.bind(ppo.act, ppo.learn)
    outputs = [run.act(torch.arange(2, device="meta"), rollout.obs[0])]
    ppo.level_values(networks, rollout, 0.9)
    run.advantages()
    networks.rescale_values(rollout.target, rollout.valid)
    outputs += [*run.update()[0], *ppo.review(networks, rollout).values()]
    assert all(x.is_meta for x in [*outputs, *rollout, *networks.state_dict().values()])
    run.args.target_kl = 0.01  # the one read that there is, which shows that a read is noticed
    with pytest.raises(RuntimeError, match="meta"):
        run.update()


def test_a_step_of_the_pool_takes_two_torch_calls_besides_acting(ppo, start):
    calls = []

    class Count(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            calls.append(function)
            return function(*arguments, **options or {})

    def count(steps):
        run = start(ppo, num_steps=steps)
        action = run.agent(run.envs.obs)
        calls.clear()
        with Count():
            run.collector.collect(lambda rows, obs: action)
        return len(calls)

    assert count(20) - count(10) == 2 * 10


def test_each_call_of_a_graph_runs_once_on_its_own_input(ppo, monkeypatch):
    """With a stand-in for CUDA, whose replay reads the recorded input and writes in place."""
    seen, recording = [], []
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())

    @contextlib.contextmanager
    def record(graph, *rest, **options):
        recording.append(graph)
        yield
        recording.clear()

    def double(x):
        out = torch.zeros(())
        work = lambda: seen.append(x.item()) or out.copy_(2 * x)  # noqa: E731
        if recording:
            recording[0].replay = work
        return out if recording else work()

    torch.cuda.graph = record
    graph = ppo.CudaGraph(double)
    assert [graph(x).item() for x in torch.arange(7.0)] == [0, 2, 4, 6, 8, 10, 12]
    assert seen == list(range(7))


@pytest.mark.cuda
def test_the_update_never_waits_for_the_gpu(ppo, start):
    run = start(ppo, cuda=True)
    compiled = partial(ppo.Compiled, fullgraph=True, dynamic=False)
    run.act, run.learn = map(ppo.CudaGraph, run.bind(compiled(ppo.act), compiled(ppo.learn)))
    run.fill()
    run.update()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ppo.level_values(run.networks, run.rollout, 0.9)
        run.advantages()
        run.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.optimizer.steps == 4 * run.args.update_epochs


@pytest.mark.cuda
def test_a_busy_gpu_gets_every_step_into_its_own_row(ppo, start):
    run = start(ppo, toys(ppo, lengths=(99,), reward=lambda toy, actions: toy.t), cuda=True)
    graph = ppo.CudaGraph(run.act)
    run.act = lambda *inputs: torch.cuda._sleep(20_000_000) or graph(*inputs)
    run.fill()
    assert run.rollout.obs[:, 0, 0].tolist() == list(range(9))
    assert run.rollout.reward[:-1, 0].tolist() == list(range(1, 9))
    table = run.rollout.flat()
    policy, value = run.networks(table.obs)
    expected = policy.log_prob(table.action), value
    torch.testing.assert_close((table.log_prob, table.value), expected, atol=1e-2, rtol=1e-2)


@pytest.mark.cuda
def test_a_run_moves_between_gpu_and_cpu(ppo, small):
    assert ppo.train(small(ppo, cuda=True, compile=True, run_dir="run"))["device"] == "cuda"
    for total, cuda in [(1024, False), (1536, True)]:
        summary = ppo.train(ppo.Args(resume="run", total_timesteps=total, cuda=cuda, compile=cuda))
        assert summary["device"] == ("cuda" if cuda else "cpu")
        assert checkpoint("run")["global_step"] == total
    assert len(curve("run", "charts/SPS")) == 12
