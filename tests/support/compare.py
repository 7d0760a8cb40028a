"""Run one program on one device and on a mesh, and compare."""

import torch
from torch.utils._pytree import tree_leaves

import shardwise as sw
from shardwise._comm.observer import Observer


def whole(value):
    """A DistTensor's value on every rank, also outside its mesh. Anything else is returned as it is."""
    if not isinstance(value, sw.DistTensor):
        return value
    return sw.reshard(value, sw.init_mesh(all=-1), [None] * value.ndim).local()


def assert_same(got, want, **tolerance):
    got, want = [whole(value) for value in tree_leaves(got)], tree_leaves(want)
    assert len(got) == len(want)
    for mine, theirs in zip(got, want):
        if isinstance(theirs, torch.Tensor | float):
            torch.testing.assert_close(mine, theirs, equal_nan=True, **tolerance)
        else:
            assert mine == theirs


def putter(mesh):
    """`put(tensor, *specs)` makes a leaf. Dims that the mesh lacks, and those left out, stay whole."""

    def put(tensor, *specs, requires_grad=False):
        if mesh is None:
            return tensor.detach().clone().requires_grad_(requires_grad)
        specs = [spec if spec in mesh.dim_names else None for spec in specs] + [None] * (tensor.ndim - len(specs))
        return sw.shard_tensor(tensor.detach(), mesh, specs, requires_grad=requires_grad)

    return put


def same_as_one_device(mesh, program, **tolerance):
    """`program(put)` returns what is to be compared. Returns the mesh's results."""
    torch.manual_seed(0)
    want = program(putter(None))
    torch.manual_seed(0)
    got = program(putter(mesh))
    assert_same(got, want, **tolerance)
    return got


class Traffic(Observer):
    """The kinds of this rank's collectives, in order, and the groups of ranks that they were among."""

    def __init__(self):
        self.kinds, self.groups = [], set()

    def collective(self, event, run):
        self.kinds.append(event.kind)
        self.groups.add(event.ranks)
        return run()
