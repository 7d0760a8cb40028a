"""The net under everything that reaches a DistTensor without passing `__torch_function__`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._rules.arguments import leaves
from shardwise._tensor.dist_tensor import DistTensor


def refuse_transformed(plain: Tensor) -> None:
    """Called for a plain operand while torch.func or forward-mode AD is active."""
    if _internals.transforms_are_active():
        raise unsupported("A torch.func transform (vmap, grad, jvp, ...)")
    if torch.autograd.forward_ad.unpack_dual(plain).tangent is not None:
        raise unsupported("Forward-mode AD")


def unsupported(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} does not work with DistTensors, because it would not see their communication; "
        "use torch.autograd.grad, or apply it to x.full(), or to the blocks inside shardwise.local_map"
    )


def _through_the_fallback(call_script: Callable[..., Any]) -> Callable[..., Any]:
    """TorchScript never asks its arguments, and drops the text of an error raised below it. So it gets whole ones."""
    run_script = functools.partial(call_script)  # with no Python body to open up
    run_script.__name__ = "TorchScript"  # type: ignore[attr-defined]

    def call(*args: Any, **kwargs: Any) -> Any:
        if leaves(DistTensor, (args, kwargs)):
            return dispatch.dispatch(run_script, args, kwargs)
        return call_script(*args, **kwargs)

    return call


_internals.intercept_scripts(_through_the_fallback)


def run_below_autograd(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """C++ callers and `torch.as_tensor` arrive here. Values can be served, but the graph is lost."""
    tensors = leaves(Tensor, (args, kwargs))
    keeps_history = func.overloadpacket is not torch.ops.aten.detach
    if keeps_history and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError(
            f"{func} reached a DistTensor below autograd, as from C++ or torch.as_tensor, and would lose "
            "its gradient; call the op from Python (x.to(dtype) for a cast), use shardwise.register_rule, or detach()"
        )
    with _internals.above_autograd(), torch.no_grad():
        return dispatch.dispatch(func, args, kwargs)


from shardwise._tensor import dispatch  # noqa: E402 (dispatch needs this module's errors)
