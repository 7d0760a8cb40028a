"""`shard_dataloader`: a loader's own batches, sharded along a mesh dim."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import DistributedSampler

from shardwise._comm.mesh import ProcessMesh, grid_of
from shardwise._data.epoch import Epoch
from shardwise._data.feed import Feed


def shard_dataloader(
    loader: Iterable[Any],
    mesh: ProcessMesh,
    dim: str | Sequence[str],
    *,
    exact_draws: bool = True,
    every_row: bool = False,
) -> ShardedLoader:
    """Yield the batches of `loader`, in its order, with each tensor's first dim sharded along a mesh dim.

    All ranks iterate together. For each batch they add up a checksum, and swap its strings, or its samples if the
    collate function is a custom one; with workers, they do so while the step before runs. A rank reads only its own
    rows of a map-style dataset.

    Args:
        loader: the DataLoader, or other iterable of batches, that one device would use. Its batch size is the
            global one, and it has no DistributedSampler.
        mesh: where the batches are to lie.
        dim: the mesh dim that shards them, or several.
        exact_draws: if the dataset draws random numbers, every rank reads every row, to draw them as one device
            does. With False, or under `random_mode("fast")`, each row gets a seed of its own instead.
        every_row: each rank runs the loader as it is, and keeps its shard. It is for a dataset with a state that
            shardwise cannot see, such as a generator inside a C library.

    Returns:
        An iterable with the loader's length and attributes, and with `state_dict` and `load_state_dict`.

    Raises:
        ValueError: the loader divides its data by rank already, or the mesh has no such dim.
        RuntimeError: while iterating, if the ranks' batches differ, or the dataset turns out to need `every_row`.

    Example:
        >>> loader = torch.utils.data.DataLoader(range(6), batch_size=4)
        >>> [batch.tolist() for batch in sw.shard_dataloader(loader, sw.init_mesh(dp=-1), "dp")]
        [[0, 1, 2, 3], [4, 5]]
    """
    return ShardedLoader(loader, mesh, dim, exact_draws, every_row)


class ShardedLoader:
    """What `shard_dataloader` returns. Other attributes, such as `dataset`, are those of the loader."""

    def __init__(
        self,
        loader: Iterable[Any],
        mesh: ProcessMesh,
        dim: str | Sequence[str],
        exact_draws: bool = True,
        every_row: bool = False,
    ) -> None:
        self._loader = loader
        dim_names = tuple(dim) if isinstance(dim, list | tuple) else (dim,)
        _check(loader, dim_names)
        self._feed = Feed(loader, grid_of(mesh), dim_names, exact_draws, every_row)

    def __len__(self) -> int:
        return len(self._feed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return Epoch(self._feed)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was yielded. It holds on any mesh, and does not communicate."""
        return self._feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration goes on from the saved position. Later epochs' orders depend on the global generators."""
        if not isinstance(state, Mapping) or not {"epochs", "position", "generators"} <= state.keys():
            raise ValueError("this is not the state of a sharded loader; pass what its state_dict() gave")
        self._feed.load_state_dict(state)


def _check(loader: Any, dim_names: Sequence[Any]) -> None:
    if isinstance(loader, ShardedLoader):
        raise ValueError(
            'this loader is sharded already; to shard along several mesh dims, pass them together: ("a", "b")'
        )
    if not isinstance(loader, Iterable) or isinstance(loader, str | Mapping):
        raise ValueError(
            f"shard_dataloader takes a DataLoader or another iterable of batches, not a {type(loader).__name__}; "
            "wrap a dataset in torch.utils.data.DataLoader"
        )
    if not dim_names or len(set(dim_names)) < len(dim_names):
        raise ValueError(f"cannot shard batches along {list(dim_names)}; name one mesh dim, or several different ones")
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        if isinstance(sampler := getattr(owner, "sampler", None), DistributedSampler) and sampler.num_replicas > 1:
            raise ValueError(
                "this loader has a DistributedSampler, so its batches would be divided twice; "
                "use shuffle=True and the global batch size instead"
            )
