"""ZeRO stage 3: shard a model's parameters, and set its modules up to gather them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shardwise import _internals
from shardwise._autograd import unsharded
from shardwise._comm import collectives, world
from shardwise._comm.mesh import ProcessMesh, grid_of
from shardwise._layout.layout import Layout
from shardwise._parallel import ties
from shardwise._parallel.derived import parametrizations_of
from shardwise._parallel.parallelize import parallelize
from shardwise._parallel.zero import layouts
from shardwise._parallel.zero.calls import Hooks, parameters_of, recover
from shardwise._parallel.zero.layers import find_layers
from shardwise._parallel.zero.optimizer import is_sharded
from shardwise._parallel.zero.pool import pool
from shardwise._parallel.zero.units import Slot, Unit
from shardwise._reshard.run import my_peers
from shardwise._tensor import convert, memory, provenance
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.offload import is_on_host
from shardwise._utils import scopes

_Model = TypeVar("_Model", bound=nn.Module)


@scopes.inside("fully_shard")
def fully_shard(
    model: _Model,
    mesh: ProcessMesh,
    dim_name: str | Sequence[str],
    *,
    compute_dtype: torch.dtype | None = None,
    layers: Iterable[nn.Module] | None = None,
    offload: bool = False,
) -> _Model:
    """Shard a model's parameters in place, on top of any sharding that they have: ZeRO stage 3.

    A layer's weights are gathered for its call and again for its backward. Gradients and optimizer state are sharded
    as the parameters are. Each parameter stays the same object, and a second call shards only those added since.

    It communicates: call it on every rank, which all take the first rank's parameters and buffers. A model on `meta`
    stays there, and needs no communication.

    Args:
        model: Any module, after `parallelize` if it has a plan.
        mesh: The mesh that has the dims.
        dim_name: The mesh dim to shard along, or a list of them. A parameter that a plan has sharded along one of them
            stays so while it is used, and is divided along the others.
        compute_dtype: The dtype in which modules see their floating point weights, and layers their floating point
            inputs. By default nothing is cast.
        layers: The modules whose weights are gathered together. By default the items of module lists and sequences,
            and other modules of 1 MiB or more.
        offload: Keep the shards, their gradients and the optimizer's state in pinned host memory, and step them on the
            CPU. It changes nothing on CPU ranks.

    Returns:
        The same model.

    Raises:
        ValueError: If an argument does not fit the model or the mesh, or a parameter cannot be sharded in place.
            Nothing has changed then.

    Examples:
        >>> model = sw.fully_shard(nn.Linear(4, 8), sw.init_mesh(dp=2), "dp")
        >>> model(torch.ones(3, 4)).sum().backward()
        >>> model.weight.shape, model.weight.grad.local().shape
        (torch.Size([8, 4]), torch.Size([4, 4]))
    """
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"fully_shard takes a torch.nn.Module, not a {type(model).__name__}; for an optimizer use shard_optimizer"
        )
    grid = grid_of(mesh)
    dims = layouts.checked_dims(grid, dim_name)
    if compute_dtype is not None and not (isinstance(compute_dtype, torch.dtype) and compute_dtype.is_floating_point):
        raise ValueError(f"compute_dtype is {compute_dtype!r}; give a floating point dtype, such as torch.bfloat16")
    chosen = find_layers(model) if layers is None else _checked_layers(model, layers)

    plan: dict[str, Any] = {}
    placed: list[tuple[DistTensor, Layout]] = []
    fresh: dict[int, layouts.Dims] = {}
    for name, parameter in model.named_parameters():
        if layouts.GATHERED_ALONG in vars(parameter):
            continue
        layouts.check_mesh(parameter, name, grid, dims)
        full, order = layouts.layout_of(parameter, grid)
        sharding = layouts.divided(full, order, dims)
        if not isinstance(parameter, DistTensor):
            plan[name] = sharding.placements
        elif sharding is not full and _internals.gradient_hooks(parameter._local):
            raise ValueError(f"{name} has gradient hooks, which expect its layout; register them after fully_shard")
        else:
            placed.append((parameter, sharding))
        fresh[id(parameter)] = layouts.free_dims(full, dims)

    ties.refuse_shared_memory(model, fresh)
    parallelize(model, mesh, plan)
    for distributed, sharding in placed:
        _shard_further(distributed, sharding)
    _install(model, {id(layer) for layer in (model, *chosen)}, fresh, dims, compute_dtype, offload)
    _watch_optimizers()
    return model


def _checked_layers(model: nn.Module, layers: Iterable[nn.Module]) -> list[nn.Module]:
    if not isinstance(layers, Iterable) or isinstance(layers, str):
        raise ValueError(f"layers takes a list of the model's modules, not this {type(layers).__name__}")
    chosen, known = list(layers), {id(module) for module in model.modules()}
    for position, layer in enumerate(chosen):
        if id(layer) not in known:
            raise ValueError(
                f"item {position} of layers, a {type(layer).__name__}, is no module of this model; "
                "pass the modules themselves, as in layers=model.blocks"
            )
    return chosen


def _shard_further(parameter: DistTensor, sharding: Layout) -> None:
    whole = parameter._spec.layout
    replicas = my_peers(whole.grid, [axis for axis in range(whole.grid.ndim) if axis not in whole.sharded_axes])
    if collectives.has_values(parameter._local):
        collectives.broadcast(parameter._local, replicas)
    provenance.restart(parameter)
    if sharding is not whole:
        memory.use_memory_of(parameter, convert.resharded(parameter.detach(), sharding))


def _install(
    model: nn.Module,
    layers: set[int],
    fresh: dict[int, layouts.Dims],
    dims: layouts.Dims,
    dtype: torch.dtype | None,
    offload: bool,
) -> None:
    units: dict[int, Unit] = {}  # by parameter: a tied one belongs to the first layer that has it
    visited = set()
    offload = offload and (world.device().type != "cpu" or world.current.is_dry_run)

    def visit(path: str, module: nn.Module, layer: tuple[Hooks, Unit] | None) -> None:
        if id(module) in visited or next(module.parameters(), None) is None:
            return
        visited.add(id(module))
        hooks = _hooks_of(module, dtype)
        if layer is None or id(module) in layers:
            hooks.is_layer, layer = True, (hooks, Unit(f"{type(model).__name__}{path}", offload))
        # The kernels that update running statistics want the weights in the statistics' dtype.
        seen_as = None if getattr(module, "track_running_stats", False) else dtype
        common = tuple(dim for dim in dims if all(dim in fresh.get(id(each), dims) for each in module.parameters()))
        parameters = parameters_of(module, Slot(layer[1], {}, "", seen_as, common))
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if id(parameter) in fresh and isinstance(parameter, DistTensor):
                unit = units.setdefault(id(parameter), layer[1])
                parameters.add_slot(Slot(unit, parameters, name, seen_as, fresh[id(parameter)]))
                vars(parameter)[layouts.GATHERED_ALONG] = fresh[id(parameter)]
                if unit not in layer[0].units:
                    layer[0].units.append(unit)
                if offload:
                    layouts.offload_parameter(parameter)
        for name, child in module.named_children():
            visit(f"{path}.{name}", child, layer)
        parameters.lists = [parameters_of(each, parameters.template) for each in parametrizations_of(module)]

    visit("", model, None)


def _hooks_of(module: nn.Module, dtype: torch.dtype | None) -> Hooks:
    hooks: Hooks | None = vars(module).get("_shardwise_zero")
    if hooks is None:
        hooks = vars(module)["_shardwise_zero"] = Hooks(dtype, is_layer=False)
        _internals.hook_around(module, hooks.enter, hooks.leave)
    return hooks


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_place_state)
    register_optimizer_step_post_hook(_pin_state)


@scopes.inside("fully_shard")
def _place_state(optimizer: Optimizer, *_: Any) -> None:
    """State that was loaded or made before sharding would stay replicated, and have the gradients gathered to it."""
    recover()
    if pool.holders:  # a step inside a forward or backward pass
        for group in optimizer.param_groups:
            unsharded.restore(*group["params"])
    if not is_sharded(optimizer):
        for parameter, state in optimizer.state.items():
            if type(parameter) is DistTensor and layouts.GATHERED_ALONG in vars(parameter):
                layouts.place_state(state, parameter._spec.layout)
                if is_on_host(parameter._local):
                    layouts.offload_state(state)


def _pin_state(optimizer: Optimizer, *_: Any) -> None:
    for parameter, state in optimizer.state.items() if world.device().type != "cpu" else ():
        if type(parameter) is DistTensor and layouts.GATHERED_ALONG in vars(parameter) and parameter._local.is_cpu:
            layouts.pin_state(state)
