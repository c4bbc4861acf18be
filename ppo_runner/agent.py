"""What a trained agent can do besides acting: tell its policy and its values."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppo_runner.extension import ScriptClass


class Agent(ScriptClass):
    """The script's `Agent`. Only `value` needs the parts that the critic alone sees."""

    def __init__(self, networks: Any):
        super().__init__(networks)
        self.actor_task = self.task.for_actor()

    def distribution(self, obs: Any) -> dict[str, Tensor]:
        """π(·|s): its "probabilities", or its "mean" and "std" in the environment's units."""
        rows, is_batch = self.rows(obs, self.task)
        found = self.networks.actor.actions.distribution(self.policy(rows))
        return {name: x if is_batch else x[0] for name, x in found.items()}

    def log_prob(self, obs: Any, actions: Any) -> Tensor:
        """log π(a|s) of actions as the environment takes them."""
        rows, is_batch = self.rows(obs, self.task)
        actions = torch.as_tensor(actions, device=self.networks.device).reshape(len(rows), -1)
        log_prob = self.networks.actor.actions.log_prob(self.policy(rows), actions)
        return log_prob if is_batch else log_prob[0]

    def value(self, obs: Any) -> Tensor:
        """V(s), in the environment's reward units."""
        rows, is_batch = super().rows(obs, self.task)
        value = self.value_of_rows(rows)
        return value if is_batch else value[0]

    def value_of_rows(self, rows: Tensor) -> Tensor:
        networks = self.networks
        return networks.value_norm.undo(networks.critic(networks.encode(rows.to(networks.device))))

    def rows(self, obs: Any, task: Any) -> tuple[Tensor, bool]:
        """The rows to act on, in which zeros stand in for the critic's parts."""
        rows, is_batch = super().rows(obs, self.actor_task)
        if any(self.task.unseen):
            rows = F.pad(rows.float(), self.task.unseen)
        return rows, is_batch
