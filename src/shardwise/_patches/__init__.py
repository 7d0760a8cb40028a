"""Every lasting change to torch or another library, in one table. Without a DistTensor, each does what it did."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise import _internals
from shardwise._autograd import backward, node_hooks, replicas
from shardwise._comm import agreement, world
from shardwise._dispatch import below_autograd, queries
from shardwise._ops import flex_attention
from shardwise._patches import adam, checkpoint_inputs, encoder, functions, module_state, muon, plain_tensors
from shardwise._patches.compiler import COMPILER, HOOK_GUARDS
from shardwise._patches.libraries import LIBRARIES
from shardwise._tensor import assigned
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils.patching import Patch, around


def _with_dist_tensor(types: list[type]) -> list[type]:
    types.append(DistTensor)  # in place, as other modules hold the list
    return types


def _eagerly(function: Any) -> Any:
    """The change after which calls go to `function(original, ...)`, out of torch.compile's sight."""
    _internals.run_eagerly(function)
    return around(function)


# In the order in which they are installed: what would lose values or gradients, what is for speed, other libraries.
TABLE = [
    Patch("torch.autograd", "_engine_run_backward", _eagerly(backward.run_engine)),
    Patch("torch.autograd.function", "_SingleLevelFunction.apply", functions.intercept_base),
    Patch("torch.autograd.function", "Function.apply", functions.intercept_native),
    Patch("torch", "_C.ScriptFunction.__call__", below_autograd.through_the_fallback),
    Patch("torch", "_C.ScriptMethod.__call__", below_autograd.through_the_fallback),
    Patch("torch", "to_dlpack", queries.guard_dlpack),
    Patch("torch.utils.dlpack", "to_dlpack", queries.guard_dlpack),
    # Older releases save a checkpoint's inputs through a Function.
    Patch("torch.utils.checkpoint", "_CheckpointFrame.save_inputs", around(checkpoint_inputs.save), is_optional=True),
    Patch("torch.utils.checkpoint", "_CheckpointFrame.get_inputs", around(checkpoint_inputs.restore), is_optional=True),
    Patch("torch.nn", "TransformerEncoder.forward", around(encoder.forward)),
    Patch("torch.nn", "Module.load_state_dict", around(module_state.load_state_dict)),
    Patch("torch.nn.utils.parametrize", "_maybe_set", around(module_state.set_parametrized)),
    Patch("torch.optim.optimizer", "_foreach_supported_types", _with_dist_tensor),
    Patch("torch.utils._foreach_utils", "_foreach_supported_types", _with_dist_tensor),
    Patch(torch.optim.Adam.__module__, "adam", around(adam.update)),
    Patch("torch.autograd", "Variable.__new__", plain_tensors.guard_variable),
    Patch("torch.nn.attention.flex_attention", "create_mask", around(flex_attention.create_mask)),
    Patch("torch.optim._muon", "_single_tensor_muon", around(muon.update)),
    *COMPILER,
    *LIBRARIES,
]
# These cost plain tensors some time, so they wait for the first mesh, before which there is no DistTensor.
WITH_FIRST_MESH = [
    Patch("torch", "Tensor.data", plain_tensors.guard_data),
    Patch("torch", "Tensor.grad", plain_tensors.guard_grad),
    Patch("torch.autograd", "Function._register_hook", node_hooks.guard_registration),
    HOOK_GUARDS,
]
# This costs every storage some time, so it waits for the first plain tensor that a DistTensor is kept in step with.
WITH_FIRST_TIE = Patch("torch", "UntypedStorage", plain_tensors.watch_storages)


@functools.cache
def _install_with_first_mesh() -> None:
    for patch in WITH_FIRST_MESH:
        patch.install()
    _internals.run_eagerly(replicas.before_step)
    register_optimizer_step_pre_hook(replicas.before_step)


@functools.cache
def install() -> None:
    for patch in TABLE:
        patch.install()
    world.on_connect += [_install_with_first_mesh, agreement.install]
    assigned.on_first_plain_tie.append(WITH_FIRST_TIE.install)
