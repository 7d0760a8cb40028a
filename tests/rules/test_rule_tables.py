"""Every entry of the table of ops, by brute force: samples in several layouts against full tensors.

For one op: `pytest tests/rules -k "one_op and cumsum"`.
"""

import functools
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import shardwise as sw
from op_samples import bad_calls_of, calls_in, database, every_sample_of, own_samples, samples_of
from programs import cut
from ranks import on_mesh
from shardwise._layout.grid import Grid
from shardwise._layout.layout import Layout
from shardwise._layout.sharding import REPLICATED, even_sharding
from shardwise._rules import table
from shardwise._rules.names import spelling_of
from shardwise._rules.pointwise import is_tagged
from shardwise._rules.rule import Operand
from shardwise._tensor.links import ensure_reduced

pytestmark = pytest.mark.filterwarnings("ignore")


def placed(sample, mesh, dims):
    """The sample's arguments, each a copy of a new leaf so that the op may write it, and those leaves."""
    leaves, remaining = [], iter(dims)

    def place(tensor):
        leaves.append(cut(tensor.detach().clone().requires_grad_(tensor.requires_grad), mesh, next(remaining)))
        return leaves[-1].clone()

    return *tree_map_only(torch.Tensor, place, (sample.args, sample.kwargs)), leaves


def outcome(sample, mesh, dims):
    """The results, the arguments afterwards and the gradients, by name; or the exception."""
    args, kwargs, leaves = placed(sample, mesh, dims)
    torch.manual_seed(1)
    try:
        results = tree_leaves(sample.function(*args, **kwargs))
        roots = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
        sources = [leaf for leaf in leaves if leaf.requires_grad]
        seeds = [torch.rand(root.shape).to(root.dtype) for root in roots]
        gradients = torch.autograd.grad(roots, sources, seeds, allow_unused=True) if roots and sources else ()
    except Exception as error:
        return error
    groups = {
        "result": [torch.zeros_like(result) for result in results] if "empty" in sample.name else results,
        "argument": [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)],
        "gradient": [torch.zeros_like(source) if g is None else g for g, source in zip(gradients, sources)],
    }
    named = {f"{kind} {index}": value for kind, values in groups.items() for index, value in enumerate(values)}
    return {name: ensure_reduced(value) if isinstance(value, sw.DistTensor) else value for name, value in named.items()}


def compare(found, expected, tolerance):
    """Each rank compares its own block, which checks every replica and needs no collective."""
    if not isinstance(expected, torch.Tensor | float):
        assert found == expected, f"{found} for {expected}"
        return
    if isinstance(expected, torch.Tensor):
        assert (found.shape, found.requires_grad) == (expected.shape, expected.requires_grad)
    if isinstance(found, sw.DistTensor):
        found, expected = (
            found.local(),
            sw.shard_tensor(expected.detach(), found.process_mesh, found.placements, device=expected.device).local(),
        )
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def layouts_of(sample, extra, seed):
    """All tensors cut along their first dim, their second, and their last; then mixtures, with plain tensors."""
    tensors, chance = sample.tensors, random.Random(seed)
    ndim = max(tensor.ndim for tensor in tensors)
    yield from ([dim] * len(tensors) for dim in (0, -1, 1)[:ndim])
    for _ in range(extra if len(tensors) > 1 or ndim > 3 else 0):
        dims = [chance.choice([None, *range(tensor.ndim)]) for tensor in tensors]
        yield dims if dims.count(None) < len(dims) else [0, *dims[1:]]


def differences(sample, mesh, extra=1, seed=0, tolerance=1e-5):
    expected = outcome(sample, mesh, [None] * len(sample.tensors))
    for dims in layouts_of(sample, extra, seed):
        found, name = outcome(sample, mesh, dims), "the outcome"
        try:
            assert type(found) is type(expected), f"{found!r:.300} for {expected!r:.300}"
            if isinstance(expected, dict):
                assert list(found) == list(expected)
                for name in expected:
                    compare(found[name], expected[name], tolerance)
        except (AssertionError, TypeError) as error:
            shapes = tree_map_only(torch.Tensor, lambda t: list(t.shape), (sample.args, sample.kwargs))
            yield f"{sample.name}{shapes} cut along {dims}, {name}: {' '.join(str(error).split())}"


def record_use(patch):
    """Returns a set that gains a name and its entry's function whenever that entry takes a call."""
    used = set()

    def recording(name, entry):
        @functools.wraps(entry.function)
        def function(*args, **kwargs):
            result = entry.function(*args, **kwargs)
            if result is not None or entry.kind in ("lowering", "handler"):
                used.add((name, entry.function))
            return result

        return entry._replace(function=function)

    for name, entries in table.entries.items():
        patch.setitem(table.entries, name, [recording(name, entry) for entry in entries])
    forget_plans()
    return used


def forget_plans():
    for forget in table.on_change:
        forget()


def without_a_sample(used):
    """Each name needs a sample, and so does each function that serves some names.

    Kernels are steps of lowerings, not ops. Queries read no values, and have tests of their own.
    """
    names, functions = {name for name, _ in used}, {function for _, function in used}
    names |= {"positive"} | (set() if torch.cuda.is_available() else {"cuda", "pin_memory"})  # +x is x itself
    names |= {"cholesky", "qr"} if torch.__version__ >= "2.14" else set()  # removed from torch
    absent = {name for name in ["_upsample_lanczos2d_aa"] if not hasattr(torch.ops.aten, name)}  # not there yet
    return sorted(
        f"{name} ({entry.function.__name__})"
        for name, entries in table.entries.items()
        for entry in entries
        if isinstance(name, str) and entry.function.__module__.startswith(("shardwise._rules", "shardwise._ops"))
        if entry.kind != "user" and name not in absent and (name not in names or entry.function not in functions)
    )


@on_mesh((3,), seconds=1200)
def test_every_entry_matches_whole_tensors(mesh, device):
    samples = [sample for op in database() for sample in samples_of(op, device, count=2)] + own_samples()
    try:
        with pytest.MonkeyPatch.context() as patch:
            used = record_use(patch)
            faults = [fault for sample in samples for fault in differences(sample, mesh)]
    finally:
        forget_plans()
    assert not faults, "\n".join(faults)
    assert not without_a_sample(used)


@on_mesh((2,), seconds=600)
def test_bad_calls_raise_what_one_device_raises(mesh, device):
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills `empty`, alike on all ranks
    try:
        samples = [sample for op in database() for sample in bad_calls_of(op, device)]
    finally:
        torch.use_deterministic_algorithms(False)
    faults = [fault for sample in samples for fault in differences(sample, mesh)]
    assert len(samples) > 300
    assert not faults, "\n".join(faults)


@functools.cache
def samples_by_name(device):
    found = {}
    for sample in [sample for op in database() for sample in samples_of(op, device, count=4)] + own_samples():
        for name in {spelling_of(func).key for func, _, _ in calls_in(sample)}:
            found.setdefault(name, []).append(sample)
    return found


def op_names():
    listed = [name for name, entries in table.entries.items() if isinstance(name, str) and entries[-1].kind != "user"]
    return sorted({*listed, *filter(is_tagged, dir(torch._C._VariableFunctions))})


@pytest.mark.slow
@on_mesh((3,), seconds=600)
@pytest.mark.parametrize("name", op_names())
def test_one_op(mesh, device, name):
    samples = sorted(samples_by_name(device).get(name, []), key=lambda sample: name not in sample.name)[:8]
    if not samples:
        pytest.skip("no sample calls it by this name")
    faults = [fault for sample in samples for fault in differences(sample, mesh, extra=2)]
    assert not faults, "\n".join(faults)


def operand(tensor, dim=0):
    grid = Grid(range(2), (2,), ("x",))
    shardings = [
        even_sharding(size, [0], (2,)) if at == dim and size else REPLICATED for at, size in enumerate(tensor.shape)
    ]
    return Operand(Layout(grid, tensor.shape, shardings), tensor.stride(), 0, tensor.dtype)


def consult(func, *args, **kwargs):
    args, kwargs = tree_map_only(torch.Tensor, operand, (args, kwargs))
    return table.consult(spelling_of(func).key, func, args, kwargs)


@pytest.mark.parametrize(
    "mistake", [lambda x, dim: x.shpae, lambda x, dim: x.shape[dim + 1], lambda x, dim: x.dim(), lambda x, dim: {}[dim]]
)
def test_a_mistake_in_a_rule_raises(monkeypatch, mistake):
    monkeypatch.setitem(table.entries, "cumsum", [table.Entry("rule", mistake)])
    with pytest.raises(RuntimeError, match="rule for cumsum failed.*fault in shardwise"):
        consult(torch.cumsum, torch.ones(4, 4), 1)


def test_a_call_that_a_rule_does_not_cover_is_left_to_the_fallback():
    x = torch.ones(4, 4)
    assert consult(torch.addmm, x, x, x[0]) is None  # torch refuses it
    assert consult(torch.isin, 1, x) is None  # a number for a tensor
    assert consult(torch.histc, x, 4, torch.tensor(0), 1) is None  # a tensor for a number
    assert consult(torch.addmm, 1, x, x, x) is None  # another overload


@pytest.mark.slow
def test_no_rule_fails_on_any_sample():
    faults = set()
    for sample in [sample for op in database() for sample in every_sample_of(op)] + own_samples():
        for func, args, kwargs in calls_in(sample):
            if all(t.layout is torch.strided for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)):
                try:
                    consult(func, *args, **kwargs)
                except Exception as error:
                    if "fault in shardwise" in str(error):
                        faults.add(f"{sample.name}: {error}")
    assert not faults, "\n".join(sorted(faults))
