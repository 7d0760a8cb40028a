"""The libraries' own `save_pretrained` refuses a cut model, before it writes or communicates."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

from shardwise._parallel.foreign.imports import after_import
from shardwise._tensor.dist_tensor import DistTensor


@functools.cache
def guard_stock_saving() -> None:
    after_import("transformers.modeling_utils", functools.partial(_guard, "PreTrainedModel"))
    after_import("peft.peft_model", functools.partial(_guard, "PeftModel"))


def _guard(class_name: str, module: ModuleType) -> None:
    owner = getattr(module, class_name)
    stock = owner.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(model, *args, **kwargs).arguments
        state = kwargs.get("state_dict", given.get("state_dict"))
        if any(isinstance(value, DistTensor) for value in (model.parameters() if state is None else state.values())):
            raise ValueError(
                "a model's own save_pretrained writes from one rank, which holds only a part of a cut model; "
                "call shardwise.hf.save_pretrained(model, folder) on every rank"
            )
        return stock(model, *args, **kwargs)

    owner.save_pretrained = save_pretrained
