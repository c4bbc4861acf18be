"""The compiled steps, at the default sizes and precision. A graph break fails `fullgraph=True`."""

import copy

import pytest
import torch
from helpers import assert_same, fill, steps

DEFAULT_SIZES = {"num_envs": None, "num_steps": None, "num_minibatches": None, "bf16": True}


@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_the_compiled_steps(ppo, start, cuda):
    """One test for many cases, since each compilation takes half a minute."""
    torch.set_num_threads(ppo.cores())
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    run = start(ppo, compile=True, cuda=cuda, **DEFAULT_SIZES)
    agent, optimizer, rollout, args = run.agent, run.optimizer, run.rollout, run.args
    before = copy.deepcopy([agent.state_dict(), optimizer.state_dict()])
    addresses = [x.data_ptr() for x in rollout]
    act, advantages, learn = steps(run, ppo)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 3
    assert_same([agent.state_dict(), optimizer.state_dict()], before)  # the warm-up left no trace
    tolerance = 0.03 if args.bf16 else 1e-3  # a fused kernel rounds to bfloat16 less often

    with torch.compiler.set_stance("fail_on_recompile"):
        for rate in [1e-3, 5e-4, 0.0]:
            optimizer.learning_rate.fill_(rate)
            fill(run, ppo, act, advantages)
            metrics, _ = ppo.update(rollout, run.order, learn, args)
            agent.update_normalisers(rollout.obs, rollout.target, rollout.valid)
        logged = dict(zip(ppo.METRICS, metrics.tolist(), strict=True))
        assert logged["approx_kl"] < 1e-6 and logged["clipfrac"] == 0  # at rate 0
        assert [x.data_ptr() for x in run.rollout] == addresses

        # Acting draws new samples each time, from the newest weights.
        with run.collecting():
            first = [x.clone() for x in act(rollout.obs[3])]
            assert not torch.equal(first[1], act(rollout.obs[3])[1])
        policy, value = agent.networks(rollout.obs[3], args.bf16)
        assert (first[2] - policy.log_prob(first[1])).abs().mean() < tolerance
        assert (agent.value_norm(first[3]) - value).abs().mean() < tolerance

        fill(run, ppo, act, advantages)
        eager = copy.deepcopy(rollout)
        ppo.estimate_advantages(eager, args)
        torch.testing.assert_close(tuple(eager), tuple(rollout), atol=1e-4, rtol=1e-4)

        # A step equals the eager one, and its size follows the learning rate.
        state, changes = copy.deepcopy([agent.state_dict(), optimizer.state_dict()]), []
        flat = lambda: torch.nn.utils.parameters_to_vector(agent.parameters())  # noqa: E731
        slow = lambda rows: ppo.learn(agent, optimizer, rollout, args, rows)  # noqa: E731
        for step, rate in [(slow, 1e-3), (learn, 1e-3), (learn, 2e-3)]:
            agent.load_state_dict(state[0])
            optimizer.load_state_dict(state[1])
            optimizer.learning_rate.fill_(rate)
            weights = flat()
            step(run.order[0])
            changes.append((flat() - weights) / rate)
        assert (changes[1] - changes[0]).norm() < 3 * tolerance * changes[0].norm()
        assert (changes[2] - changes[1]).norm() < 1e-2 * changes[1].norm()
