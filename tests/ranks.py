"""Run under torchrun or alone: one update on this rank's share of a fixed batch."""

import os
import sys

import torch
import torch.distributed as dist
from helpers import ROOT
from rig import Rig


@torch.no_grad()
def one_update(ppo, rank=0, world=1):
    sizes = {"num_minibatches": 1, "update_epochs": 3, "optimizer": "adam", "learning_rate": 0.01}
    sizes["adaptive_kl"] = 0.02  # so that the pace is set too
    torch.manual_seed(0)
    whole = Rig(ppo)
    run = Rig(ppo, networks=whole.networks, num_envs=16 // world, **sizes)
    table = whole.rollout.flat()
    table.obs.normal_()
    table.reward.normal_()
    whole.rollout.valid[:-1] = torch.rand(8, 16) < torch.tensor([0.9, 0.3] * 8)  # unequal shares
    ppo.act(run.networks, table, torch.arange(9 * 16), table.obs.clone())
    for mine, everyones in zip(run.rollout, whole.rollout, strict=True):
        mine.copy_(everyones[:, rank::world])
    run.advantages()
    metrics = run.update()
    run.args.target_kl = 1e-9
    run.update()
    state = run.networks.state_dict() | metrics | {"steps": run.steps}
    torch.save(state, f"{rank}_of_{world}.pt")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    import ppo_continuous

    dist.init_process_group("gloo")
    one_update(ppo_continuous, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    dist.destroy_process_group()
