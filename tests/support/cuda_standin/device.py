"""Importing this, before torch, gives the process its "cuda" device."""

import collections
import contextlib
import ctypes
import importlib
import os
import sys
import threading
import time
import types

from cuda_standin import build

if "torch" in sys.modules:
    raise ImportError("the stand-in must be imported before torch; mark the test with ranks.on_cuda")
_library = ctypes.CDLL(str(build.library()))
torch = importlib.import_module("torch")
importlib.import_module("torch._dynamo")  # before it sees a GPU
attention, cells, philox = (
    importlib.import_module(f"cuda_standin.{name}") for name in ("attention", "cells", "philox")
)

_library.standin_launches.restype = ctypes.c_long
_watchers = []


def launches():
    """The number of kernels that have run so far."""
    return _library.standin_launches()


@contextlib.contextmanager
def host_syncs():
    """Counts what would make the host wait for a GPU, by the op and the innermost line outside torch.

    It watches this thread and autograd's. Another thread of Python's can wait without holding up any kernel.
    """
    _watchers.append((threading.current_thread(), found := collections.Counter()))
    _library.standin_on_sync(_SYNC_CALLBACK)
    try:
        yield found
    finally:
        _watchers.pop()
        _library.standin_on_sync(_SYNC_CALLBACK if _watchers else None)


def _note_sync(what):
    frame, skipped = sys._getframe(), (os.path.dirname(torch.__file__), os.path.dirname(__file__))
    while frame.f_back and frame.f_code.co_filename.startswith(skipped):
        frame = frame.f_back
    current = threading.current_thread()
    for thread, found in _watchers:
        if current is thread or isinstance(current, threading._DummyThread):
            found[f"{what} {frame.f_code.co_filename}:{frame.f_lineno}"] += 1


_SYNC_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda op: _note_sync(op.decode()))


def _nothing(*args, **kwargs):
    pass


def _synchronize(*args):
    _note_sync("synchronize")


class Event:
    """Work is done as soon as it is given, so an event only notes the time."""

    __init__ = wait = _nothing
    synchronize = _synchronize

    def record(self, stream=None):
        self.time = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        return (end.time - self.time) * 1000


class Stream:
    __init__ = __enter__ = __exit__ = wait_stream = wait_event = _nothing
    synchronize, query = _synchronize, Event.query

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event


def _use_cpu_kernels():
    """Every op with a CPU kernel of its own runs that kernel, not a composite."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        space, _, op = name.partition("::")
        is_composite = has(name, "CompositeExplicitAutograd") or has(name, "CompositeExplicitAutogradNonFunctional")
        is_taken = name in ("aten::copy_", "aten::convolution", "aten::convolution_backward") or (
            has(name, "CPU") and (space == "c10d" or (space == "aten" and is_composite))
        )
        if is_taken and op not in philox.KERNELS:
            _library.standin_take(space.encode(), op.encode())


def _replace_torch_cuda():
    generator, stream = torch.Generator("cuda"), Stream()
    properties = types.SimpleNamespace(
        name="stand-in",
        uuid=f"stand-in-{os.uname().nodename}",
        major=9,
        minor=0,
        total_memory=80 * 2**30,
        memory_clock_rate=2_600_000,
        memory_bus_width=5120,
        multi_processor_count=philox.MULTIPROCESSORS,
        max_threads_per_multi_processor=philox.THREADS_EACH,
    )
    constants = {
        "is_available is_initialized is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device _exchange_device _maybe_exchange_device": 0,
        "memory_allocated max_memory_allocated memory_reserved max_memory_reserved": 0,
        "_lazy_init init set_device empty_cache reset_peak_memory_stats": None,
        "mem_get_info": (properties.total_memory,) * 2,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "current_stream default_stream stream": stream,
    }
    replaced = {
        name: lambda *_, given=value, **__: given for names, value in constants.items() for name in names.split()
    }
    replaced |= {
        "synchronize": _synchronize,
        "_initialized": True,  # checkpointing reads it before it saves the generator
        "Event": Event,
        "Stream": Stream,
        "default_generators": (generator,),
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda *_, **__: generator.get_state(),
        "set_rng_state": lambda state, *_, **__: generator.set_state(state),
    }
    for name, value in replaced.items():
        setattr(torch.cuda, name, value)
        if hasattr(torch.cuda.random, name):
            setattr(torch.cuda.random, name, value)
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False


def _new_storage(cls, *args, original=torch.UntypedStorage.__new__, **kwargs):
    """For `deepcopy` and `torch.load`. Only a torch built for CUDA has this constructor."""
    if kwargs.get("device") is None or torch.device(kwargs["device"]).type != "cuda":
        return original(cls, *args, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device="cuda").untyped_storage()


def _histc(values, bins=100, min=0, max=0):
    """CUDA's takes integers too."""
    floats = values if values.is_floating_point() else values.double()
    return torch.histc(floats, bins, min, max, out=floats.new_empty(bins)).to(values.dtype)


def _compile_without_triton(self, graph, inputs, original=torch._TorchCompileInductorWrapper.__call__, **options):
    """Inductor would write code for a real GPU, so its graphs are run as they are."""
    if any(getattr(given, "is_cuda", False) for given in inputs):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    return original(self, graph, inputs, **options)


_use_cpu_kernels()
_replace_torch_cuda()
torch._TorchCompileInductorWrapper.__call__ = _compile_without_triton
torch.__config__.show = lambda: "a stand-in"  # the real one asks the driver
torch.UntypedStorage.__new__ = staticmethod(_new_storage)
_kernels = torch.library.Library("aten", "IMPL")
_others = {"histc": _histc, "record_stream": _nothing, "_efficientzerotensor": torch.ops.aten.zeros.default}
for _name, _kernel in {**philox.KERNELS, **attention.KERNELS, **_others}.items():
    _kernels.impl(_name, _kernel, "CUDA")
for _name in (
    "_use_cudnn_ctc_loss",
    "_use_cudnn_ctc_loss.Tensor",
    "_use_miopen_ctc_loss",
    "_use_miopen_ctc_loss.Tensor",
):
    if hasattr(torch.ops.aten, _name.partition(".")[0]):
        _kernels.impl(_name, lambda *args: False, "CUDA")
for _name, _kernel in cells.KERNELS.items():
    _kernels.impl(_name, _kernel, "CUDA")
    _kernels.impl(_name, _kernel, "AutogradCUDA")
