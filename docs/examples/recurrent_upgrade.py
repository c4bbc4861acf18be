"""Lets recurrent.py open its checkpoints of format 3, whose rows had no part for the memory.

Only what is particular to the memory changes here. The script then migrates the rest.
"""

import os
import re
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Dict

import ppo_discrete
from ppo_discrete import RunError

MEMORY = 65  # columns: whether the episode begins, then h
Checkpoint = dict[str, Any]


def redirect(args: Any, flag: str, path: Path, spare: Path) -> None:
    """Make `args` lead to an upgraded form of the checkpoint that this flag names.

    A run that goes on in its own folder is upgraded there. Any other is only copied, to `spare`.
    """
    home = path.parent if path.name == "checkpoint.pt" else None
    folder = Path(args.run_dir).expanduser() if args.run_dir else home
    try:
        if flag == "resume" and home and folder and home.resolve() == folder.resolve():
            for file in [home / "best" / path.name, path]:  # its own last: that marks it as done
                if file.exists():
                    upgrade_in_place(file)
            return
        copy = spare / f"{flag}.pt"
        torch.save(upgraded(read(path)), copy)
    except (OSError, RuntimeError) as error:  # torch.save raises the second
        raise RunError(f"cannot write an upgrade of {path}: use another --run-dir") from error
    setattr(args, flag, str(copy))
    if flag == "evaluate" and folder:
        args.run_dir = str(folder)  # for a video


def upgrade_in_place(path: Path) -> None:
    saved = read(path)
    if "networks.remember" in saved["agent"]:
        draft = path.with_suffix(f".{os.getpid()}.partial")  # under torchrun, each rank comes here
        torch.save(saved, draft)
        draft.replace(path.with_name("format_3.pt"))
        torch.save(upgraded(saved), draft)
        draft.replace(path)


def read(path: Path) -> Checkpoint:
    """Saving it again would hide any damage from the script, so look for that here."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise ValueError("a checksum differs")
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damaged bytes can raise almost anything
        raise RunError(f"{path} is damaged or cut short: restore it from a copy") from error
    if saved["format"] < 3:
        raise RunError(f"{path} is older than format 3: open it with the example that saved it")
    return saved


def upgraded(saved: Checkpoint) -> Checkpoint:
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
    saved["task"] = with_memory(saved["task"], mask_is_from_info(saved))
    saved.pop("fingerprint", None)  # it was taken on rows without a memory
    return saved


def with_memory(task: Checkpoint, mask_apart: bool) -> Checkpoint:
    """The layout of what `CarryMemory` gives. `shown` still blanks the critic's own parts."""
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


def mask_is_from_info(saved: Checkpoint) -> bool:
    """Such a mask was saved as if it were a part of the observation, so ask the environment."""
    outermost = {key for keys, _ in saved["task"]["fields"] for key in keys[:1]}
    if outermost != {"observation", "action_mask"}:
        return False
    args = ppo_discrete.Args(env_id=saved["args"]["env_id"], env_kwargs=saved["args"]["env_kwargs"])
    with closing(ppo_discrete.build_envs(args, 1, 0)) as env:
        space = env.single_observation_space
    return not (isinstance(space, Dict) and "action_mask" in space.spaces)
