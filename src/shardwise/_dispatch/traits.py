"""What an op reads, writes and draws, as far as the checks that ranks agree have to know."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardwise._rules import table
from shardwise._rules.call import Op
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._tensor.provenance import Traits

_COPIES = """
    to type type_as clone contiguous float double half bfloat16 cpu cuda view_as reshape_as expand_as resize_as
    reshape flatten new new_tensor
"""
_FILLS = "copy zero fill uniform normal random exponential cauchy geometric log_normal"
# Parts of the names of ops that may draw. Python functions whose bodies call them are among them.
_DRAWING = "dropout rand normal uniform bernoulli multinomial poisson binomial gamma dirichlet exponential cauchy"
_DRAWING += " geometric rrelu attention gumbel fractional lstm gru rnn init orthogonal"
_SCALED_BY_BETA = ("addmm", "baddbmm", "addbmm", "addmv", "addr")


def only_copies(op: Op) -> bool:
    """Such an op looks at no value, and mixes no two tensors' values: its operands may be anything."""
    key = op.spelling.key
    return isinstance(key, str) and (key in _COPIES.split() or key.endswith("_like") or key.startswith("new_"))


def is_query(op: Op) -> bool:
    """Whether a function only asks about a tensor, or starts a backward pass."""
    return op.handler in table.queries


def cannot_draw(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """For an op that may."""
    return op.spelling.key == "scaled_dot_product_attention" and not (any(args[4:5]) or kwargs.get("dropout_p"))


def unread(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose values a call may never look at."""
    ignores_input = op.spelling.key in _SCALED_BY_BETA and kwargs.get("beta") == 0
    return op.written(Tensor, args, kwargs) + ([args[0] if args else kwargs["input"]] if ignores_input else [])


def _written(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """With the plain tensors that are unread, which count alike."""
    if op.spelling.is_in_place and not kwargs and op.is_torchs and isinstance(args[0], Tensor):
        return [args[0]]
    unused = [tensor for tensor in unread(op, args, kwargs) if type(tensor) is not DistTensor]
    return op.written(DistTensor, args, kwargs) + unused


def traits_of(op: Op) -> Traits | None:
    if is_query(op):
        return None
    key, title, kinds = op.spelling.key, op.title, {entry.kind for entry in table.entries_of(op.spelling.key)}
    is_over_lists = title.startswith(("_foreach", "_fused"))  # whose items do not meet
    return Traits(
        title,
        reads_plain_tensors=not (only_copies(op) or is_over_lists),
        reads_options=key not in ("to", "cuda"),
        integers_are_values=op.has_entry and not op.reads_numbers and op.handler is None and not only_copies(op),
        may_view="view" in kinds or key in ("getitem", "detach"),
        draws=not op.is_torchs or any(part in title for part in _DRAWING.split()),
        written=functools.partial(_written, op),
        always_writes=op.spelling.is_in_place or not op.is_torchs,
        overwrites=key in _FILLS.split() or title.startswith(("uniform", "kaiming", "constant")),
    )
