"""The two modes of drawing random numbers for a tensor that is cut."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor

from shardwise import _internals
from shardwise._comm import callers
from shardwise._layout.strides import dense_strides, order_of
from shardwise._reshard.run import in_order, my_coordinate
from shardwise._tensor import convert
from shardwise._tensor.create import allocate_block
from shardwise._tensor.dist_tensor import DistTensor, wrap
from shardwise._tensor.spec import Spec

_LARGE_BYTES = 64 * 2**20
_MOST_REMEMBERED = 2**16

# Not per thread: checkpoints of CUDA tensors are recomputed on other threads.
_mode = "exact"
_has_warned = False
# The mode of recent draws, by where the generator stood. A checkpoint may be recomputed after the mode has changed.
_modes: collections.OrderedDict[int, str] = collections.OrderedDict()


class random_mode:
    """Choose how tensors that are cut draw random numbers: from now on, or in a `with` block. It does not communicate.

    "exact", the default, gives one device's numbers: each rank draws the whole tensor and keeps its
    block. With "fast" a rank draws only its block, so the numbers depend on the layout. All ranks
    must choose the same mode, and seed their generators alike.
    """

    def __init__(self, mode: Literal["exact", "fast"]) -> None:
        global _mode
        if mode not in ("exact", "fast"):
            raise ValueError(f'random_mode takes "exact" or "fast", not {mode!r}')
        self._before, _mode = _mode, mode

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        global _mode
        _mode = self._before


class Draw:
    """One random op. In fast mode it advances the generator by one step, the same on every rank."""

    def __init__(self, device: torch.device, generator: torch.Generator | None = None) -> None:
        self.is_fast, self.seed = False, 0
        self.generator = generator or _default_generator(device)
        self.state = self.generator.get_state()
        if device.type == "meta":
            self.is_fast, self.seed = _mode == "fast", 0  # nothing is drawn, but the mode decides what moves
            return
        self.seed = _next_seed(self.generator)
        is_recomputed = _internals.current_graph_task() >= 0 and self.seed in _modes
        if not is_recomputed:
            _modes[self.seed] = _mode
            _modes.move_to_end(self.seed)
            if len(_modes) > _MOST_REMEMBERED:
                _modes.popitem(last=False)
        self.is_fast = _modes[self.seed] == "fast"
        if not self.is_fast:
            self.rewind()

    def rewind(self) -> None:
        self.generator.set_state(self.state)

    @contextlib.contextmanager
    def stream_of(self, block: object) -> Iterator[None]:
        """Seed the generator for a block, named by the indices that it holds, and then put it back."""
        state = self.generator.get_state()
        digest = hashlib.blake2b(repr((self.seed, block)).encode(), digest_size=8).digest()
        self.generator.manual_seed(int.from_bytes(digest, "little"))
        try:
            yield
        finally:
            self.generator.set_state(state)


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    current = torch.cuda.current_device()  # this also makes the generators
    return torch.cuda.default_generators[current if device.index is None else device.index]


def _next_seed(generator: torch.Generator) -> int:
    if generator.device.type == "cpu":
        return int(torch.randint(2**62, (), generator=generator, device="cpu"))
    offset = generator.get_offset()  # reading a drawn number would wait for the GPU
    generator.set_offset(offset + 4)
    return generator.initial_seed() << 64 | offset


def warn_if_large(shape: Sequence[int], dtype: torch.dtype) -> None:
    global _has_warned
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= _LARGE_BYTES and not _has_warned:
        _has_warned = True
        warnings.warn(
            f"to give one device's random numbers, every rank draws all of {list(shape)} ({nbytes / 2**20:.0f} MiB) "
            'and keeps its block; with shardwise.random_mode("fast") it draws only the block',
            stacklevel=callers.stack_level(),
        )


def drawn(
    spec: Spec,
    device: torch.device,
    make: Callable[[Tensor], Tensor],
    generator: torch.Generator | None = None,
    draw: Draw | None = None,
) -> DistTensor:
    """What `make` returns for an uninitialised tensor like `spec`, in its layout. Nothing is communicated.

    The order of the draws follows the strides, so the stand-in has those of one device.
    """
    layout = spec.layout.reduced() if spec.layout.partial else spec.layout
    if draw is None and layout.cut_axes:
        draw = Draw(device, generator)
    if draw is None or not draw.is_fast:
        if layout.cut_axes and device.type != "meta":
            warn_if_large(spec.shape, spec.dtype)
        whole = make(torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device))
        return convert.resharded(whole, layout)
    coordinate, order = my_coordinate(layout.grid), order_of(spec.shape, spec.strides)
    block = allocate_block(layout, dense_strides(layout.local_shape(coordinate), order), spec.dtype, device)
    with draw.stream_of(layout.block(coordinate)):
        block = in_order(make(block), order)
    return wrap(block, Spec.dense(layout, block.dtype, order))
