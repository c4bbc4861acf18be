"""Observation spaces beyond a script's: nested ones, masks, images beside vectors, hidden parts."""

import dataclasses
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict, Space, Tuple
from torch import Tensor

from ppo_runner import actions
from ppo_runner.extension import ScriptClass
from ppo_runner.machine import torch_defaults

Parts = list[tuple[list, Any]]  # the arrays in a nested space, each with the keys that lead to it


@dataclasses.dataclass
class Task(ScriptClass):
    """The script's `Task`. A row holds the images, then any mask, then the other parts.

    What only the critic may see stands at the two ends: its images first, and its other parts last.
    """

    seen: Sequence[int]  # (start, stop): the actor sees fields[start:stop]
    unseen: Sequence[int]  # how many columns of a row only the critic sees: (before, after)

    packs_bytes = False  # whether `columns` gives rows for the rollout, as small as they can be

    def visible(self) -> slice:
        """The networks' features that the actor may read."""
        return slice(self.seen[0] * self.script.NatureCNN.features, -self.unseen[1] or None)

    def for_actor(self: Any) -> Any:
        """The layout without what only the critic may see."""
        seen = slice(*self.seen)
        parts = dict(fields=self.fields[seen], shapes=self.shapes[seen], images=self.images[seen])
        size = self.obs_size - sum(self.unseen)
        return dataclasses.replace(self, **parts, obs_size=size, unseen=(0, 0))

    def actor_view(self) -> object:
        """Which parts the actor sees, and which kind of mask it obeys."""
        return {str(keys) for keys, _ in self.for_actor().fields}, self.actions.get("mask") or None

    def parts(self, obs: Any) -> list[Tensor]:
        parts = super().parts(obs)
        # A simulator on a GPU may give some parts, such as a mask, as NumPy arrays.
        devices = [x.device for x in parts if not x.is_cpu]
        return [x.to(devices[0]) for x in parts] if devices else parts

    def is_batch(self, parts: list[Tensor]) -> bool:
        """Whether these are the parts of a batch, or of one observation. All else is refused."""
        shapes = [list(x.shape) for x in parts]
        if shapes != self.shapes and all(shapes) and self.fits([shape[1:] for shape in shapes]):
            return True
        # Where the shapes are not known, one matrix cannot be told from a batch of wrong rows.
        is_clear = self.shapes or self.images or len(shapes) > 1 or len(shapes[0]) < 2
        right = self.shapes or f"a row of {self.obs_size} numbers"
        self.script.require(
            is_clear and self.fits(shapes),
            f"an observation has shapes {shapes}: give {right}, or a batch",
        )
        return False

    def fits(self, shapes: list[list[int]]) -> bool:
        """Whether the parts of one observation may have these shapes. Any may come flattened."""
        if shapes == self.shapes:
            return True
        for given, right in zip(shapes, self.shapes, strict=False):
            if given != right and (len(given) > 1 or math.prod(given) != math.prod(right)):
                return False
        return sum(map(column_count, self.fields, shapes)) == self.obs_size

    # The rollout keeps each observation as one row of one type. As floats, images of bytes would
    # take four times the memory. So beside such images, each float is stored as its four bytes.

    def columns(self, parts: list[Tensor]) -> list[Tensor]:
        columns = super().columns(parts)
        if not (self.packs_bytes and {x["low"].dtype for x in self.images} == {torch.uint8}):
            return columns
        images = [x.to(torch.uint8) for x in columns[: len(self.images)]]
        vectors = [as_dense(x).view(torch.uint8) for x in columns[len(self.images) :] if x.numel()]
        return images + vectors

    def split(self, rows: Tensor) -> tuple[list[Tensor], Tensor]:
        if rows.dtype != torch.uint8 or not self.vector_size:
            return super().split(rows)
        *images, vector = rows.split([*self.pixels, 4 * self.vector_size], dim=-1)
        return images, as_dense(vector).view(torch.float32)


def as_dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def column_count(field: tuple[list, list[int]], shape: list[int]) -> int:
    first, stop = field[1] or (0, 1)
    return math.prod(shape) * (stop - first)


@torch_defaults()
def describe(runner: Any, space: Any, action_space: Any, saved: Any) -> Task:
    """Lay the spaces out as a row. For a new run, refuse spaces that could be read in two ways."""
    script = runner.script
    everything = leaves(script, space, [], strict=not saved)
    hidden = [part for part in everything if {"critic", "privileged_state"} & set(part[0])]
    shown = [part for part in everything if part not in hidden]
    masks = masks_in(shown)
    others = [part for part in shown if part not in masks]
    script.require(
        saved or masks or (others and not masks_in(hidden)),
        "the actor needs an observation, and any action_mask: move them out to it",
    )

    # These stay plain numbers, not images or one-hot: masks, and what a saved network took as such.
    as_numbers = [keys for keys, _ in masks]
    if saved:
        as_numbers += [keys for keys, one_hot in saved.fields[len(saved.images) :] if not one_hot]
    images = [(keys, x) for keys, x in hidden + others if script.is_image(x)]
    images = [part for part in images if part[0] not in as_numbers]
    parts = images + [part for part in masks + others + hidden if part not in images]
    layout = script.lay_out(
        [(keys, SimpleNamespace(shape=x.shape) if keys in as_numbers else x) for keys, x in parts],
        actions.describe(runner, action_space, [] if saved else masks),
    )

    sizes = list(map(column_count, layout.fields, layout.shapes))
    start = sum(part in hidden for part in images)
    stop = start + len(shown)
    hiding = dict(seen=(start, stop), unseen=(sum(sizes[:start]), sum(sizes[stop:])))
    task = runner.Task.from_saved(vars(layout) | hiding)
    if not saved:
        return task
    saved = dataclasses.replace(saved, actions=task.actions | saved.actions)  # old runs knew less
    if "mask" in saved.actions:
        task.actions["mask"] = saved.actions["mask"]
    return task.kept_as(saved)


def masks_in(parts: Parts) -> Parts:
    return [part for part in parts if "action_mask" in part[0]]


def leaves(script: Any, space: Any, keys: list, strict: bool = False) -> Parts:
    if isinstance(space, Dict | Tuple):
        inner = dict(space.items() if isinstance(space, Dict) else enumerate(space))
        script.require(
            not strict or "critic" not in inner or inner.keys() & {"actor", "policy"},
            "an observation has `critic`, but no `actor` or `policy`: "
            "call it privileged_state to hide it from the actor, or else give it another name",
        )
        return [x for key in inner for x in leaves(script, inner[key], [*keys, key], strict)]
    script.require(
        isinstance(space, Space) and space.shape is not None,
        f"obs{keys or ''} is a {type(space).__name__} space: "
        "make that a gymnasium.spaces.Box, or filter it out",
    )
    return [(keys, space)]


def on_host(x: Any) -> np.ndarray:
    """An array, also of a tensor on a GPU."""
    return x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x)
