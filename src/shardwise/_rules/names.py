"""One name for all spellings of an op, and which of its arguments it writes.

A function of torch's C++ core goes by its ATen name (`add`, `linalg_norm`, `log_sigmoid`), whether it
is reached as a function, a method, an operator, in place or through `torch.ops.aten`. Functions
written in Python have other signatures, so they get a prefix: `F.`, `init.`, `torch.` or `Tensor.`.
Custom ops are `namespace::name`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from shardwise import _internals

_PREFIXES = {
    "torch.nn.functional": "F.",
    "torch.nn.init": "init.",
    "torch.functional": "torch.",
    "torch._tensor": "Tensor.",
}
_ARITHMETIC = ["add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
_OPERATORS = {
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
# These change a tensor's metadata, not its values, so they do not share the entry of their plain spelling.
_REARRANGING = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}

# Ops that write arguments although neither their name nor their schema says so:
# (position, keyword) of the argument that turns the writes on, then of those written.
_STATISTICS = ((3, "running_mean"), (4, "running_var"))
_PYTHON_STATISTICS = ((1, "running_mean"), (2, "running_var"))
_HIDDEN_WRITES = {
    "batch_norm": ((5, "training"), _STATISTICS),
    "native_batch_norm": ((5, "training"), _STATISTICS),
    "_native_batch_norm_legit": ((5, "training"), _STATISTICS),
    "_batch_norm_impl_index": ((5, "training"), _STATISTICS),
    "instance_norm": ((5, "use_input_stats"), _STATISTICS),
    "F.batch_norm": ((5, "training"), _PYTHON_STATISTICS),
    "F.instance_norm": ((5, "use_input_stats"), _PYTHON_STATISTICS),
    "F.embedding": ((3, "max_norm"), ((1, "weight"),)),
    "F.embedding_bag": ((3, "max_norm"), ((1, "weight"),)),
}


class Spelling(NamedTuple):
    key: Hashable  # in the table of entries: the op's name, or the function itself if it has none
    title: str  # for messages
    is_in_place: bool
    is_python: bool


def spelling_of(func: Any) -> Spelling:
    qualified = _internals.operator_name(func)
    if qualified is not None and not qualified.startswith("aten::"):
        return Spelling(qualified, qualified, False, False)
    title = qualified.removeprefix("aten::") if qualified else getattr(func, "__name__", repr(func))
    if title == "__get__":
        title = func.__self__.__name__
    elif qualified is None and not _is_from_torch(func):
        owner = getattr(func, "__self__", None)
        title = f"{owner.__name__}.{title}" if isinstance(owner, type) else title
        return Spelling(func, title, False, inspect.isfunction(func))
    name, is_python = title, inspect.isfunction(func)
    if is_python and not name.startswith("__") and name not in ("pow", "pow_"):
        if func.__module__ not in _PREFIXES:
            return Spelling(func, title, False, True)
        name = _PREFIXES[func.__module__] + name
    if name.startswith("__") and name.endswith("__"):
        name = name[2:-2]
        is_in_place = name == "setitem" or (name[0] == "i" and name[1:] in _ARITHMETIC)
        if (
            name[0] in "ir"
            and name[1:] in _ARITHMETIC
            and name not in ("rsub", "rdiv", "rtruediv", "rfloordiv", "rmod")
        ):
            name = name[1:]
        return Spelling(_OPERATORS.get(name, name), title, is_in_place, is_python)
    return Spelling(name if name in _REARRANGING else name.removesuffix("_"), title, name.endswith("_"), is_python)


def _is_from_torch(func: Any) -> bool:
    if inspect.ismethod(func):
        return False
    module = getattr(getattr(func, "__objclass__", func), "__module__", None) or ""
    return module == "torch" or module.startswith("torch.")


def with_torch_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Torch also takes NumPy's keywords. Rules see only torch's own."""
    return {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}


def find_writes(func: Any, spelling: Spelling) -> Callable[[Sequence[Any], dict[str, Any]], list[Any]]:
    """A function from a call's arguments to those among them that the op writes."""
    places: set[tuple[int | None, str]] = {(None, "out")}
    if _internals.operator_name(func) or (spelling.is_in_place and not spelling.is_python):
        for schema in _internals.schemas_of(func, spelling.title):
            for position, argument in enumerate(schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    places.add((None if argument.kwarg_only else position, argument.name))
    switch, hidden = _HIDDEN_WRITES.get(spelling.key, (None, ())) if isinstance(spelling.key, str) else (None, ())

    def written(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        def value(position: int | None, keyword: str) -> Any:
            return args[position] if position is not None and position < len(args) else kwargs.get(keyword)

        found = [value(*place) for place in places]
        if spelling.is_in_place or kwargs.get("inplace"):
            found.append(args[0] if args else kwargs.get("input", kwargs.get("tensor")))
        if switch is not None and value(*switch):
            found += [value(*place) for place in hidden]
        return found

    return written
