"""`generate` of transformers for a sharded model or sharded prompts.

The model's calls are sharded. The search between them runs on plain tokens and scores, the same on every rank. So a
token costs one gather beyond the model's own collectives, and streamers and users' processors need to know nothing.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from shardwise._comm import collectives, world
from shardwise._data import batches
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._layout.sharding import REPLICATED, even_sharding
from shardwise._parallel.models import grids_of, ranks_of
from shardwise._tensor import convert
from shardwise._tensor.dist_tensor import DistTensor
from shardwise._utils import generators
from shardwise.hf import _caches as caches

_TOKENS = ("input_ids", "decoder_input_ids")


def generate(stock: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, DistTensor)]
    grids = [*grids_of(model), *(tensor._spec.layout.grid for tensor in given)]
    if not grids:
        return stock(model, *args, **kwargs)
    search = _Search(grids, given)
    args, kwargs = tuple(map(search.taken_in, args)), {name: search.taken_in(value) for name, value in kwargs.items()}
    with search.stack:
        search.begin(model, args, kwargs)
        return stock(model, *args, **kwargs)


class _Search:
    """The changes to one model for one call of `generate`. `stack` undoes them."""

    def __init__(self, grids: Sequence[Grid], given: Sequence[DistTensor]) -> None:
        ranks = ranks_of(grids)
        if world.rank() not in ranks:
            raise ValueError(
                f"rank {world.rank()} holds no part of this model; call generate on ranks {list(ranks)} only"
            )
        holding_all = (grid for grid in grids if len(grid.ranks) == len(ranks))
        self._grid = next(holding_all, None) or Grid(ranks, (len(ranks),), ("ranks",))
        self._prompts = next((tensor._spec.layout for tensor in given if any(tensor._spec.layout.shardings[:1])), None)
        self._caches: list[Any] = []
        self._draws_alike = True
        self.stack = contextlib.ExitStack()

    def _full(self, tensor: Tensor) -> Tensor:
        return convert.local_in(tensor, Layout(self._grid, tensor.shape)) if isinstance(tensor, DistTensor) else tensor

    def taken_in(self, value: Any) -> Any:
        """Gather tokens and masks. Embeddings, images and sound go only to the model, and keep their layout."""
        return self._full(value) if isinstance(value, DistTensor) and not value.is_floating_point() else value

    def begin(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._compare_ranks([*args, *(kwargs[name] for name in sorted(kwargs))])
        enter = self.stack.enter_context
        enter(model.register_forward_pre_hook(self._before, with_kwargs=True, prepend=True))
        enter(model.register_forward_hook(self._after))
        if model.config.is_encoder_decoder:
            enter(model.get_encoder().register_forward_pre_hook(self._before, with_kwargs=True, prepend=True))
        for module in filter(_has_only_plain_weights, model.modules()):
            enter(module.register_forward_pre_hook(self._without_wrappers))
        enter(caches.replaced(model, "_get_stopping_criteria", self._stopping_criteria))
        if hasattr(model, "_valid_auto_compile_criteria"):
            enter(caches.replaced(model, "_valid_auto_compile_criteria", _compiles_if_asked))

    def _compare_ranks(self, arguments: Sequence[Any]) -> None:
        """Compare prompts and generators. From different tokens, ranks would give nonsense and stop apart."""
        prompts = batches.digest([value for value in arguments if _holds_tokens(value)])
        draws = batches.digest(generators.capture(("cpu", "cuda")))
        reports = collectives.gather_objects((prompts, draws), self._grid.ranks)
        if len({prompts for prompts, _ in reports}) > 1:
            raise ValueError(
                "generate was given different prompts on different ranks, which work on one batch together; "
                "give all of them the same, or join each rank's own rows with shardwise.from_local"
            )
        self._draws_alike = len({draws for _, draws in reports}) == 1

    def _before(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._adopt_caches(kwargs)
        return args, {name: self._shard_rows(value) if name in _TOKENS else value for name, value in kwargs.items()}

    def _after(self, _: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, dict):
            self._adopt_caches(output)
            if "logits" in output:
                output["logits"] = self._full(output["logits"])

    def _without_wrappers(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Unwrap a replicated input. A token's time is mostly the host's, and plain ops cost it less."""
        if len(args) != 1 or type(args[0]) is not DistTensor:
            return None
        layout = args[0]._layout
        is_replicated = layout.is_replicated and layout.grid is self._grid and args[0]._link is None
        return (args[0]._local,) if is_replicated else None

    def _shard_rows(self, tokens: Any) -> Any:
        """Shard tokens as the prompts were, with all beams of a prompt on one rank."""
        prompts = self._prompts
        if prompts is None or type(tokens) is not Tensor or not prompts.shape[0] or len(tokens) % prompts.shape[0]:
            return tokens
        sharding = even_sharding(
            len(tokens), prompts.axes_by_dim()[0], prompts.grid.shape, len(tokens) // prompts.shape[0]
        )
        return convert.resharded(
            tokens, Layout(prompts.grid, tokens.shape, [sharding, *[REPLICATED] * (tokens.ndim - 1)])
        )

    def _adopt_caches(self, values: Mapping[str, Any]) -> None:
        for cache in filter(caches.is_cache, values.values()):
            if not any(cache is known for known in self._caches):
                self._caches.append(cache)
                self.stack.enter_context(caches.kept_sharded(cache, self._prompts.shape[0] if self._prompts else 0))

    def _stopping_criteria(self, stock: Callable[..., Any], generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        if generation_config.do_sample and not self._draws_alike:
            raise ValueError(
                "the ranks' random generators differ, so each would sample other tokens; "
                "call torch.manual_seed with one seed on all ranks before generate"
            )
        criteria = stock(generation_config, *args, **kwargs)
        if not collectives.any_rank(not all(map(_reads_only_tokens, criteria)), self._grid.ranks):
            return criteria
        voting = _voting(criteria.__class__)(criteria)
        voting.ranks = self._grid.ranks
        return voting


def _compiles_if_asked(stock: Callable[..., bool], model_kwargs: Any, generation_config: Any) -> bool:
    """On a GPU a static cache alone turns on CUDA graphs, which have never run with our collectives."""
    return generation_config.compile_config is not None and stock(model_kwargs, generation_config)


def _has_only_plain_weights(module: nn.Module) -> bool:
    kinds = set(map(type, module.parameters(recurse=False)))
    return kinds == {nn.Parameter} and next(module.children(), None) is None


def _holds_tokens(value: object) -> bool:
    return type(value) is Tensor and not value.is_floating_point()


def _reads_only_tokens(criterion: object) -> bool:
    """Whether a criterion is known to agree between ranks. Any other may look at a clock."""
    return type(criterion).__module__.startswith("transformers.") and not hasattr(criterion, "max_time")


@functools.cache
def _voting(stock_list: Any) -> Any:
    class Voting(stock_list):  # type: ignore[misc]
        """Stopping criteria by which a row stops on all ranks as soon as one says so."""

        ranks: collectives.Ranks

        def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
            is_done: Tensor = super().__call__(*args, **kwargs).int()
            collectives.all_reduce(is_done, self.ranks, "max")
            return is_done.bool()

    return Voting
