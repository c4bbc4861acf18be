"""Run under torchrun or alone: one update on this rank's share of a fixed batch."""

import contextlib
import importlib
import sys

import torch
from helpers import ROOT
from toys import toys


def one_update(ppo):
    sizes = {"num_envs": 16, "num_steps": 8, "num_minibatches": 1, "update_epochs": 3}
    args = ppo.Args(compile=False, cuda=False, bf16=False, hidden_sizes=(8,), **sizes)
    with contextlib.ExitStack() as cleanup:
        run = ppo.Run(args, toys(ppo), cleanup)
        _, advantages, learn = run.accelerate(ppo.act, ppo.estimate_advantages, ppo.learn)
        (rank, world), rollout = ppo.ranks(), run.rollout
        torch.manual_seed(0)
        whole = ppo.allocate_rollout(run.agent, 8, 16, run.device)
        whole.obs.normal_()
        whole.reward.normal_()
        whole.valid[:-1] = torch.rand(8, 16) < torch.tensor([0.9, 0.3] * 8)  # unequal shares
        for t in range(9):
            whole.action[t], whole.log_prob[t], whole.value[t] = ppo.act(
                run.agent, False, whole.obs[t]
            )[1:]
        for mine, everyones in zip(rollout, whole, strict=True):
            mine.copy_(everyones[:, rank::world])
        advantages()
        run.optimizer.learning_rate.fill_(0.01)
        metrics, _ = ppo.update(rollout, run.order, learn, run.args)
        run.agent.update_normalisers(rollout.obs, rollout.target, rollout.valid)
        run.args.target_kl = 1e-9
        ppo.update(rollout, run.order, learn, run.args)
        state = run.agent.state_dict() | {"steps": run.optimizer.steps, "metrics": metrics}
        torch.save((state, run.seed), f"{rank}_of_{world}.pt")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    one_update(importlib.import_module(sys.argv[1]))
