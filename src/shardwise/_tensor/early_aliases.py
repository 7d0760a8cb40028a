"""Names like `relu = Relu.apply` from before shardwise was imported.

From torch 2.14 on they are native methods, which no wrapper reaches. Given DistTensors, they would lose the gradient.
"""

from __future__ import annotations

import functools
import gc
import sys
from types import BuiltinMethodType, ModuleType
from typing import Any

import torch

from shardwise import _internals
from shardwise._tensor.dist_tensor import DistTensor


def take_over() -> None:
    """Bind modules' names again. Those that lie elsewhere, as in a closure, raise when they meet a DistTensor."""
    functions = {alias.__self__ for alias in gc.get_objects() if _is_alias(alias)}
    for function in functions:
        _guard(function)
    for module in list(sys.modules.values()) if functions else ():
        names = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}  # it may be lazy
        names.update({name: alias.__self__.apply for name, alias in names.items() if _is_alias(alias)})


def _is_alias(value: Any) -> bool:
    is_apply = type(value) is BuiltinMethodType and value.__name__ == "apply"
    return is_apply and isinstance(value.__self__, type(torch.autograd.Function))


def _guard(function: Any) -> None:
    name = "setup_context" if _internals.has_setup_context(function) else "forward"
    method = getattr(function, name)

    @functools.wraps(method)
    def guarded(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if name == "setup_context" else args
        # A call that was intercepted has the node of a bridge.
        if type(ctx) is _internals.node_class_of(function) and DistTensor in map(type, inputs):
            raise RuntimeError(
                f"{function.__qualname__}.apply was stored before shardwise was imported, so its gradient would be "
                "lost; import shardwise before the code that stores it"
            )
        return method(ctx, *args, **kwargs)

    setattr(function, name, staticmethod(guarded))
