"""Every public name has a docstring with an example, and the examples run on 2 ranks."""

import doctest
import io

import pytest
import torch

import shardwise as sw
import shardwise.lightning
from ranks import on_mesh

PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (sw, sw.hf, shardwise.lightning)
    for name in package.__all__
    if callable(getattr(package, name))
}


@on_mesh((2,))
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.on_host] * name.endswith("Trainer")) for name in PUBLIC]
)
def test_the_examples_of_a_public_name_run(mesh, folder, monkeypatch, name):
    monkeypatch.chdir(folder)
    names = {"torch": torch, "nn": torch.nn, "sw": sw}
    tests = doctest.DocTestFinder().find(PUBLIC[name], name, module=False, globs=names)
    own = [test for test in tests if test.examples and "sw." in test.docstring]
    assert own, f"{name} has no example"
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE), io.StringIO()
    with sw.random_mode("exact"):  # puts the mode back
        failures = sum(runner.run(test, out=report.write).failed for test in own)
    assert not failures, report.getvalue()
