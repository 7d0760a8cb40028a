"""The LoRA adapters of peft follow their base layer's cut.

Beside a layer that is cut by outputs, `B` is cut alike, and beside one cut by inputs, `A`. Only the narrow activation
between the two then travels. Left whole, they would have each layer's output or its gradient gathered.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise import _internals
from shardwise._comm import collectives, world
from shardwise._layout.cut import WHOLE
from shardwise._layout.layout import Layout
from shardwise._parallel.foreign.imports import after_import
from shardwise._parallel.foreign.models import grids_of, ranks_of
from shardwise._parallel.zero import layouts
from shardwise._tensor import convert, memory
from shardwise._tensor.dist_tensor import DistTensor


@functools.cache
def watch_peft() -> None:
    """From now on, adapters that are added to a cut model get the first rank's values, and are cut."""
    tuning = ("inject_adapter", "_unload_and_optionally_merge")
    after_import("peft.tuners.tuners_utils", functools.partial(_adapt_methods, "BaseTuner", tuning))
    after_import("peft.peft_model", functools.partial(_adapt_methods, "PeftModel", ["_setup_prompt_encoder"]))
    after_import("peft.tuners.lora.layer", _adapt_bare_weights)


def follow_base_layers(model: nn.Module) -> None:
    """Cut the adapters that are still plain. It does not communicate."""
    for layer in model.modules():
        if hasattr(layer, "lora_A") and hasattr(layer, "get_base_layer"):
            _follow(layer)


def _follow(layer: Any) -> None:
    base, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    parameters = _internals.parameters_of(base)
    weight = parameters.get(name)
    if not isinstance(weight, DistTensor):
        return
    layout = weight._spec.layout
    if slot := getattr(parameters, "slots", {}).get(name):  # the layer never computes in ZeRO's cut
        layout = layouts.undivided(layout, slot[0].dim_name)
    for factor, dim, base_dim in _factors(layer, weight.ndim):
        is_waiting = type(factor) is nn.Parameter and factor.is_meta == weight.is_meta and _internals.can_swap(factor)
        if is_waiting and layout.cuts[base_dim] and factor.shape[dim] == weight.shape[base_dim]:
            cuts = [layout.cuts[base_dim] if each == dim else WHOLE for each in range(factor.ndim)]
            cut = convert.resharded(factor.detach(), Layout(layout.grid, factor.shape, cuts))
            vars(cut.requires_grad_(factor.requires_grad)).update(memory.user_attributes(factor), _is_param=True)
            cut.grad = factor.grad
            torch.utils.swap_tensors(factor, cut)


def _factors(layer: Any, ndim: int) -> Iterator[tuple[Tensor, int, int]]:
    """Each parameter, with its dim that stands for a dim of the base weight, and that dim."""
    if hasattr(layer, "parameter_name") and ndim == 3:  # stacked experts
        outputs, inputs = (1, 2) if getattr(layer, "_did_swap_in_out_features", False) else (2, 1)
    else:
        outputs, inputs = (1, 0) if getattr(layer, "fan_in_fan_out", False) or layer.lora_embedding_A else (0, 1)
    yield from ((factor, 1, inputs) for factor in (*layer.lora_A.parameters(), *layer.lora_embedding_A.values()))
    yield from ((factor, 0, outputs) for factor in (*layer.lora_B.parameters(), *layer.lora_embedding_B.values()))


def _adapt_methods(class_name: str, names: Sequence[str], module: ModuleType) -> None:
    owner = getattr(module, class_name)
    for name in names:
        if method := getattr(owner, name, None):
            setattr(owner, name, _for_cut_models(method))


def _for_cut_models(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(tuner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (ranks := ranks_of(grids_of(tuner))):
            return method(tuner, *args, **kwargs)
        before = {id(parameter): parameter for parameter in tuner.parameters()}
        with _ComparableAddresses():
            result = method(tuner, *args, **kwargs)
        # Ranks that were not seeded alike have drawn different adapters.
        for new in tuner.parameters():
            if id(new) not in before and type(new) is nn.Parameter and not new.is_meta and world.rank() in ranks:
                collectives.broadcast(new, ranks)
        follow_base_layers(tuner)
        return result

    return run


def _adapt_bare_weights(module: ModuleType) -> None:
    """To adapt a weight that is no layer's, peft takes it out of its module for each call, which would undo ZeRO."""
    wrapper: Any = getattr(module, "ParamWrapper", None)
    if stock := getattr(wrapper, "_activate_lora", None):

        def activate(layer: Any, adapters: list[str]) -> Any:
            return (_with_deltas if isinstance(layer.get_param(), DistTensor) else stock)(layer, adapters)

        wrapper._activate_lora = activate


@contextlib.contextmanager
def _with_deltas(layer: Any, adapters: list[str]) -> Iterator[None]:
    """An attribute hides the parameter of the same name."""
    attributes, name = vars(layer.get_base_layer()), layer.parameter_name
    deltas = [layer.get_delta_weight(adapter) for adapter in adapters if adapter in layer.lora_A]
    attributes[name] = sum(deltas, layer.get_param())
    try:
        yield
    finally:
        attributes.pop(name, None)


class _ComparableAddresses(TorchFunctionMode):
    """peft finds ties by comparing addresses, which DistTensors do not have."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.data_ptr and isinstance(args[0], DistTensor):
            return id(args[0]._local.untyped_storage())  # which an empty block has too
        return func(*args, **(kwargs or {}))
