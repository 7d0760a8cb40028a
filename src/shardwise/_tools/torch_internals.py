"""The private API of PyTorch that only the tools use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

aten: Any = torch.ops.aten
MODULE_CALL = torch.nn.Module._call_impl.__code__
ENGINE_ENTRY = "_engine_run_backward"
current_node: Callable[[], Any] = torch._C._current_autograd_node
without_torch_function: Any = torch._C.DisableTorchFunction
subclasses_are_asked: Callable[[], bool] = torch._C._is_torch_function_enabled
without_dispatch_modes: Any = torch.utils._python_dispatch._disable_current_modes
read_scalar = aten._local_scalar_dense.default
fused_attention = aten._scaled_dot_product_flash_attention_for_cpu
fused_attention_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward


def schema_of(func: Any) -> Any:
    return func._schema
