"""Gives each exported node the true path of its module, in a model that holds one module under two names.

For such a model ``torch.export`` infers paths from attribute accesses. It gets them wrong behind a bound
method: in a fused YOLO, whose blocks share one activation, every convolution is named just ``conv``.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import fx, nn
from torch.export import ExportedProgram
from torch.fx.traceback import annotate, preserve_node_meta

from trt_quant.common.text import class_name

_KEY = "trt_quant_module_stack"


@contextlib.contextmanager
def tracking_paths(model: nn.Module) -> Iterator[None]:
    """Hook a borrowed model so that tracing notes the running modules, under their first names."""
    named = list(model.named_modules())
    is_shared = len(named) < sum(1 for _ in model.named_modules(remove_duplicate=False))
    # A graph's nodes already remember the modules that they came from.
    if not is_shared or any(isinstance(module, fx.GraphModule) for _, module in named):
        yield
        return
    root = {"": ("", class_name(type(model)))}
    running: list[tuple[dict[str, tuple[str, str]], contextlib.ExitStack]] = []
    calls: Counter[str] = Counter()

    def enter(path: str, kind: str, *_: Any) -> None:
        calls[path] += 1
        stack = {**(running[-1][0] if running else root), f"{path}@{calls[path]}": (path, kind)}
        running.append((stack, contextlib.ExitStack()))
        running[-1][1].enter_context(annotate({_KEY: stack}))

    def leave(*_: Any) -> None:
        running.pop()[1].close()

    for path, module in named[1:]:
        module.register_forward_pre_hook(
            functools.partial(enter, path, class_name(type(module))), prepend=True
        )
        module.register_forward_hook(leave, always_call=True)
    with preserve_node_meta():
        yield


def apply_tracked_paths(program: ExportedProgram) -> None:
    """Replace export's module stacks with those that `tracking_paths` noted."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if (stack := node.meta.get("custom", {}).get(_KEY)) is not None:
                node.meta["nn_module_stack"] = dict(stack)
