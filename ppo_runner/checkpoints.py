"""Reading a checkpoint of any format as one of the newest."""

import math
import re
from pathlib import Path
from typing import Any

import optree
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ppo_runner import recurrent_format_3
from ppo_runner.envs import POOL_SETTINGS
from ppo_runner.extension import Info
from ppo_runner.machine import torch_defaults
from ppo_runner.spaces import column_count

OLD_NAMES = (  # of weights in formats 1 to 3, and what takes their place
    ("^value_norm", "networks.value_norm"),
    (r"\.encoder\.", ".encoders.0."),
    (r"^networks\.(actor|critic)\.", r"networks.\1.layers."),
    (r"^networks\.(actor|critic)_head", r"networks.\1.head"),
    (r"^networks\.actions", "networks.actor.actions"),
)
# Formats 1 to 3 kept these among the weights too.
DROPPED = r"networks\.(outcomes|\w+_norm\.sums|actor\.actions\.(counts|start|strides))"


@torch_defaults()
def read(runner: Any, source: str | Path) -> Info:
    saved = runner.script.read_checkpoint(source)
    for migrate in (from_format_1, from_format_2, from_format_3)[saved["format"] - 1 :]:
        migrate(runner, saved)
    if saved["format"] <= 4 and "networks.memory.remember" in saved["agent"]:
        # The recurrent example passed make_envs then, even for a task that `env_id` named.
        saved["own_envs"] = saved["args"]["env_id"] == "custom"
    task = saved["task"]
    task.setdefault("seen", (0, len(task["fields"])))  # a script hides nothing, and does not say so
    task.setdefault("unseen", (0, 0))
    saved["format"] = runner.script.FORMAT
    return saved


def from_format_1(runner: Any, saved: Info) -> None:
    """It trained with plain Adam, and held NumPy's numbers, some of them as text."""
    script = runner.script

    def as_number(x: Any) -> Any:
        return script.parse_value(x) if isinstance(x, str) else script.plain(x)

    args = saved["args"]
    args["optimizer"] = "adam"
    if not runner.is_discrete:
        args["fence_coef"] = 0
    for name in args.keys() - {"env_id", "env_kwargs", "exp_name", "run_dir"}:
        args[name] = optree.tree_map(as_number, args[name])
    saved.update(global_step=int(saved["global_step"]), lr_scale=float(saved["lr_scale"]))


def from_format_2(runner: Any, saved: Info) -> None:
    """It held settings that had no effect, and did not say which were derived."""
    args = saved["args"]
    old = saved["task"]
    saved["derived"] = ["update_epochs", "gae_lambda"]
    saved.setdefault("own_envs", False)
    args["hidden_sizes"] = () if old["image"] else tuple(args["hidden_sizes"])
    if ":" not in args["env_id"]:
        for name in POOL_SETTINGS:
            args["env_kwargs"].pop(name, None)
    if args["env_id"].startswith("MetaWorld/") and not saved["own_envs"]:
        args["env_kwargs"].setdefault("partially_observable", True)

    # It had at most one image, and then no vector. It hid at most the last two parts.
    black = torch.zeros(old["image"], dtype=torch.uint8)
    images = [dict(low=black, high=black + 255, pad=False)] if old["image"] else []
    shapes = old.get("shapes", [])
    unseen = old["obs_size"] - old["actor_size"]
    last_size = column_count(old["fields"][-1], shapes[-1]) if shapes else unseen
    hidden_parts = 2 if unseen > last_size else min(unseen, 1)
    saved["task"] = dict(
        fields=old["fields"],
        shapes=shapes,
        images=images,
        obs_size=old["obs_size"],
        actions=old["actions"],
        seen=(0, len(old["fields"]) - hidden_parts),
        unseen=(0, unseen),
    )
    no_statistics = runner.script.Normaliser(0).state_dict(prefix="networks.obs_norm.")
    saved["agent"] = no_statistics | saved["agent"]


@torch.no_grad()
def from_format_3(runner: Any, saved: Info) -> None:
    """Its weights had other names and one flat optimiser, and its normalisers held sums."""
    script = runner.script
    if "networks.remember" in saved["agent"]:
        recurrent_format_3.add_memory_to_rows(runner, saved)
    args = saved["args"]
    args.pop("level_values", None)
    saved["derived"] = list(args.keys() & saved["derived"])
    saved["split_above"] = script.Optimizer.split_above if "blocks" in saved else math.inf
    for image in saved["task"]["images"]:  # they all held bytes
        image.update(low=image["low"].byte(), high=image["high"].byte())
    weights = {}
    for name, x in saved["agent"].items():
        for pattern, new in OLD_NAMES:
            name = re.sub(pattern, new, name)
        if not re.match(DROPPED, name):
            weights[name] = x
    batches = torch.tensor(saved["global_step"] / args["num_envs"] / args["num_steps"])
    weights["networks.obs_norm.batches"] = weights["networks.value_norm.batches"] = batches
    saved["agent"] = weights

    spare = runner.restore_agent(saved | {"global_step": 0, "fingerprint": None})
    before = torch.get_rng_state()
    with torch.random.fork_rng(devices=[]):
        spare.eval().networks(torch.zeros(1, spare.task.obs_size))
        if not before.equal(torch.get_rng_state()):  # the fingerprint's noise had no seed
            saved["fingerprint"] = None

    # Lay each of the optimiser's vectors over the spare agent's weights, and read it by learner.
    trained = {name: x for name, x in spare.named_parameters() if x.requires_grad}
    old = saved["optimizer"]
    saved["optimizer"] = state = {"learning_rate": old["learning_rate"]}
    for key in old.keys() & {"mean", "square"}:
        vector_to_parameters(old[key], [trained[name] for name in weights if name in trained])
        for learner, own in script.weights_by_learner(spare.networks).items():
            state[f"averages.{learner}.{key}"] = parameters_to_vector(own)
            state[f"averages.{learner}.steps"] = old["steps"]
