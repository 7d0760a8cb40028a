"""Run a small program on one device and in many layouts, and compare all that it can observe."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import shardwise as sw
from compare import Traffic


def moves(traffic):
    return [kind for kind in traffic.kinds if kind != "all_reduce"]


def cut(tensor, mesh, dim):
    """`dim` is cut along the first mesh dim, and the one before it along a second. None leaves the tensor plain."""
    if dim is None:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    spec = [None] * tensor.ndim
    for offset, name in enumerate(mesh.dim_names[: tensor.ndim]):
        spec[(dim - offset) % tensor.ndim] = name
    return sw.shard_tensor(tensor, mesh, spec, device=tensor.device)


def gathered(value):
    return value.full() if isinstance(value, sw.DistTensor) else value


def outcome(program, inputs, traffic):
    """Results, gradients, and the number that the generator would draw next."""
    torch.manual_seed(1)
    copies = [tensor.clone() for tensor in inputs]  # which the program may write
    with traffic:
        results = tree_leaves(program(*copies))
    after = torch.rand(())
    results = [gathered(result) for result in results]
    losses = [(r * torch.rand(r.shape)).sum() for r in results if isinstance(r, torch.Tensor) and r.requires_grad]
    sources = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = torch.autograd.grad(sum(losses), sources, allow_unused=True) if losses and sources else ()
    return results, [gathered(gradient) for gradient in gradients], after


def layouts_of(inputs):
    """Each dim of each input alone, and then of all inputs at once."""
    for position, tensor in enumerate(inputs):
        for dim in range(tensor.ndim):
            yield [dim if other == position else None for other in range(len(inputs))]
    if len(inputs) > 1:
        yield from ([dim] * len(inputs) for dim in (0, -1))
        yield list(itertools.islice(itertools.cycle((0, -1)), len(inputs)))


def check(mesh, program, *inputs, local=None, **tolerance):
    """On a 1-D mesh, with each input cut along its dim in `local`, the program may only all-reduce."""
    expected = outcome(program, [cut(tensor, mesh, None) for tensor in inputs], Traffic())
    for dims in [*layouts_of(inputs), *([local] if local else [])]:
        traffic = Traffic()
        found = outcome(program, [cut(tensor, mesh, dim) for tensor, dim in zip(inputs, dims)], traffic)
        torch.testing.assert_close(found, expected, equal_nan=True, msg=f"cut along {dims}: {{}}".format, **tolerance)
        if dims is local and mesh.ndim == 1:
            assert not moves(traffic)


def check_error(mesh, program, *inputs):
    """Every rank raises one device's type of exception, in every layout."""
    with pytest.raises((RuntimeError, ValueError, IndexError, TypeError)) as expected:
        program(*(tensor.clone() for tensor in inputs))
    for dims in layouts_of(inputs):
        with pytest.raises(expected.type):
            program(*(cut(tensor, mesh, dim) for tensor, dim in zip(inputs, dims)))


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def ints(high, *shape):
    return torch.randint(high, shape)
