"""Leaving out the modules of other stages.

A rank first follows such a module on tensors without values. If all ranks find that the call did nothing
but return tensors whose shapes follow from its arguments, later steps skip such calls and make placeholders.
The owner checks on each of them that this still holds.
"""

from __future__ import annotations

import enum
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from shardwise import _internals
from shardwise._comm import observer, world
from shardwise._parallel.pipeline import placeholders
from shardwise._parallel.pipeline.effects import Effects, unwatched
from shardwise._parallel.pipeline.router import Router
from shardwise._tensor.dist_tensor import DistTensor, local_of, wrap
from shardwise._tensor.links import PartialLink
from shardwise._tensor.spec import Spec

_MOST_SIGNATURES = 256
_SIMPLE = (type(None), bool, int, float, str, torch.dtype, torch.device, enum.Enum)
_SIZED = (list, dict, set)


class _Opaque(Exception):
    """An argument that may hold or gather anything, such as a cache."""


def _described(value: Any) -> object:
    if isinstance(value, DistTensor):
        return value._layout, value.dtype, value.requires_grad
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.requires_grad
    if isinstance(value, _SIMPLE):
        return type(value), value if value == value else "nan"
    if isinstance(value, tuple | list):
        return type(value), *map(_described, value)
    if isinstance(value, dict):
        return type(value), *((key, _described(item)) for key, item in value.items())
    raise _Opaque


def _settings(module: nn.Module) -> Iterator[object]:
    yield _internals.has_global_hooks()
    for inner in module.modules():
        for value in vars(inner).values():
            if isinstance(value, _SIZED):
                yield len(value)
            elif isinstance(value, _SIMPLE):
                yield value
        for parameter in inner.parameters(recurse=False):
            yield parameter.shape, parameter.dtype, parameter.requires_grad, getattr(parameter, "placements", None)


@unwatched
def signature_of(module: nn.Module, arguments: Any) -> object | None:
    """All that the shapes of a call's results may depend on, or None if that cannot be told."""
    kind = world.device().type
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    try:
        # As a digest, since there is a signature for each shape.
        return _described(arguments), modes, xxhash.xxh3_128_digest(ascii(list(_settings(module))).encode())
    except _Opaque:
        return None


class _Fresh(NamedTuple):
    spec: Spec
    device: torch.device
    requires_grad: bool
    same_as: int  # the first result that is this very tensor

    def __eq__(self, other: object) -> bool:
        """Strides aside: ranks without values only predict those."""
        if not isinstance(other, _Fresh):
            return False
        return (self.spec.layout, self.spec.dtype, *self[1:]) == (other.spec.layout, other.spec.dtype, *other[1:])

    def __hash__(self) -> int:
        return hash(self.spec.layout)


class _Argument(NamedTuple):
    position: int


class Recipe(NamedTuple):
    """What a call returns."""

    structure: Any
    leaves: list[Any]

    @unwatched
    def placeholders(self, arguments: Any) -> Any:
        made: list[Any] = []
        for position, leaf in enumerate(self.leaves):
            if isinstance(leaf, _Fresh):
                made.append(made[leaf.same_as] if leaf.same_as < position else _placeholder(leaf))
            else:
                made.append(_internals.flatten(arguments)[0][leaf.position] if isinstance(leaf, _Argument) else leaf)
        return _internals.unflatten(made, self.structure)


def _placeholder(like: _Fresh) -> DistTensor:
    spec = like.spec
    shard = placeholders.absent(spec.layout, spec.order, spec.dtype, like.device, like.requires_grad)
    return wrap(shard, spec, PartialLink(shard, spec.layout) if spec.layout.partial else None)


# For each signature of a module: what it returns, or None if every rank must follow it.
Recipes = dict[object, Recipe | None]


class Watch:
    """Finds out what one call of a module does besides computing its results."""

    @unwatched
    def __init__(self, router: Router, module: nn.Module, stage: int, arguments: Any) -> None:
        self.router, self.module, self.stage, self.arguments = router, module, stage, arguments
        self.given = _internals.flatten(arguments)[0]
        self.first_made, self.notices, self.crossings = len(router.made), router.notices, router.crossings
        # The values of the stage's own buffers, such as running statistics, are on no other stage.
        buffers = {id(buffer) for buffer in module.buffers() if router.stages.holder_of(buffer) == stage}
        self.effects = Effects([module, arguments], may_change=lambda tensor: id(tensor) in buffers)

    def run(self, forward: Callable[..., Any]) -> Any:
        args, kwargs = self.arguments
        with self.effects.watching():
            return forward(*args, **kwargs)

    @unwatched
    def recipe(self, result: Any) -> Recipe | str:
        """The recipe, or what stands in the way of skipping such a call."""
        if (effect := self.effects.found()) is not None:
            return effect
        if self.router.crossings != self.crossings:
            return "moves a tensor between stages"
        inner = list(self.module.modules())[1:]
        if any(map(_has_foreign_hooks, inner)) or (inner and _internals.has_global_hooks()):
            return "has hooks inside"
        found, structure = _internals.flatten(result)
        grids = self.router.stages.indices
        if any(grids.get(grid, self.stage) != self.stage for _, grid in self.router.made[self.first_made :]):
            return "works on another stage"
        # For a call that others skip, this is an error, so neither garbage nor a tool that watches ops may cause it.
        is_skipped = self.router.is_private
        is_watched = any(getattr(tool, "keeps_tensors", True) for tool in observer.active)
        if self._keeps_tensors(found) and not (is_skipped and is_watched):
            gc.collect(2 if is_skipped else 1)
            if self._keeps_tensors(found):
                return "keeps a tensor that it does not return"
        leaves = [self._leaf(value, found) for value in found]
        return "returns something else" if any(leaf is _Opaque for leaf in leaves) else Recipe(structure, leaves)

    def _keeps_tensors(self, results: list[Any]) -> bool:
        """A gathered weight stays for a while, and is no result."""
        returned = set(map(id, results))
        alive = (reference() for reference, _ in self.router.made[self.first_made :])
        return any(not (t is None or id(t) in returned or isinstance(t, nn.Parameter)) for t in alive)

    def _leaf(self, value: Any, results: list[Any]) -> object:
        follows_data = self.router.notices != self.notices
        if not isinstance(value, Tensor):
            return value if value is None or (isinstance(value, _SIMPLE) and not follows_data) else _Opaque
        for position, given in enumerate(self.given):
            if given is value:
                return _Argument(position)
        if not isinstance(value, DistTensor) or self.router.stages.holder_of(value) != self.stage:
            return _Opaque
        inputs = [given for given in self.given if isinstance(given, Tensor)]
        others = [other for other in (*inputs, *results) if isinstance(other, Tensor) and other is not value]
        others += [*self.module.parameters(), *self.module.buffers()]
        if any(_internals.same_storage(local_of(other), value._local) for other in others):
            return _Opaque
        # After routing, a size may be a count that only happens to repeat. The shape of the first input is no accident.
        if follows_data and value.ndim and not (inputs and inputs[0].shape == value.shape):
            return _Opaque
        # Every rank can read a mask or lengths that lie on no stage, so nothing shows whether they set the sizes.
        has_indices = any(not t.is_floating_point() and self.router.stages.holder_of(t) is None for t in inputs)
        if has_indices and value.ndim and value.shape[:-1] not in (inputs[0].shape, inputs[0].shape[:-1]):
            return _Opaque
        if value._link is not None and not isinstance(value._link, PartialLink):
            return _Opaque
        first = next(position for position, other in enumerate(results) if other is value)
        return _Fresh(value._spec.with_layout(value._layout), value.device, value.requires_grad, first)


def _has_foreign_hooks(module: nn.Module) -> bool:
    """A hook may gather results, now or in some later call."""
    owners = (getattr(hook, "__self__", hook) for hook in _internals.forward_hooks_of(module))
    return not all(getattr(owner, "only_reshards", False) for owner in owners)


class Lessons:
    """What one step finds out. It counts only once all ranks have agreed, at the step's end."""

    def __init__(self) -> None:
        self._found: list[tuple[Recipes, object, Recipe | None]] = []
        self.module_name = ""  # of the module that the other stages are skipping

    def note(self, recipes: Recipes, signature: object, recipe: Recipe | str) -> None:
        self._found.append((recipes, signature, recipe if isinstance(recipe, Recipe) else None))

    def has_any(self) -> bool:
        return bool(self._found)

    def good(self) -> set[int]:
        """The calls that returned the same as all others of their signature, and did nothing else."""
        alike: dict[object, list[Recipe | None]] = {}
        for recipes, signature, recipe in self._found:
            alike.setdefault((id(recipes), signature), []).append(recipe)
        steady = {key for key, found in alike.items() if found[0] and found.count(found[0]) == len(found)}
        return {
            index for index, (recipes, signature, _) in enumerate(self._found) if (id(recipes), signature) in steady
        }

    def keep(self, agreed: set[int]) -> None:
        for index, (recipes, signature, recipe) in enumerate(self._found):
            if len(recipes) >= _MOST_SIGNATURES and signature not in recipes:
                del recipes[next(iter(recipes))]
            recipes[signature] = recipe if index in agreed and recipes.get(signature, recipe) is not None else None

    def surprise(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"{self.module_name!r} {what}, unlike in earlier steps with such inputs, and the other stages have already "
            "gone past it; make the Pipeline with skip_modules=False, so that they follow every call"
        )
