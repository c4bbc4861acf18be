"""Action spaces beyond a script's: several discrete parts, and masks of legal moves."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn

from ppo_runner.extension import Info, ScriptClass

FORBIDDEN = -1e9  # the logit of a choice that must never be made


class DiscreteActions(ScriptClass):
    """The script's `Actions`, for actions of several parts, and under a mask.

    A mask stands at the start of the observed vector. A mask of "parts" has an entry for each
    choice of each part. A "joint" one has an entry for each combination, so the policy picks a
    combination, and `for_env` splits that into its parts.
    """

    def __init__(self, space: Info):
        space = {"shape": [], "mask": "", "dtype": torch.int64, **space}
        super().__init__(space)
        counts = space["counts"]
        self.shape = space["shape"]
        self.mask = space["mask"]
        strides = [1] * len(counts)
        self.choices = counts  # how many there are, for each of the policy's softmaxes
        if self.mask == "joint":
            strides = [math.prod(counts[i + 1 :]) for i in range(len(counts))]
            self.choices = [math.prod(counts)]
        if self.shape:
            self.outputs = sum(self.choices)
        self.firsts = nn.Buffer(torch.tensor(space["start"]), persistent=False)
        self.counts = nn.Buffer(torch.tensor(counts), persistent=False)
        self.strides = nn.Buffer(torch.tensor(strides), persistent=False)

    def forward(self, outputs: Tensor, state: Any) -> Any:
        if self.mask:
            outputs = outputs.masked_fill(state.vector[:, : self.outputs] == 0, FORBIDDEN)
        if len(self.choices) == 1:
            return super().forward(outputs, state)
        most = max(self.choices)
        if min(self.choices) < most:  # shorter parts get more choices, of probability 0
            parts = outputs.split(self.choices, dim=1)
            outputs = torch.cat(
                [F.pad(x, (0, most - x.shape[1]), value=FORBIDDEN) for x in parts], 1
            )
        return PolicyOfParts(super().forward(outputs.reshape(-1, most), state), len(self.choices))

    def for_env(self, action: Tensor) -> Tensor:
        if not self.shape:
            return super().for_env(action)
        parts = action.reshape(action.shape[0], -1) // self.strides % self.counts
        return (self.firsts + parts).reshape(-1, *self.shape).to(self.dtype)

    def log_prob(self, policy: Any, action: Tensor) -> Tensor:
        """Of actions as the environment takes them, one in each row."""
        choice = action - self.firsts
        self.script.require(
            choice.equal(choice % self.counts),
            "some actions are not in the action space: check them",
        )
        return policy.log_prob(choice if len(self.choices) > 1 else (choice * self.strides).sum(1))

    def distribution(self, policy: Any) -> dict[str, Tensor]:
        return {"probabilities": policy.log_probs.exp()}


class PolicyOfParts:
    """The script's `Policy`, with a row for each part of an action. The parts are independent."""

    def __init__(self, policy: Any, parts: int):
        self.policy = policy
        self.parts = parts
        self.log_probs = policy.log_probs.unflatten(0, (-1, parts))  # (batch, parts, choices)

    def sample(self) -> Tensor:
        return self.policy.sample().view(-1, self.parts)

    def deterministic(self) -> Tensor:
        return self.policy.deterministic().view(-1, self.parts)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.policy.log_prob(action.flatten()).view(-1, self.parts).sum(dim=1)

    def entropy(self) -> Tensor:
        return self.policy.entropy().view(-1, self.parts).sum(dim=1)

    def penalty(self, args: Any) -> Any:
        penalty = self.policy.penalty(args)
        has_rows = isinstance(penalty, Tensor) and penalty.ndim == 1
        return penalty.view(-1, self.parts).sum(dim=1) if has_rows else penalty


class ContinuousActions(ScriptClass):
    """The script's `Actions`, which also tells of its policy in the environment's units."""

    def log_prob(self, policy: Any, action: Tensor) -> Tensor:
        """The log density of actions, one in each row, as if none were clipped."""
        radius = self.radius.flatten()
        return policy.log_prob((action - self.centre.flatten()) / radius) - radius.log().sum()

    def distribution(self, policy: Any) -> dict[str, Tensor]:
        mean = self.centre + self.radius * policy.mean.view(-1, *self.low.shape)
        return dict(mean=mean, std=self.radius * policy.log_std.exp().reshape_as(mean))


def describe(runner: Any, space: Any, masks: list) -> Info:
    """What `Actions` must know of an action space, and of these masks in the observation."""
    script = runner.script
    script.require(
        space.shape is not None,
        f"the actions are a {type(space).__name__}: "
        "use the recipe for Dict and Tuple actions in docs/recipes.md",
    )
    if not runner.is_discrete:
        return script.describe_actions(space)
    if isinstance(space, Discrete) or (isinstance(space, Box) and space.dtype.kind == "f"):
        actions = script.describe_actions(space)  # which refuses the Box
    else:
        actions = describe_parts(script, space)
    mask = kind_of_mask(script, masks, actions["counts"]) if masks else ""
    return actions | dict(shape=list(space.shape), mask=mask)


def describe_parts(script: Any, space: Any) -> Info:
    start: Any
    if isinstance(space, MultiDiscrete):
        start = space.start
        counts = space.nvec
    elif isinstance(space, MultiBinary):
        start = np.zeros(space.shape, int)
        counts = start + 2
    else:
        script.require(isinstance(space, Box), f"the actions are {space}: make them a Discrete")
        script.require(
            np.max(np.float64(space.high) - space.low) < 1e9,
            "each integer in the actions' Box is a choice: give it narrow bounds, "
            "or make it a float Box for ppo-continuous",
        )
        start = np.int64(space.low)
        counts = np.int64(space.high) - start + 1
    dtype = getattr(torch, space.dtype.name)
    return dict(counts=counts.ravel().tolist(), start=start.ravel().tolist(), dtype=dtype)


def kind_of_mask(script: Any, masks: list, counts: list[int]) -> str:
    """Whether the mask has an entry for each choice of each part, or for each combination."""
    shapes = [[int(n) for n in part.shape if n > 1] for _, part in masks]
    places = {tuple(keys[: keys.index("action_mask")]) for keys, _ in masks}
    # A Dict's keys need not be in the order of the action's parts, so only sizes can pair them.
    is_ordered = isinstance(masks[0][0][-1], int) or len(set(counts)) == len(counts)
    if len(places) == 1 and is_ordered and list(map(math.prod, shapes)) == counts:
        return "parts"
    # One mask has the choices all in one row, or in a row for each part if they are of one size.
    shapes_of_parts = [[sum(counts)]]
    if len(set(counts)) == 1:
        shapes_of_parts.append([len(counts), counts[0]])
    shapes_of_combinations = [[math.prod(counts)], [n for n in counts if n > 1]]
    by_parts = len(shapes) == 1 and shapes[0] in shapes_of_parts
    joint = len(shapes) == 1 and shapes[0] in shapes_of_combinations
    cause = "could be read in two ways" if by_parts else f"does not fit choices of {counts}"
    script.require(
        by_parts != joint,
        f"action_mask of shapes {shapes} {cause}: "
        "give one Tuple with a mask for each part, or list the moves in one Discrete action",
    )
    return "parts" if by_parts else "joint"
