"""Format 3 of docs/examples/recurrent.py, whose rows had no part for the memory."""

import re
from contextlib import closing
from typing import Any

import torch
from gymnasium.spaces import Dict

from ppo_runner.extension import Info

MEMORY = 65  # columns: whether the episode begins, then the hidden state


def add_memory_to_rows(runner: Any, saved: Info) -> None:
    weights = saved["agent"]
    shown = weights["networks.shown"]
    blank = (~shown).nonzero().flatten()
    visible = len(shown) - saved["task"]["unseen"][1]  # the critic's own parts were blanked too
    saved["args"]["hide"] = tuple(column for column in blank.tolist() if column < visible)
    saved["args"]["remember"] = bool(weights["networks.remember"])

    # A column was blanked before it was standardised, which left a constant. That joins the bias.
    mean = weights["networks.obs_norm.mean"][blank]
    constant = (-mean / weights["networks.obs_norm.std"][blank]).clamp(-10, 10)
    for layer in ["networks.actor.0", "networks.critic.0"]:
        weights[f"{layer}.bias"] += weights[f"{layer}.weight"][:, blank] @ constant
    weights["networks.shown"] = torch.cat([shown, shown.new_ones(MEMORY)])

    moved = r"^networks\.(gates|remember)"
    saved["agent"] = {re.sub(moved, r"networks.memory.\1", key): x for key, x in weights.items()}
    saved["task"] = with_memory(saved["task"], mask_is_from_info(runner, saved))
    saved.pop("fingerprint", None)  # it was taken on rows without a memory


def with_memory(task: Info, mask_apart: bool) -> Info:
    """The layout of the example's observations. `shown` still blanks the critic's own parts."""
    fields = []
    for keys, one_hot in task["fields"]:
        stays = mask_apart and keys == ["action_mask"]
        fields.append((keys if stays else ["observation", *keys], one_hot))
    fields.append((["observation", "memory"] if mask_apart else ["memory"], []))
    return task | {
        "fields": fields,
        "shapes": [*task["shapes"], [MEMORY]],
        "obs_size": task["obs_size"] + MEMORY,
        "seen": (0, len(fields)),
        "unseen": (0, 0),
    }


def mask_is_from_info(runner: Any, saved: Info) -> bool:
    """Such a mask was saved as if it were a part of the observation, so ask the environment."""
    outermost = {key for keys, _ in saved["task"]["fields"] for key in keys[:1]}
    if outermost != {"observation", "action_mask"}:
        return False
    args = runner.Args(env_id=saved["args"]["env_id"], env_kwargs=saved["args"]["env_kwargs"])
    with closing(runner.build_envs(args, 1, 0)) as env:
        space = env.single_observation_space
    return not (isinstance(space, Dict) and "action_mask" in space.spaces)
