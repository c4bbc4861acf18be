"""The machine and the process: devices, libraries and torch's global defaults."""

import ctypes
import importlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch.utils._triton import has_triton


def check_device(script: Any, args: Any) -> None:
    """Refuse a GPU that this torch cannot use, and a machine on which it cannot compile."""
    device = script.pick_device(args)
    fix = "install a build for this card, or pass --no-cuda"
    with script.explained("torch cannot use the GPU", fix):
        torch.ones(1, device=device).exp().item()
    if not args.compile:
        return
    script.require(
        device == "cpu" or has_triton(),
        "torch.compile needs Triton, and a GPU that it supports: install it, or pass --no-compile",
    )
    fix = "set TORCHINDUCTOR_CACHE_DIR to a folder that you can write to, or pass --no-compile"
    with script.explained("torch.compile has no cache", fix, OSError):
        importlib.import_module("torch._dynamo")  # which makes that folder


@contextmanager
def torch_defaults() -> Iterator[None]:
    """New tensors are float32 on the CPU for a while, whatever the calling program has set."""
    with torch.device("cpu"), ExitStack() as restore:
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


@cache
def load_egl() -> bool:
    """Whether MuJoCo can render. On Linux it exits the process unless EGL precedes envpool."""
    with suppress(ImportError):
        importlib.import_module("triton")  # which would crash if it came after Mesa has drawn
    if "envpool" not in sys.modules:
        with suppress(OSError):
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    return sys.platform != "linux" or hasattr(ctypes.CDLL(None), "eglGetDisplay")


def return_free_memory() -> None:
    """Have glibc, where there is one, hand back to the system what Python and torch have freed."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
