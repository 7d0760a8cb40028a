"""The tree walker: it never writes to what it is given, and by default it opens what dispatch opens."""

import collections
import collections.abc
import dataclasses
import types

import pytest
import torch

from shardwise._dispatch import signature
from shardwise._utils import trees


class Wrapper(collections.abc.MutableMapping):
    __slots__ = ("entries",)

    def __init__(self, entries):
        self.entries = entries

    def __getitem__(self, key):
        return self.entries[key]

    def __setitem__(self, key, value):
        self.entries[key] = value

    def __delitem__(self, key):
        del self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class Attributes(Wrapper):
    pass


class Dotted(dict):
    def __init__(self, entries):
        super().__init__(entries)
        self.__dict__ = self


@dataclasses.dataclass(frozen=True)
class Record:
    x: object


@pytest.mark.parametrize(
    ("make", "keeps_type"),
    [
        (Wrapper, True),
        (lambda entries: Attributes(Wrapper(entries)), True),
        (collections.UserDict, True),
        (collections.ChainMap, True),
        (collections.OrderedDict, True),
        (Dotted, True),
        (types.MappingProxyType, False),
    ],
)
def test_a_mapping_is_copied_and_never_written_to(make, keeps_type):
    given = make({"x": 1, "y": [2, "a"]})
    changed = trees.map_leaves(int, lambda number: -number, given, records=True)
    assert dict(changed) == {"x": -1, "y": [-2, "a"]} and dict(given) == {"x": 1, "y": [2, "a"]}
    assert type(changed) is (type(given) if keeps_type else dict)
    assert getattr(changed, "x", -1) == -1


def test_a_mapping_that_cannot_be_copied_becomes_a_dict():
    class Itself(collections.UserDict):
        def __copy__(self):
            return self

    given = Itself(x=1)
    assert (trees.map_leaves(int, str, given, records=True), given) == ({"x": "1"}, {"x": 1})


def test_without_records_it_finds_the_operands_that_dispatch_finds():
    Pair = collections.namedtuple("Pair", "a b")
    a, b, c, d, e = torch.arange(5)
    value = [a, Pair(slice(b), {"c": c}), collections.OrderedDict(d=d), Record(e)]
    scanned = []
    signature.scan(value, [], scanned, False)
    assert trees.leaves(torch.Tensor, value) == scanned == [0, 1, 2]
    assert trees.leaves(torch.Tensor, value, records=True) == [0, 1, 2, 3, 4]
    assert trees.map_leaves(torch.Tensor, int, value, records=True)[3] == Record(4)
