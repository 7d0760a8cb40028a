"""What the tests of data parallel training and ZeRO share."""

import collections

import torch
from torch import nn

import shardwise as sw
from shardwise._comm.observer import Observer


class Traffic(Observer):
    """The collectives that move more than a few scalars."""

    def __init__(self):
        self.events = []

    def collective(self, event, run):
        if event.nbytes > 32:
            self.events.append(event)
        return run()

    @property
    def kinds(self):
        return collections.Counter(event.kind for event in self.events)


def rows(tensor, mesh):
    return tensor if mesh is None else sw.shard_tensor(tensor, mesh, ["x"] + [None] * (tensor.ndim - 1))


def whole(tensor):
    return tensor.full() if isinstance(tensor, sw.DistTensor) else tensor


def assert_same(got, want, **tolerance):
    got = [whole(value) for value in got]
    torch.testing.assert_close(got, list(want), **({"rtol": 1e-4, "atol": 1e-5} | tolerance))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def mlp(layers=3, width=6):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))
