"""A rank skips another stage's module only if it is shown to have no effects."""

import collections
import contextvars
import functools
import gc
import itertools
import logging
import random
import sys
import types

import numpy
import pytest
import torch
import transformers
from torch import nn

import shardwise as sw
from compare import assert_same
from pipelined import (
    CLOSE,
    blocks,
    gradients,
    inputs,
    language_loss,
    rows_on_y,
    squares,
    step_on_one_device,
    tiny_llama,
)
from ranks import on_mesh
from shardwise._comm import observer
from shardwise._parallel.pipeline.effects import Effects

calls, LOG, VARIABLE = 0, [], contextvars.ContextVar("count", default=0)


def count_in_a_global():
    global calls
    calls += 1
    return calls


def append_to_a_global():
    LOG.append(None)
    return len(LOG)


def with_a_closure():
    count = 0

    def draw():
        nonlocal count
        count += 1
        return count

    return draw


def with_a_class():
    class Counter:
        count = 0

        def __call__(self):
            Counter.count += 1
            return self.count

    return Counter()


class Slotted:
    __slots__ = ("count",)

    def __call__(self):
        self.count = getattr(self, "count", 0) + 1
        return self.count


def with_a_nested_object():
    state = types.SimpleNamespace(inner=types.SimpleNamespace(counts=collections.Counter()))
    return lambda: state.inner.counts.update("a") or state.inner.counts["a"]


def with_a_module():
    module = types.ModuleType("counters")
    module.count = 0
    return lambda: setattr(module, "count", module.count + 1) or module.count


def with_memory(memory):
    return lambda: float(memory.__iadd__(1)[0])


# Each makes a function that gives another number every time.
SOURCES = {
    "python": lambda: lambda: random.uniform(0, 1),
    "numpy": lambda: lambda: numpy.random.rand(),
    "own python": lambda: random.Random(0).random,
    "own numpy": lambda: lambda rng=numpy.random.default_rng(0): rng.random(),  # noqa: B008
    "own numpy method": lambda: numpy.random.RandomState(0).rand,
    "own torch": lambda: functools.partial(torch.rand, (), device="cpu", generator=torch.Generator().manual_seed(0)),
    "iterator": lambda: itertools.count().__next__,
    "generator": lambda: functools.partial(next, (number for number in range(999))),
    "global": lambda: count_in_a_global,
    "list": lambda: append_to_a_global,
    "closure": with_a_closure,
    "class": with_a_class,
    "slots": Slotted,
    "nested": with_a_nested_object,
    "module": with_a_module,
    "default": lambda: lambda seen=[]: seen.append(0) or len(seen),
    "context": lambda: lambda: VARIABLE.set(VARIABLE.get() + 1) and VARIABLE.get(),
    "tensor": lambda: with_memory(torch.zeros(1)),
    "array": lambda: with_memory(numpy.zeros(1)),
}


class Jittered(nn.Linear):
    def __init__(self, source):
        super().__init__(6, 6)
        self.source = source

    def forward(self, x):
        return super().forward(x) * (1 + float(self.source()) % 0.7)


def effect_of(module, *args):
    effects = Effects([module, args])
    with effects.watching():
        module(*args)
    return effects.found()


@pytest.mark.parametrize("source", SOURCES)
def test_each_kind_of_effect_is_found(source):
    module = Jittered(SOURCES[source]())
    assert all(effect_of(module, torch.ones(6)) for _ in range(3))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "mixtral"])
def test_unmodified_language_models_have_none(kind):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    config = transformers.AutoConfig.for_model(kind, **sizes, num_attention_heads=2, num_key_value_heads=2)
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.ones(1, 3, dtype=torch.long)
    model(ids, labels=ids)  # whatever is set up lazily
    effects = Effects([model])
    with effects.watching():
        model(ids, labels=ids)
    assert effects.found() is None


def test_code_that_changes_only_its_own_objects_has_none_and_a_debugger_sees_it_all():
    def source(table={"a": [1]}, logger=logging.getLogger(__name__)):  # noqa: B006, B008
        logger.debug("called")
        fresh = types.SimpleNamespace(items=list(table["a"]))
        fresh.items.append(random.Random(0).random())
        return with_a_closure()() + len(fresh.items)

    before, seen = sys.gettrace(), []
    sys.settrace(tracer := lambda frame, *_: seen.append(frame.f_code))
    try:
        assert effect_of(Jittered(source), torch.ones(6)) is None and sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert source.__code__ in seen


@on_mesh((2,), (2, 2))
def test_modules_with_effects_give_one_devices_numbers(mesh, monkeypatch):
    def run(source, is_pipelined):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed):
            seed(0)
        monkeypatch.setitem(globals(), "calls", 0)
        shared = SOURCES[source]()
        model = nn.Sequential(Jittered(shared), Jittered(shared))
        step = sw.Pipeline(model, mesh, "x").step if is_pipelined else functools.partial(step_on_one_device, model)
        put = rows_on_y(mesh) if is_pipelined else lambda x: x
        return [step(squares, map(put, inputs(2, 2))) for _ in range(2)], gradients(model)

    for source in ("python", "numpy", "own numpy", "own torch", "global", "iterator", "nested"):
        assert_same(run(source, True), run(source, False), **CLOSE)


class Products(observer.Observer):
    keeps_tensors, count = False, 0

    def op(self, call, run):
        self.count += call.name == "linear"
        return run()


@on_mesh((2,))
@pytest.mark.parametrize(
    ("kind", "skip", "products"),
    [("blocks", True, (2, 2)), ("blocks", False, (4, 4)), ("llama", True, (7, 8))],
)
def test_later_steps_skip_the_modules_of_other_stages(mesh, kind, skip, products):
    model, x = (blocks(), torch.ones(2, 6)) if kind == "blocks" else (tiny_llama(), torch.randint(16, (1, 4)))
    pipe = sw.Pipeline(model, mesh, "x", skip_modules=skip)
    for _ in range(2):
        with Products() as seen:
            pipe.step(lambda model, x: model(x)[0].sum(), [x])
    assert seen.count == products[pipe.stage]


@on_mesh((2,))
def test_a_skipped_module_that_begins_to_count_raises(mesh):
    switch = types.SimpleNamespace(is_on=False)
    model = nn.Sequential(nn.Linear(6, 6), Jittered(lambda: switch.is_on and append_to_a_global()))
    pipe = sw.Pipeline(model, mesh, "x")
    pipe.step(squares, inputs(2))
    switch.is_on = True
    with pytest.raises(RuntimeError, match=r"'1' sets an attribute or changes a container.*skip_modules=False"):
        pipe.step(squares, inputs(2))


@on_mesh((2,))
def test_hooks_for_all_modules_see_those_of_other_stages(mesh):
    pipe, seen = sw.Pipeline(blocks(2), mesh, "x"), []
    pipe.step(squares, inputs(2))
    with nn.modules.module.register_module_forward_hook(lambda *_: seen.append(None)):
        for _ in range(2):
            pipe.step(squares, inputs(2))
    assert len(seen) == 2 * 7


@on_mesh((2,))
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
def test_no_activation_waits_for_the_garbage_collector(mesh, schedule):
    """One that did would also pass for a tensor that its module keeps, and end the skipping."""
    pipe = sw.Pipeline(tiny_llama(num_hidden_layers=2), mesh, "x", schedule=schedule)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for _ in range(3):
            pipe.step(language_loss, list(torch.randint(16, (2, 2, 5))))
        gc.collect()
        assert sum(type(found) is sw.DistTensor for found in gc.garbage) == 0
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
