"""What a user meets before the first op: the wheel, and the check of torch at import."""

import pathlib
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
import torch

import shardwise as sw
from shardwise import _supported

ROOT = pathlib.Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def check_again():
    runpy.run_path(_supported.__file__)


@pytest.mark.parametrize("version", ["2.9.1+cpu", "1.13.0", "2.10.0a0+git1234"])
def test_an_old_torch_is_refused(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError, match=f"needs torch 2.11 or newer, but this is torch {re.escape(version)}"):
        check_again()


def test_a_torch_that_has_not_been_tried_gets_a_warning(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    with pytest.warns(UserWarning, match="has not been tried on torch 3.0.0"):
        check_again()


def test_a_torch_that_has_dropped_a_private_function_is_refused(monkeypatch):
    monkeypatch.delitem(sys.modules, "shardwise._internals")
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    with pytest.raises(ImportError, match="lacks a private function.*_current_graph_task_id.*pip install"):
        check_again()


def test_a_torch_without_gloo_is_refused(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_gloo_available", lambda: False)
    with pytest.raises(ImportError, match="needs torch.distributed with gloo"):
        check_again()


def test_pip_and_the_check_agree_on_the_oldest_torch():
    assert "torch>={}.{}".format(*_supported.OLDEST) in PROJECT["dependencies"]


def test_the_core_imports_none_of_the_extras():
    code = "import sys, shardwise, shardwise.hf; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "shardwise.hf" in loaded and {"transformers", "peft", "accelerate"}.isdisjoint(loaded)


@pytest.mark.slow
def test_the_wheel_holds_every_module_and_the_licence(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, project], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
    modules = {path.relative_to(ROOT / "src").as_posix() for path in (ROOT / "src").rglob("*.py")}
    assert {*modules, "shardwise/py.typed", f"shardwise-{sw.__version__}.dist-info/licenses/LICENSE"} <= names


EARLIER = """
import torch

def make():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)
    return Double.apply

class Scale(torch.autograd.Function):
    forward = staticmethod(lambda x, by=3: by * x)
    setup_context = staticmethod(lambda ctx, inputs, output: setattr(ctx, "by", inputs[1]))
    backward = staticmethod(lambda ctx, gradient: (ctx.by * gradient, None))

double, scale, hidden = make(), Scale.apply, [make(), Scale.apply]

import shardwise as sw

mesh = sw.init_mesh(tp=1)
for function in [double, scale, *hidden]:
    x = sw.shard_tensor(torch.ones(1), mesh, ["tp"], requires_grad=True)
    try:
        (function(x) + x).backward()
        print(x.grad.item(), function(torch.ones(1)).item())
    except RuntimeError as error:
        print(error)
"""


def test_a_function_that_was_bound_before_the_import_keeps_its_gradient_or_raises():
    lines = subprocess.run(
        [sys.executable, "-c", EARLIER], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert lines[:2] == ["3.0 2.0", "4.0 3.0"]
    if torch.__version__ < "2.14":
        assert lines[2:] == lines[:2]
    else:
        assert ["import shardwise before" in line for line in lines[2:]] == [True, True]
