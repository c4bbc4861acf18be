"""A stand-in for CUDA graphs on a CPU.

Like a real graph it runs nothing while it records, refuses to read a tensor meanwhile, and replays
on the memory that it recorded. It cannot show a race between streams.
"""

import contextlib
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero}


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Graph(TorchDispatchMode):
    recording = None
    replays = 0
    alive = weakref.WeakSet()

    def __init__(self):
        super().__init__()
        Graph.alive.add(self)
        self.tape = []
        self.before = []  # what the recorded operations overwrote

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket not in READS, f"{op} reads a tensor while a graph is recorded"
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs or {})
        return self.record(op, args, kwargs or {})

    def record(self, op, args, kwargs):
        self.before += [(x, x.clone()) for x in tensors_in(args)]
        result = op(*args, **kwargs)
        self.tape.append((op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs, result))))
        return result

    def replay(self):
        Graph.replays += 1
        for op, args, kwargs, result in self.tape:
            for kept, new in zip(tensors_in(result), tensors_in(op(*args, **kwargs)), strict=True):
                if kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@contextlib.contextmanager
def capture(graph, *rest, **options):
    with torch.random.fork_rng([]), mock.patch.object(Graph, "recording", graph), graph:
        yield
    for x, before in reversed(graph.before):
        if not torch.equal(x, before) and 0 not in x.stride():
            x.data.copy_(before)
    graph.before.clear()


def install(monkeypatch, fuse):
    """Without `fuse`, a traced function runs as it is, which needs no C++ compiler."""
    generate = torch._inductor.compile

    def compile_as_one_operation(
        graph, examples, options
    ):  # generated kernels go around the dispatcher
        kernels = generate(graph, examples, options)

        def run(*inputs):
            with _disable_current_modes():
                return Graph.recording.record(kernels, inputs, {})

        return lambda *inputs: run(*inputs) if Graph.recording else kernels(*inputs)

    compile = compile_as_one_operation if fuse else lambda graph, *_: graph.forward
    monkeypatch.setattr(torch._inductor, "compile", compile)
    monkeypatch.setattr(Graph, "replays", 0)
    monkeypatch.setattr(Graph, "alive", weakref.WeakSet())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    for name in ["Stream", "current_stream"]:
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
