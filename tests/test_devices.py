"""What can be shown about a GPU without one, and what needs one."""

import pytest
import torch
from helpers import checkpoint, curve, fill, steps
from toys import toys


@pytest.mark.parametrize("image", [False, True])
def test_the_steps_stay_on_their_device_and_read_nothing_back(ppo, start, image):
    """A meta tensor has no values to read, and refuses to mix with one on the CPU."""
    pixels = "Pong-v5" if ppo.SCRIPT == "ppo_discrete" else "CarRacing-v3"
    run = start(ppo, num_envs=2, clip_vloss=True, **{"env_id": pixels} if image else {})
    agent, optimizer, meta = run.agent.to("meta"), run.optimizer.to("meta"), torch.device("meta")
    rollout = ppo.allocate_rollout(agent, 8, 2, meta)
    outputs = list(ppo.act(agent, False, rollout.obs[0]))
    ppo.estimate_advantages(rollout, run.args)

    def learn(rows):
        return ppo.learn(agent, optimizer, rollout, run.args, rows)

    outputs += ppo.update(rollout, run.order.to(meta), learn, run.args)
    agent.update_normalisers(rollout.obs, rollout.target, rollout.valid)
    assert all(x.is_meta for x in [*outputs, *rollout, *agent.state_dict().values()])
    run.args.target_kl = 0.01  # the one read that there is, which shows that a read is noticed
    with pytest.raises(RuntimeError, match="meta"):
        ppo.update(rollout, run.order.to(meta), learn, run.args)


@pytest.mark.cuda
def test_the_update_never_waits_for_the_gpu(ppo, start):
    run = start(ppo, cuda=True, compile=True)
    act, advantages, learn = steps(run, ppo)
    fill(run, ppo, act, advantages)
    torch.cuda.set_sync_debug_mode("error")
    try:
        advantages()
        ppo.update(run.rollout, run.order, learn, run.args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.optimizer.steps == 2 * run.args.update_epochs


@pytest.mark.cuda
def test_a_graphs_outputs_are_copied_before_its_next_replay(ppo, start):
    run = start(ppo, cuda=True, compile=True)
    act, advantages, _ = steps(run, ppo)
    assert act(run.rollout.obs[0])[1] is act(run.rollout.obs[1])[1]  # it is a replay
    fill(run, ppo, act, advantages)
    policy, value = run.agent.networks(run.rollout.obs.flatten(0, 1))
    log_prob = policy.log_prob(run.rollout.action.flatten(0, 1))
    stored = run.rollout.log_prob.flatten(), run.rollout.value.flatten()
    torch.testing.assert_close(stored, (log_prob, value), atol=1e-4, rtol=1e-4)


@pytest.mark.cuda
def test_a_pinned_buffer_is_refilled_only_after_its_copy(ppo, start):
    envs = toys(ppo, lengths=(99,), reward=lambda toy, actions: toy.t)
    run = start(ppo, envs, cuda=True)
    act, advantages, _ = steps(run, ppo)
    assert run.envs.obs.is_pinned() and run.envs.reward.is_pinned() and run.envs.valid.is_pinned()
    step = run.envs.step

    def step_then_stall(action):
        step(action)
        torch.cuda._sleep(20_000_000)  # the copies queue up behind this

    run.envs.step = step_then_stall
    fill(run, ppo, act, advantages)
    assert run.rollout.obs[:, 0, 0].tolist() == list(range(9))
    assert run.rollout.reward[:-1, 0].tolist() == list(range(1, 9))


@pytest.mark.cuda
def test_a_run_moves_between_gpu_and_cpu(ppo, small):
    assert ppo.train(small(ppo, cuda=True, compile=True, run_dir="run"))["device"] == "cuda"
    for total, cuda in [(1024, False), (1536, True)]:
        summary = ppo.train(ppo.Args(resume="run", total_timesteps=total, cuda=cuda, compile=cuda))
        assert summary["device"] == ("cuda" if cuda else "cpu")
        assert checkpoint("run")["global_step"] == total
    assert len(curve("run", "charts/SPS")) == 12
