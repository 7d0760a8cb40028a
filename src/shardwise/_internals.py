"""PyTorch's private API, so that a new release of torch is checked against one file (and `_comm/c10d.py`)."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import operator
import os
import struct
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy
import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.fake_tensor import UnsupportedOperatorException as UnsupportedOperatorException
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

_Function = TypeVar("_Function", bound=Callable[..., Any])
_C: Any = torch._C
_autograd: Any = torch.autograd
_forward_ad: Any = torch.autograd.forward_ad
_PACKAGE = os.path.dirname(__file__)

TensorBase: Any = _C.TensorBase
FunctionBase: Any = _C._FunctionBase
view_as_copy: Callable[..., Tensor] = torch.ops.aten._unsafe_view.default
norms: Callable[..., Sequence[Tensor]] = torch._foreach_norm
is_left_aligned: Callable[[Tensor, Tensor], bool] = torch._nested_tensor_from_mask_left_aligned
assert_later: Callable[..., None] = torch._assert_async
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
current_graph_task: Callable[[], int] = _C._current_graph_task_id
transforms_are_active: Callable[[], bool] = _C._are_functorch_transforms_active
without_subclass_dispatch: Any = _C.DisableTorchFunctionSubclass
with_subclass_dispatch: Any = _C._EnableTorchFunction
no_torch_function: Any = _C._disabled_torch_function_impl
without_transforms: Any = torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack
without_torch_function: Any = _C.DisableTorchFunction
subclasses_are_asked: Callable[[], bool] = _C._is_torch_function_enabled
without_dispatch_modes: Any = torch.utils._python_dispatch._disable_current_modes
saved_tensor_hooks: Callable[[], object] = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)
current_node: Callable[[], Any] = _C._current_autograd_node
read_scalar: Any = torch.ops.aten._local_scalar_dense.default
fused_attention: Any = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
fused_attention_backward: Any = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
flash_attention: Any = torch.ops.aten._scaled_dot_product_flash_attention
flash_attention_backward: Any = torch.ops.aten._scaled_dot_product_flash_attention_backward
efficient_attention: Any = torch.ops.aten._scaled_dot_product_efficient_attention
efficient_attention_backward: Any = torch.ops.aten._scaled_dot_product_efficient_attention_backward
choose_attention: Any = torch._fused_sdp_choice
grouped_product: Any = torch.ops.aten._grouped_mm.default
# Before, the object for the node of a Function that is written in Python did not keep that node alive.
NODES_ARE_OWNED = torch.__version__ >= "2.13"
# A module's call, and the entry to the autograd engine.
MODULE_CALL = torch.nn.Module._call_impl.__code__
ENGINE_ENTRY = "_engine_run_backward"


# ---- tensors


def entry_nodes(tensor: Tensor) -> list[Any]:
    """The nodes that take a tensor's gradient. After a write to a view, that is its base's."""
    tracked = [found for found in (tensor, tensor._base) if found is not None and found.requires_grad]
    return [torch.autograd.graph.get_gradient_edge(found).node for found in tracked]


def generator_bytes(generator: torch.Generator, most: int = sys.maxsize) -> bytes:
    """The generator's state, read without an op that a mode could see."""
    with without_torch_function():
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), min(state.numel(), most))


def twister_of(generator: torch.Generator) -> tuple[Any, int]:
    """A CPU generator's block of 624 words, as an array, and how many of them it has used."""
    state = generator_bytes(generator)
    (left,) = struct.unpack_from("i", state, 8)
    return numpy.frombuffer(state, numpy.uint64, 624, 24).astype(numpy.uint32), 625 - left


def set_twister(generator: torch.Generator, block: Any, used: int) -> None:
    state = bytearray(generator_bytes(generator))
    struct.pack_into("=iiQ", state, 8, 625 - used, 1, used)  # a countdown, whether it is seeded, and the position
    numpy.frombuffer(state, numpy.uint64, 624, 24)[:] = block
    generator.set_state(torch.frombuffer(state, dtype=torch.uint8))


# No dispatch mode sees what runs inside: not a FLOP counter, nor a selective checkpoint.
below_dispatch_modes: Any = _C._DisableTorchDispatch


def version_of(tensor: Tensor) -> int:
    """Inference tensors have no version counter."""
    return -1 if tensor.is_inference() else tensor._version


version_of_normal: Callable[[Tensor], int] = operator.attrgetter("_version")  # of no inference tensor, at less cost


def set_version(tensor: Tensor, version: int) -> None:
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def as_new(tensor: Tensor) -> Tensor:
    """For a tensor that was just made by filling it: at version 0, like any op's result."""
    if not tensor.is_inference():
        set_version(tensor, 0)
    return tensor


def with_history(leaf: Tensor) -> Tensor:
    """The same tensor as the result of an op, through which backward never runs."""
    with torch.enable_grad():
        result: Tensor = _C._functions.DelayedError("a stand-in has no gradient", 1)(leaf)
    return result


def root_of(tensor: Tensor) -> Tensor:
    """The tensor that owns a view's autograd history."""
    return tensor if tensor._base is None else tensor._base


def same_storage(first: Tensor, second: Tensor) -> bool:
    return bool(_C._is_alias_of(first, second))


def storage_id(tensor: Tensor) -> int:
    """Unlike an address, it tells storages apart on `meta` too."""
    return int(tensor.untyped_storage()._cdata)


def owns_memory(tensor: Tensor) -> bool:
    """Whether no other tensor or array shares its storage. The storage's Python object counts as one use."""
    storage = tensor.untyped_storage()
    return bool(storage.resizable() and _C._storage_Use_Count(storage._cdata) == 2)


def can_swap(tensor: Tensor) -> bool:
    """`swap_tensors` refuses a tensor that a view, an autograd graph or a weak reference holds."""
    try:
        torch.utils.swap_tensors(tensor, tensor)
    except RuntimeError:
        return False
    return True


def can_swap_once_collected(tensor: Tensor) -> bool:
    """Garbage may hold it, and whether that has been collected yet differs between ranks."""
    if not can_swap(tensor):
        gc.collect()
    return can_swap(tensor)


def holders_of_storage(tensor: Tensor) -> int:
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata))


def replace_metadata(wrapper: Tensor, like: Tensor) -> None:
    """Give a wrapper subclass the shape, strides, dtype and device of another one."""
    with without_torch_function(), _C._DisableTorchDispatch():
        if TensorBase.is_meta.__get__(wrapper) == TensorBase.is_meta.__get__(like):
            TensorBase.data.__set__(wrapper, like)
        else:  # as in `to_empty`, where `.data` refuses
            shape, strides, offset = like.shape, like.stride(), like.storage_offset()
            spare = make_wrapper(type(like), shape, strides, offset, dtype=like.dtype, device=like.device)
            _C._swap_tensor_impl(wrapper, spare)


@functools.cache
def _fake_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    vars(mode)["__deepcopy__"] = lambda _: mode  # a tensor's copy in a mode of its own could meet no other
    return mode


def fake_empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor with no values that, unlike one on `meta`, follows its device's autocast and kernel choices."""
    return fake_alias(torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device)


def fake_alias(meta: Tensor, device: torch.device) -> Tensor:
    """It shares the storage and the version counter of a tensor on `meta`."""
    return meta if device.type == "meta" else FakeTensor(_fake_mode(), meta, device)


def set_data(shard: Tensor, source: Tensor) -> None:
    """`shard.data = source`, which would leave a tensor without values on its old device."""
    TensorBase.data.__set__(shard, source)
    if isinstance(shard, FakeTensor):
        shard.fake_device = source.device


@contextlib.contextmanager
def composites_opened() -> Iterator[None]:
    """Under `inference_mode`: ops such as `einsum` run their parts as elsewhere, before a subclass is handed them."""
    key = _C.DispatchKey.AutogradFunctionality
    with _C._SetExcludeDispatchKeyGuard(key, False), _C._IncludeDispatchKeyGuard(key):
        yield


@functools.cache
def wrap_fake_kernels(wrap: Callable[[Any], Any]) -> None:
    """From now on, ops on `fake_empty`'s tensors run inside what `wrap` makes of torch's function for them."""
    vars(_fake_mode())["dispatch"] = wrap(_fake_mode().dispatch)


def bound_fake_cache(most: int) -> None:
    """torch remembers the result of each op on tensors without values for good, by its shapes."""
    if len(FakeTensorMode.cache) > most:
        FakeTensorMode.cache.clear()


# ---- operators


def schemas_of(func: Any, name: str) -> list[Any]:
    """The schemas that a call of `func` may match. `name` finds them for a function of the torch namespace."""
    func = getattr(func, "_opoverload", func)
    if isinstance(func, OpOverload):
        return [func._schema]
    packet = func if isinstance(func, OpOverloadPacket) else getattr(torch.ops.aten, name, None)
    if not isinstance(packet, OpOverloadPacket):
        return []
    return [getattr(packet, overload)._schema for overload in packet.overloads()]


def schema_of(overload: Any) -> Any:
    return overload._schema


def tags_of(name: str) -> set[torch.Tag]:
    """The tags of all overloads of an ATen op."""
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if not isinstance(packet, OpOverloadPacket):
        return set()
    return {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}


def operator_name(func: Any) -> str | None:
    """`namespace::name` of anything from `torch.ops` or `torch.library.custom_op`."""
    func = getattr(func, "_opoverload", func)
    if isinstance(func, OpOverload):
        return str(func._schema.name)
    return str(func._qualified_op_name) if isinstance(func, OpOverloadPacket) else None


def run_body(func: Any, kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a torch function written in Python past its check for `__torch_function__`."""
    redispatch = getattr(torch.overrides, "redispatch_function", None)
    if redispatch is None:
        return _without_override_checks(func)(*args, **kwargs)
    return redispatch(func, (kind,), tuple(args), kwargs)


@functools.lru_cache(maxsize=512)
def _without_override_checks(func: Any) -> Any:
    """For torch before 2.13: a twin of `func`, and of those it closes over, whose checks find no override."""
    checks = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
    namespace, used = {**func.__globals__, **checks}, func.__code__.co_names
    if "overrides" in used:  # nn.init spells its checks out
        namespace["torch"] = types.ModuleType("torch")
        vars(namespace["torch"]).update(vars(torch), overrides=types.SimpleNamespace(**checks))
    for name in used:
        # A private helper may make the check in the public function's name, as that of `unique` does.
        helper = namespace.get(name) if name.startswith("_") and name != func.__name__ else None
        if isinstance(helper, types.FunctionType) and "handle_torch_function" in helper.__code__.co_names:
            namespace[name] = _without_override_checks(helper)
    cells = [
        types.CellType(
            _without_override_checks(held) if type(held) is types.FunctionType and held is not func else held
        )
        for held in (cell.cell_contents for cell in func.__closure__ or ())
    ]
    twin = types.FunctionType(func.__code__, namespace, func.__name__, func.__defaults__, tuple(cells))
    twin.__kwdefaults__ = func.__kwdefaults__
    return twin


# ---- autograd


def native_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble and without our interception."""
    bound: Callable[..., Any] = FunctionBase.__dict__["apply"].__get__(None, function)
    return bound


def lean_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`native_apply`, for a function of ours that runs often: the engine then calls its `backward` directly too."""
    node_class_of(function).apply = function.backward
    return native_apply(function)


def run_eagerly(*members: Any) -> None:
    """Make torch.compile break its graph at these functions, properties and classes, and trace nothing they call.

    `torch.compiler.disable` would import the compiler, which takes seconds, and add a wrapper to every op.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in members:
        if isinstance(member, type):
            run_eagerly(*(inner for inner in vars(member).values() if not isinstance(inner, type)))
        elif isinstance(member, property | classmethod):
            run_eagerly(*(getattr(member, part, None) for part in ("fget", "fset", "__func__")))
        elif isinstance(member, types.FunctionType) and member.__code__.co_filename.startswith(_PACKAGE):
            frames.set_code_exec_strategy(member.__code__, skip)
            vars(member)["_torchdynamo_disable"] = True


def between_graphs(function: _Function) -> _Function:
    """Make torch.compile break its graph at this function of ours, and go on to compile what it calls."""
    vars(function)["_torchdynamo_disable"] = True
    return function


def is_in_compiler() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def compiles_calls() -> bool:
    """Whether Dynamo gets to see the functions that are called from here."""
    return bool(_C._dynamo.eval_frame.get_eval_frame_callback())


def count_as_compiled() -> None:
    """`fullgraph=True` raises if a call compiles nothing, as on a rank that leaves the work to others."""
    swap = getattr(_C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)
    if swap is not None and (before := swap(-1)) >= 0:
        swap(before + 1)


def with_default_arguments(forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _autograd.function._bind_default_args(forward, args, kwargs)


def node_class_of(function: type[torch.autograd.Function]) -> Any:
    return function._backward_cls


def has_setup_context(function: type[torch.autograd.Function]) -> bool:
    return bool(function.setup_context != _autograd.function._SingleLevelFunction.setup_context)


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Inside `__torch_dispatch__`: let ops track views and versions again, and reach `__torch_function__`."""
    with _C._EnableTorchFunction(), _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.ADInplaceOrView, False):
        yield


def schedule(node: Any, first: bool) -> None:
    """Make a node run before, or else after, all others that are ready."""
    node._set_sequence_nr(2**62 if first else 0)


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """The running backward pass holds `callback`, and calls it if it succeeds."""
    _autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(accumulator: Any) -> bool:
    """Whether the running pass adds to a leaf's `.grad`. Under `autograd.grad` torch refuses the question."""
    try:
        return bool(_C._will_engine_execute_node(accumulator))
    except RuntimeError:
        return False


def runs_only_once(node: Any) -> bool:
    """Whether a node refuses a partial backward pass, as a reentrant checkpoint does, or may reuse what it saved."""
    return type(node).__name__ in ("CheckpointFunctionBackward", "CompiledFunctionBackward")


def as_gradient_for(edge: Any, gradient: Tensor) -> Tensor:
    """What the engine makes of a node's result: it sums over broadcast dims, and casts."""
    expected = edge.node._input_metadata[edge.output_nr]
    return gradient.sum_to_size(expected.shape).to(expected.device, expected.dtype)


def thread_modes() -> Callable[[], contextlib.ExitStack]:
    """A context that gives a new thread this one's grad mode, autocast, torch modes, saving hooks and CUDA stream."""
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    caches, saving = torch.is_autocast_cache_enabled(), _C._autograd._top_saved_tensors_default_hooks(True)
    function_modes = [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]
    dispatch_modes = [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]
    gpu = (torch.cuda.current_device(), torch.cuda.current_stream()) if torch.cuda.is_initialized() else None

    def enter() -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if gpu is not None:
            torch.cuda.set_device(gpu[0])
            stack.enter_context(torch.cuda.stream(gpu[1]))
        stack.enter_context(torch.inference_mode(is_inference))
        stack.enter_context(torch.set_grad_enabled(has_grad))
        for kind, dtype in casts.items():
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=caches))
        if saving is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*saving))
        for mode in function_modes:
            _C._push_on_torch_function_stack(mode)
            stack.callback(_C._pop_torch_function_stack)
        for mode in dispatch_modes:
            _C._push_on_torch_dispatch_stack(mode)
            stack.callback(_C._pop_torch_dispatch_stack, getattr(mode, "_mode_key", None))
        return stack

    return enter


def node_before_cast(tensor: Tensor) -> Any:
    """If `tensor` is the recorded result of `.to()`: the node of its source."""
    node = tensor.grad_fn
    return node.next_functions[0][0] if type(node).__name__ == "ToCopyBackward0" and node is not None else None


def gradient_hooks(leaf: Any) -> list[Any]:
    return [*(leaf._backward_hooks or {}).values(), *(leaf._post_accumulate_grad_hooks or {}).values()]


def copy_gradient_hooks(source: Any, leaf: Any) -> None:
    """Their handles stay valid. `source` may be `leaf` itself, whose hooks `swap_tensors` has disconnected."""
    for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(source, kind):
            setattr(leaf, kind, hooks)


def saved_input(result: Tensor, input: Tensor) -> Any:
    """The slot in which the node of `result` has saved `input`, if it has, and the slot can still take hooks."""
    for name in () if saved_tensor_hooks_are_active() else ("input", "self"):
        slot = getattr(result.grad_fn, f"_raw_saved_{name}", None)
        if slot is not None and getattr(result.grad_fn, f"_saved_{name}") is input:
            return slot
    return None


def saved_tensor_hooks_are_active() -> bool:
    """Also if they are forbidden, as under torch.func."""
    return saved_tensor_hooks() is not None or not _C._autograd._saved_tensors_hooks_is_enabled()


def orthogonalised(matrix: Tensor, options: dict[str, Any]) -> Tensor:
    """`options` are the keyword arguments of Muon's functional form."""
    muon: Any = sys.modules["torch.optim._muon"]
    result: Tensor = muon._zeropower_via_newtonschulz(
        matrix, options["ns_coefficients"], options["ns_steps"], options["eps"]
    )
    return result


def muon_rate(rate: Any, shape: torch.Size, options: dict[str, Any]) -> Any:
    muon: Any = sys.modules["torch.optim._muon"]
    return muon._adjust_lr(rate, options["adjust_lr_fn"], shape)


def runs_step_hooks(optimizer: Any) -> bool:
    """A wrapper that never called `Optimizer.__init__` does not."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


@contextlib.contextmanager
def checkpoints_compare_with(change: Callable[[Any], Any]) -> Iterator[None]:
    """Change the function by which checkpointing describes a saved tensor, to compare it with the recomputed one."""
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    before = checks["default"]
    checks["default"] = change(before)
    try:
        yield
    finally:
        checks["default"] = before


def run_step_hook_first(optimizer: Any, handle: Any) -> None:
    """For a hook that runs after an optimizer's step."""
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)


def is_transforming() -> bool:
    """Whether torch.func or forward-mode AD is active."""
    return _forward_ad._current_level >= 0 or transforms_are_active()


# ---- modules and nested values


def flatten(value: Any) -> tuple[list[Any], Any]:
    """The leaves of any container that is registered with torch, such as a model's output, and its structure."""
    return _pytree.tree_flatten(value)


def unflatten(leaves: Sequence[Any], structure: Any) -> Any:
    return _pytree.tree_unflatten(leaves, structure)


def has_global_hooks() -> bool:
    """Whether there are forward hooks for all modules."""
    return bool(torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks)


def forward_hooks_of(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def hook_around(module: torch.nn.Module, enter: Callable[..., Any], leave: Callable[..., Any]) -> None:
    """Both get the keyword arguments, and `leave` also follows an exception.

    Their key is the same in all modules: Dynamo guards on it, and would compile each layer anew.
    """
    key = -1
    module._forward_pre_hooks[key], module._forward_hooks[key] = enter, leave
    module._forward_pre_hooks.move_to_end(key, last=False)  # type: ignore[attr-defined]
    module._forward_pre_hooks_with_kwargs[key] = module._forward_hooks_with_kwargs[key] = True
    module._forward_hooks_always_called[key] = True


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The dict in which attribute access looks a module's own parameters up."""
    return module._parameters


def set_parameters(module: torch.nn.Module, parameters: dict[str, Any]) -> None:
    vars(module)["_parameters"] = parameters


def rebuilt_weights(module: torch.nn.Module) -> list[str]:
    """The attributes that a pre-hook computes for each call, as `weight` from `weight_orig` or `weight_v`."""
    tensors = [name for name, value in vars(module).items() if module._forward_pre_hooks and isinstance(value, Tensor)]
    return [name for name in tensors if any(source.startswith(f"{name}_") for source in module._parameters)]


@contextlib.contextmanager
def without_weak_references(model: torch.nn.Module) -> Iterator[None]:
    """Lets go of what `swap_tensors` refuses: recurrent layers' weak references, and the graphs of rebuilt weights."""
    for module in model.modules():
        vars(module).update({name: vars(module)[name].detach() for name in rebuilt_weights(module)})
    recurrent: list[Any] = [module for module in model.modules() if isinstance(module, torch.nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []
    try:
        yield
    finally:
        for module in recurrent:
            module._flat_weight_refs = [None if w is None else weakref.ref(w) for w in module._flat_weights]


def before_next_call(module: torch.nn.Module, action: Callable[..., None]) -> Callable[[], None]:
    """Run `action(*args, **kwargs)` once, ahead of the module's hooks, so that it may add some. Returns the undoing."""

    def cancel() -> None:
        vars(module).pop("_call_impl", None)

    def call(*args: Any, **kwargs: Any) -> Any:
        cancel()
        action(*args, **kwargs)
        return module._call_impl(*args, **kwargs)

    vars(module)["_call_impl"] = call
    return cancel


def without_compile(module: Any) -> Any:
    """The module inside the wrapper that `torch.compile` returns, or else `module` itself."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)


# ---- data loaders


def peek_at_batch(iterator: Any, gives_up: Callable[[], bool]) -> list[Any]:
    """The batch that an iterator with workers will give next, in a list that is empty if there is none in time.

    The batch stays where it is, and the sampler is not asked for another.
    """

    def receive() -> Any:
        while not (found := iterator._try_get_data(0 if (is_last_try := gives_up()) else 0.01))[0]:
            if is_last_try:
                raise StopIteration
        return found[1]

    vars(iterator).update(_get_data=receive, _process_data=lambda batch, worker: (worker, batch))
    try:
        worker, batch = iterator._next_data()
    except StopIteration:
        return []
    finally:
        del iterator._get_data, iterator._process_data
    iterator._rcvd_idx -= 1
    iterator._task_info[iterator._rcvd_idx] = worker, batch  # as if it had arrived before its turn
    return [] if isinstance(batch, torch._utils.ExceptionWrapper) else [batch]
