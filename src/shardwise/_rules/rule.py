"""What a rule declares: which dims of an op's inputs and outputs are the same factor, and of what kind."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from shardwise import _internals
from shardwise._layout import sharding as sharding_
from shardwise._layout.grid import Coordinate
from shardwise._layout.layout import Layout
from shardwise._layout.sharding import REPLICATED, Run, Sharding
from shardwise._layout.strides import Order

Label = str | int


@dataclasses.dataclass(frozen=True)
class Window:
    """An output dim that is a slice of a factor."""

    label: Label
    picked: range


@dataclasses.dataclass(frozen=True)
class Resized:
    """An output dim that is sharded over the same mesh dims as a factor, but has its own size, as after a stride."""

    label: Label
    size: int


# None is a dim that stays replicated and is tied to nothing; a tuple is a product of factors, outermost first.
Dim = Label | tuple[Label, ...] | Window | Resized | None
Dims = Sequence[Dim]


@dataclasses.dataclass(frozen=True)
class Each:
    """Outputs of any number, all with these dims."""

    dims: Dims


class Decline(Exception):
    """The rule does not cover this call. The op then runs on full tensors, which also raises a bad call's error."""


class Misfit(Exception):
    """A user's rule does not describe the call that it was registered for."""


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """What a rule sees in place of a tensor argument: global metadata, the same on every rank."""

    layout: Layout
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_dense: bool = True  # every rank's shard fills its memory, in the order of `strides`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    def dim(self, index: int) -> int:
        """A dim argument as a non-negative index."""
        if isinstance(index, bool) or not isinstance(index, int) or not -self.ndim <= index < self.ndim:
            raise Decline
        return index % self.ndim

    def is_sharded(self, *dims: int) -> bool:
        """Whether any of `dims` is sharded; with no argument, whether any dim is."""
        return any(self.layout.shardings[self.dim(dim)] for dim in dims) if dims else bool(self.layout.sharded_axes)

    def _has_no_value(self, *others: object) -> NoReturn:
        """Torch takes a tensor for many a number. A rule that needs that number does not cover the call."""
        raise Decline

    __index__ = __float__ = __abs__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _has_no_value
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = _has_no_value

    def is_viewed_by(self, result: torch.Tensor) -> bool:
        """Whether a result computed from `meta` aliases it."""
        return _internals.same_storage(self.meta, result)

    @functools.cached_property
    def meta(self) -> torch.Tensor:
        span = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True) if size)
        storage = torch.empty(self.offset + span + 1, dtype=self.dtype, device="meta")
        return storage.as_strided(self.shape, self.strides, self.offset)


class LocalShards(NamedTuple):
    """How the factors were sharded, seen from one rank. `Rule.local` uses it to adapt the call to its shards."""

    func: Callable[..., Any]
    shardings: Mapping[Label, Sharding]
    sizes: Mapping[Label, int]
    coordinate: Coordinate

    def is_sharded(self, label: Label) -> bool:
        return label in self.shardings

    def size(self, dim: Label | tuple[Label, ...]) -> int:
        """The local size of a factor, or of a product of factors."""
        size = 1
        for label in dim if isinstance(dim, tuple) else (dim,):
            size *= sharding_.local_size(self.shardings.get(label, REPLICATED), self.sizes[label], self.coordinate)
        return size

    def runs(self, label: Label) -> list[Run]:
        """The global indices of the factor that this rank holds."""
        return sharding_.runs(self.shardings.get(label, REPLICATED), self.sizes[label], self.coordinate)

    def window(self, dim: Window) -> slice:
        sharding = self.shardings.get(dim.label, REPLICATED)
        return sharding_.local_window(sharding, self.sizes[dim.label], dim.picked, self.coordinate)


@dataclasses.dataclass
class Rule:
    """One call of an op, declared. A factor that some output lacks stays replicated unless it is `summed`.

    An operand that `inputs` leaves out is needed in full. Dims with one label must have one size: a
    dim that broadcasts is None.
    """

    inputs: Mapping[Operand, Dims]
    outputs: Sequence[Dims | Each]
    whole: Collection[Label] = ()
    summed: Collection[Label] = ()
    # Sizes that the inputs do not show: those of all but one factor of a product.
    sizes: Mapping[Label, int] = dataclasses.field(default_factory=dict)
    # How the results along `summed` combine. Anything but a sum is reduced at once and has no gradient.
    reduction: str = "sum"
    # Operands added to the result after the sum, such as a bias. Only one rank of the sum adds them.
    addends: Collection[Operand] = ()
    # A partial sum passes if all of these have it: the op is linear in them and saves none for backward.
    linear: Collection[Operand] = ()
    # Factors that may take over a mesh dim from one that must be whole, by an all-to-all.
    spare: Collection[Label] = ()
    # Given this rank's shards, the function to call instead of the op, with the op's own arguments.
    local: Callable[[LocalShards], Callable[..., Any]] | None = None
    # The kernel is right on empty shards. Without this, a sharding that leaves a rank empty is gathered.
    empty_ok: bool = False
    # Operands whose values can make the kernel fail (an index out of range). Where one is sharded, a rank
    # could fail alone, so on the CPU the ranks compare outcomes with a one-element all-reduce.
    checked: Collection[Operand] = ()
    # On a GPU too that failure is an error that a program may catch, and not an assertion, so the ranks compare there.
    raises_on_gpu: bool = False
    # The outputs' order in memory follows the inputs', and contiguous inputs give contiguous outputs.
    orderly: bool = False
    # The outputs' order in memory, for shards too thin to show it, where `meta` would give another.
    order: Order | None = None
    cpu_order: Order | None = None  # the same, where only the CPU's kernel does so
    # Set by `view_rule`: the results on `meta`, and whether they alias the first operand.
    metas: Sequence[torch.Tensor] = ()
    is_view: bool = False
    # The view cannot be taken of every rank's shard as it lies, so it is taken of a contiguous copy.
    needs_copy: bool = False

    def __str__(self) -> str:
        def show(dims: Dims | Each) -> str:
            return f"[{show(dims.dims)}]" if isinstance(dims, Each) else " ".join(map(_show_dim, dims))

        text = f"{', '.join(map(show, self.inputs.values()))} -> {', '.join(map(show, self.outputs))}".rstrip()
        kinds = (("whole", self.whole), ("summed", self.summed))
        return text + "".join(f"; {kind} {' '.join(sorted(map(_show_dim, found)))}" for kind, found in kinds if found)


class Lowering(NamedTuple):
    """Instead of a rule: write the op with other ops. `run` gets the op's own arguments."""

    run: Callable[..., Any]


def _show_dim(dim: Dim) -> str:
    if isinstance(dim, Window):
        step = f":{dim.picked.step}" if dim.picked.step != 1 else ""
        return f"{_show_dim(dim.label)}[{dim.picked.start}:{dim.picked.stop}{step}]"
    if isinstance(dim, Resized):
        return f"{_show_dim(dim.label)}~{dim.size}"
    if isinstance(dim, tuple):
        return f"({' '.join(map(_show_dim, dim))})"
    return "_" if dim is None else f"d{dim}" if isinstance(dim, int) else dim


def labels_of(dim: Dim) -> tuple[Label, ...]:
    if isinstance(dim, Window | Resized):
        return (dim.label,)
    return () if dim is None else dim if isinstance(dim, tuple) else (dim,)


def numbered(operand: Operand) -> list[Dim]:
    """A factor for each dim, labelled by its index."""
    return list(range(operand.ndim))


def broadcast(*shapes: Sequence[int]) -> tuple[list[list[Dim]], list[Dim]]:
    """Dims for shapes that broadcast together, and those of the result, labelled by the result's indices."""
    ndim = max(map(len, shapes), default=0)
    sizes = [1] * ndim
    for shape in shapes:
        for label, size in enumerate(shape, ndim - len(shape)):
            if size != 1:
                if sizes[label] not in (1, size):
                    raise Decline
                sizes[label] = size
    inputs: list[list[Dim]] = [
        [label if size == sizes[label] else None for label, size in enumerate(shape, ndim - len(shape))]
        for shape in shapes
    ]
    return inputs, list(range(ndim))
