"""A sharded loader gives the batches of the loader itself, and can be resumed."""

import collections
import collections.abc
import ctypes
import dataclasses
import itertools
import os
import random
import time
import types

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset, get_worker_info

import shardwise as sw
from checkpoints import assert_refused
from ranks import on_cuda, on_mesh
from shardwise._comm import lineage
from shardwise._comm.error_sync import gather_from_all
from shardwise._comm.observer import Observer
from shardwise._data import batches, rows

pytestmark = [pytest.mark.filterwarnings("ignore:the dataset or the collate function draws"), pytest.mark.on_host]
Pair = collections.namedtuple("Pair", "number name")
# The test modules cannot be imported by name, so workers must inherit them.
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


class Rows(Dataset):
    def __init__(self, make, size=13):
        self.make, self.size, self.reads = make, size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        return self.make(index)


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(torch.arange(13)[info.id :: info.num_workers] if info else torch.randperm(13))


def nested(index):
    return {"x": torch.full((2,), index), "more": (Pair(index / 2, f"row {index}"), numpy.array([index]))}


def ragged(index):
    return torch.arange(index % 5 + 1) + index


@dataclasses.dataclass(frozen=True)
class Padded:
    ids: torch.Tensor
    extra: collections.UserDict


def pad_and_mask(samples):
    ids = nn.utils.rnn.pad_sequence(samples, batch_first=True)
    masked = ids if get_worker_info() else ids * torch.rand(ids.shape)
    return Padded(masked, collections.UserDict(tokens=torch.tensor(ids.numel()), longest=ids.shape[1]))


def plain(batch):
    """Comparable with ==, types included."""

    def show(leaf):
        leaf = sw.reshard(leaf, sw.init_mesh(all=-1), [None] * leaf.ndim) if isinstance(leaf, sw.DistTensor) else leaf
        return (leaf.dtype, leaf.tolist()) if isinstance(leaf, torch.Tensor) else leaf

    return repr(batches.map_leaves(show, batch))


def epochs(loader, count=2):
    """With a draw after each batch, as dropout would make."""
    return [(plain(batch), torch.rand(()).item()) for _ in range(count) for batch in loader]


def local_type():
    kind = collections.namedtuple("Local", "index")
    return DataLoader(Rows(kind), 6)


def augmented(index):
    return index + torch.rand(index % 3 + 1)[0] if index > 5 else torch.tensor(float(index))


def with_own_generator():
    generator = numpy.random.default_rng(0)
    return Rows(lambda index: index + generator.random())


def with_noise(samples):
    return torch.tensor(samples) + torch.rand(()) + random.random()


LOADERS = {
    "augmented": lambda: DataLoader(Rows(augmented), 4),
    "dataset's generator": lambda: DataLoader(with_own_generator(), 4, shuffle=True),
    "growing strings": lambda: DataLoader(Rows(lambda index: (index, "x" * index**3)), 3),
    "nested": lambda: DataLoader(Rows(nested), 6, shuffle=True),
    "padded": lambda: DataLoader(Rows(ragged), 6, shuffle=True, collate_fn=pad_and_mask),
    "mixed dtypes": lambda: DataLoader(Rows(lambda i: torch.tensor(i if i % 6 < 3 else i / 2)), 6, drop_last=True),
    "cannot be pickled": local_type,
    "own generator": lambda: DataLoader(Rows(int), 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "batch sampler": lambda: DataLoader(Subset(Rows(int), range(2, 9)), batch_sampler=[[3, 1, 1], [0], [6, 5], [2]]),
    "stream": lambda: DataLoader(Stream(), 4),
    "not batched": lambda: DataLoader(Rows(ragged, 4), None, shuffle=True),
    "list": lambda: [[torch.ones(size, 2)] for size in range(4)],
}
WITH_WORKERS = {
    "augmented in workers": lambda: DataLoader(Rows(augmented), 4, **WORKERS),
    "noisy collate": lambda: DataLoader(Rows(int), 4, True, collate_fn=with_noise, persistent_workers=True, **WORKERS),
    "workers": lambda: DataLoader(Rows(nested), 4, True, generator=torch.Generator().manual_seed(3), **WORKERS),
    "persistent": lambda: DataLoader(Rows(int), 4, True, collate_fn=torch.tensor, persistent_workers=True, **WORKERS),
    "stream with workers": lambda: DataLoader(Stream(), 4, **WORKERS),
}


def assert_same_epochs(build, *where):
    torch.manual_seed(0)
    want = epochs(build())
    torch.manual_seed(0)
    assert epochs(sw.shard_dataloader(build(), *where)) == want


@on_mesh((3,), (2, 2))
@pytest.mark.parametrize("kind", LOADERS)
def test_batches_and_draws_are_the_loaders_own(mesh, kind):
    assert_same_epochs(LOADERS[kind], mesh, mesh.dim_names[-1])


@on_mesh((2, 2))
@pytest.mark.parametrize("kind", ["nested", "padded"])
def test_several_dims_and_a_sub_mesh(mesh, kind):
    assert_same_epochs(LOADERS[kind], mesh, ("y", "x"))
    assert_same_epochs(LOADERS[kind], mesh[1], "y")


@on_mesh((3,))
@pytest.mark.parametrize("collate", [None, torch.tensor])
def test_a_rank_reads_and_holds_only_its_rows(mesh, collate):
    loader = sw.shard_dataloader(DataLoader(Rows(int, 8), 7, collate_fn=collate), mesh, "x")
    held = [row for batch in loader for row in batch.local().tolist()]
    assert held == [[0, 1, 2, 7], [3, 4], [5, 6]][sw.rank()]
    assert sorted(loader.dataset.reads) == [held[0], *held]  # one row twice, to see that it stays the same
    assert len(loader) == 2


def test_a_row_travels_without_the_tensor_that_it_is_a_view_of():
    assert len(rows.pickled([torch.zeros(10_000, 4)[3]])) < 500


def noisy(index):
    return torch.tensor([torch.rand(index + 1)[0], random.random(), numpy.random.rand()])


@on_mesh((2, 2))
def test_draws_by_row_split_no_generator_and_are_the_same_on_any_mesh(mesh):
    def run(dim, **options):
        torch.manual_seed(0)
        loader = sw.shard_dataloader(
            DataLoader(Subset(Rows(noisy), range(7)), 4, **options), mesh, dim, exact_draws=False
        )
        return torch.cat([batch.full() for _ in range(2) for batch in loader]).tolist(), torch.rand(()).item()

    random.seed(sw.rank())
    runs = [run("x"), run(("x", "y")), run("y", collate_fn=torch.stack), run("x", **WORKERS)]
    assert [run for runs in gather_from_all(runs) for run in runs] == [runs[0]] * 16
    assert len(numpy.unique(runs[0][0])) == 2 * 7 * 3
    assert random.random() == random.Random(sw.rank()).random()


@on_mesh((2,))
def test_generators_that_differ_between_ranks_do_not_split_the_order_or_the_collating(mesh):
    class Shuffled:
        def __iter__(self):
            return iter(random.sample(range(8), 8))

    random.seed(sw.rank())
    numpy.random.seed(sw.rank())
    loader = DataLoader(range(8), 4, sampler=Shuffled(), collate_fn=lambda x: torch.tensor(numpy.random.permutation(x)))
    assert sorted(row for batch in sw.shard_dataloader(loader, mesh, "x") for row in batch.tolist()) == list(range(8))


@on_mesh((2,))
def test_workers_see_the_programs_dataset(mesh):
    def start(worker):
        get_worker_info().dataset.make = lambda index: index + 100 * worker

    loader = sw.shard_dataloader(DataLoader(Rows(None, 4), 2, worker_init_fn=start, **WORKERS), mesh, "x")
    assert [batch.tolist() for batch in loader] == [[0, 1], [102, 103]]


@on_mesh((2,))
@pytest.mark.parametrize("kind", ["padded", "own generator", "stream", "augmented", *WITH_WORKERS])
def test_a_loader_resumes_anywhere_in_or_between_epochs(mesh, folder, kind):
    build = (LOADERS | WITH_WORKERS)[kind]

    def run(state, stops=()):
        """The places where a run can be saved are numbered, and each leaves a record."""
        records = []
        while state["epoch"] < 3:
            for batch in itertools.chain(state["loader"], [None]):
                state["epoch"] += batch is None
                records.append((plain(batch), torch.rand(()).item()))
                if len(records) in stops:
                    sw.save(state, folder / str(len(records)))
        return records

    torch.manual_seed(0)
    want = run({"loader": build(), "epoch": 0})
    epoch = len(want) // 3
    stops = [epoch, epoch + 2] if kind in WITH_WORKERS else [1, epoch - 1, epoch, epoch + 2]
    torch.manual_seed(0)
    assert run({"loader": sw.shard_dataloader(build(), mesh, "x"), "epoch": 0}, stops) == want
    for stop in stops:
        state = {"loader": sw.shard_dataloader(build(), sw.ProcessMesh([1, 0], ["z"]), "z"), "epoch": 0}
        assert run(sw.load(state, folder / str(stop))) == want[stop:]


@on_mesh((2,))
def test_resuming_reads_no_earlier_rows_and_notices_another_loader(mesh):
    def resumed(batch_size):
        loader = sw.shard_dataloader(DataLoader(Rows(int, 6), batch_size), mesh, "x")
        loader.load_state_dict(first.state_dict())
        return loader

    first = sw.shard_dataloader(DataLoader(Rows(int, 6), 2), mesh, "x")
    list(itertools.islice(first, 2))
    again = resumed(2)
    assert [batch.tolist() for batch in again] == [[4, 5]]
    assert again.dataset.reads == [4 + sw.rank()]
    assert_refused(lambda: list(resumed(3)), ValueError, "cannot resume")


@on_mesh((2,))
def test_an_error_in_one_row_is_raised_on_all_ranks_and_the_epoch_can_go_on(mesh):
    found = iter(sw.shard_dataloader(DataLoader(Rows(lambda index: 6 // (index - 1), 4), 2), mesh, "x"))
    assert_refused(lambda: next(found), ZeroDivisionError, "by zero")
    assert next(found).tolist() == [6, 3]
    unequal = sw.shard_dataloader(DataLoader(Rows(ragged), 2), mesh, "x")
    assert_refused(lambda: list(unequal), RuntimeError, "stack expects each tensor to be equal size")


@on_mesh((2, 2))
def test_ranks_with_different_data_are_told(mesh):
    rank = sw.rank()
    for loader, message in [
        (DataLoader(range(9), 4, shuffle=True, generator=torch.Generator().manual_seed(rank)), "different indices"),
        (DataLoader(range(4 + 4 * rank), 4), "at batch 1, ranks 0 and 1"),
        (DataLoader(Rows(lambda index: rank), 4), "different samples"),
        (DataLoader(range(9), 4, collate_fn=lambda samples: torch.tensor(rank)), "different batches"),
        ([torch.tensor([rank])], "different batches"),
    ]:
        assert_refused(lambda: list(sw.shard_dataloader(loader, mesh, "x")), RuntimeError, message)  # noqa: B023


class Collectives(Observer):
    def __init__(self):
        self.events = []

    def collective(self, event, run):
        self.events.append(event)
        return run()


def collectives_of_a_steady_batch(loader, *where):
    found = iter(sw.shard_dataloader(loader, *where))
    next(found)
    with Collectives() as seen:
        next(found)
    return [(event.kind, len(event.ranks)) for event in seen.events], seen.events


@on_mesh((2, 2))
def test_a_steady_batch_takes_no_gather_of_the_whole_job(mesh):
    tally, along_a_dim = ("all_reduce", 4), ("all_gather", 2)
    for loader, where, want in [
        (DataLoader(Rows(int), 4), mesh, [tally]),
        (DataLoader(Rows(int), 4), mesh.select(y=0), [tally]),
        (DataLoader(Stream(), 4), mesh, [tally]),
        (DataLoader(Rows(nested), 4), mesh, [tally, along_a_dim]),
        (DataLoader(Rows(int), 4, collate_fn=torch.tensor), mesh, [tally, along_a_dim, along_a_dim, tally]),
    ]:
        kinds, events = collectives_of_a_steady_batch(loader, where, "x")
        assert kinds == want and events[0].nbytes == 24


def after_a_step(found):
    """The next batch, after a step that took longer than the workers and the other ranks did."""
    assert found._ahead is None or found._ahead.is_done(60)
    return next(found)


@on_mesh((2, 2))
@pytest.mark.parametrize("kind", ["rows", "strings", "samples", "stream"])
def test_with_workers_a_steady_batch_waits_for_no_other_rank(mesh, kind):
    def build():
        dataset = {"stream": Stream(), "strings": Rows(nested)}.get(kind, Rows(int))
        collate = torch.tensor if kind == "samples" else None
        return DataLoader(dataset, 2, collate_fn=collate, **WORKERS | {"num_workers": 1 + (kind == "stream")})

    found = iter(sw.shard_dataloader(build(), mesh, "x"))
    got = [next(found)]
    with Collectives() as seen:
        got += [after_a_step(found) for _ in range(5)]
    assert not seen.events
    assert [plain(batch) for batch in [*got, *found]] == [plain(batch) for batch in build()]


@on_mesh((2,))
def test_looking_ahead_changes_neither_errors_nor_when_the_sampler_draws(mesh):
    class Drawing:
        def __iter__(self):
            return (torch.randint(50, ()).item() + 10 if place != 7 else 0 for place in range(16))

    def run(wrap, take):
        torch.manual_seed(0)
        found, records = iter(wrap(DataLoader(Rows(lambda index: 600 // index), 2, sampler=Drawing(), **WORKERS))), []
        for _ in range(8):
            try:
                records.append((take(found).tolist(), torch.rand(()).item()))
            except ZeroDivisionError:
                records.append(None)
        return records

    want = run(lambda loader: loader, next)
    assert run(lambda loader: sw.shard_dataloader(loader, mesh, "x"), after_a_step) == want and want[3] is None


@on_mesh((2,))
def test_workers_that_wait_for_the_step_or_die_do_not_hang_or_go_unseen(mesh, folder):
    stepped = folder / f"step {sw.rank()}"

    def make(index):
        while index > 1 and not stepped.exists():
            time.sleep(0.01)
        return os._exit(0) if index == 5 else index

    found = iter(sw.shard_dataloader(DataLoader(Rows(make, 8), 2, prefetch_factor=1, **WORKERS), mesh, "x"))
    assert next(found).tolist() == [0, 1]
    with sw.dry_run(ranks=2):  # which first calls off the look at the second batch
        stepped.touch()
    with pytest.raises(RuntimeError, match="worker.*exited unexpectedly"):
        for _ in range(3):
            after_a_step(found)


@on_mesh((2,))
@pytest.mark.parametrize("habit", ["skips a batch", "collates by rank"])
def test_what_is_settled_ahead_still_cannot_differ(mesh, habit):
    def collate(samples):
        return torch.tensor(samples) + sw.rank() * (habit == "collates by rank" and samples[0] > 0)

    found = iter(sw.shard_dataloader(DataLoader(Rows(int), 2, collate_fn=collate, **WORKERS), mesh, "x"))
    batch = next(found)
    takes_another = habit == "collates by rank" or sw.rank() == 0
    with pytest.raises(RuntimeError, match="different tensors"):
        (after_a_step(found) if takes_another else batch).sum().item()
    if not takes_another:
        next(found)
        lineage.histories().clear()  # these ranks serve the next test


@on_cuda((2,))
def test_a_dataset_that_draws_on_the_gpu(mesh):
    def build():
        return DataLoader(Rows(lambda index: index + torch.rand((), device="cuda"), 8), 4)

    assert_same_epochs(build, mesh, "x")
    by_row = sw.shard_dataloader(build(), mesh, "x", exact_draws=False)
    assert len({round(value % 1, 4) for batch in by_row for value in batch.tolist()}) == 8
    assert len(by_row.dataset.reads) == 4 + 1


AUGMENT = types.ModuleType("augment")


class Helped(Dataset):
    """Its generators are in another module and in its class, and only a helper names them."""

    shared = random.Random()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + self.noise()

    @classmethod
    def noise(cls):
        return sum(AUGMENT.generator.random() for _ in range(2)) + cls.shared.random()


@on_mesh((2,))
def test_generators_in_modules_and_classes_are_found(mesh):
    def build():
        AUGMENT.generator = numpy.random.default_rng(0)
        Helped.shared.seed(0)
        return DataLoader(Helped(), 4)

    assert_same_epochs(build, mesh, "x")


@on_mesh((2,))
@pytest.mark.parametrize("options", [{}, WORKERS], ids=["alone", "workers"])
def test_a_generator_inside_a_c_library_raises_or_gives_one_devices_rows(mesh, options):
    library = ctypes.CDLL(None)

    def build(seed=7):
        library.srand48(seed)
        return DataLoader(Rows(lambda index: index + library.lrand48(), 8), 4, **options)

    assert_refused(lambda: list(sw.shard_dataloader(build(), mesh, "x")), RuntimeError, "every_row=True")
    assert epochs(sw.shard_dataloader(build(), mesh, "x", every_row=True), 1)[1][0] == epochs(build(), 1)[1][0]
    with pytest.warns(UserWarning, match="if that has a seed"):
        assert len(list(sw.shard_dataloader(build(sw.rank()), mesh, "x"))) == 2


@on_mesh((2,))
def test_exact_draws_say_what_they_cost_and_generators_that_differ_anyway_cost_nothing(mesh):
    with pytest.warns(UserWarning, match="every rank now reads every row.*exact_draws=False"):
        list(sw.shard_dataloader(DataLoader(Rows(augmented), 4), mesh, "x"))
    unseeded = numpy.random.default_rng()
    random.seed(sw.rank())
    loader = sw.shard_dataloader(DataLoader(Rows(lambda _: unseeded.random() + random.random(), 8), 4), mesh, "x")
    assert len({value for batch in loader for value in batch.tolist()}) == 8 and len(loader.dataset.reads) == 4 + 1
    next(iter(loader))
    assert len(set(gather_from_all(repr(loader.state_dict())))) == 1


@on_mesh((2,))
def test_a_users_mapping_is_left_as_it_was(mesh):
    class Batch(collections.abc.MutableMapping):
        def __init__(self, **entries):
            self.entries = entries

        __getitem__ = lambda self, key: self.entries[key]  # noqa: E731
        __setitem__ = lambda self, key, value: self.entries.update({key: value})  # noqa: E731
        __delitem__ = lambda self, key: self.entries.pop(key)  # noqa: E731
        __iter__ = lambda self: iter(self.entries)  # noqa: E731
        __len__ = lambda self: len(self.entries)  # noqa: E731

    given = Batch(x=(values := torch.arange(4)))
    (batch,) = sw.shard_dataloader([given], mesh, "x")
    assert given["x"] is values and type(batch) is Batch and batch["x"].placements == (sw.Shard(0),)


@on_mesh((2,))
def test_bad_arguments(mesh):
    for loader, dim, message in [
        (DataLoader(range(9), sampler=DistributedSampler(range(9))), "x", "divided twice"),
        (Rows(int), "x", "wrap a dataset"),
        ([], "dp", "no dim 'dp'"),
        ([], ("x", "x"), "several different ones"),
        (sw.shard_dataloader([], mesh, "x"), "x", "sharded already"),
    ]:
        with pytest.raises(ValueError, match=message):
            sw.shard_dataloader(loader, mesh, dim)
