"""Run under torchrun or alone: one update on this rank's share of a fixed batch."""

import contextlib
import importlib
import sys

import torch
from helpers import ROOT
from rig import Rig
from toys import toys


def one_update(ppo):
    sizes = {"num_envs": 16, "num_steps": 8, "num_minibatches": 1, "update_epochs": 3}
    args = ppo.Args(
        compile=False, cuda=False, bf16=False, optimizer="adam", hidden_sizes=(8,), **sizes
    )
    with contextlib.ExitStack() as cleanup:
        run = Rig(ppo, args, toys(ppo), cleanup)
        (rank, world), rollout = ppo.ranks(), run.rollout
        torch.manual_seed(0)
        whole = ppo.allocate_rollout(run.networks, 8, 16, pixels=False)
        whole.obs.normal_()
        whole.reward.normal_()
        whole.valid[:-1] = torch.rand(8, 16) < torch.tensor([0.9, 0.3] * 8)  # unequal shares
        ppo.act(run.networks, whole.flat(), torch.arange(9 * 16), whole.flat().obs.clone())
        for mine, everyones in zip(rollout, whole, strict=True):
            mine.copy_(everyones[:, rank::world])
        ppo.level_values(run.networks, rollout, 0.9)
        run.advantages()
        run.networks.rescale_values(rollout.target, rollout.valid)
        run.optimizer.learning_rate.fill_(0.01)
        metrics = torch.stack([*run.update()[0], *ppo.review(run.networks, rollout).values()])
        run.args.target_kl = 1e-9
        run.update()
        state = run.agent.state_dict() | {"steps": run.optimizer.steps, "metrics": metrics}
        torch.save((state, run.seed), f"{rank}_of_{world}.pt")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    one_update(importlib.import_module(sys.argv[1]))
