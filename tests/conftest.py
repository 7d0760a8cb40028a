"""The hooks and fixtures behind `ranks.on_mesh`."""

import contextlib
import functools
import inspect
import os
import re

import pytest
import torch

import cuda_standin
import shardwise as sw
from ranks import DIM_NAMES, Pools, RankSession, RemoteTest, Setting
from shardwise._comm import world
from strict_transport import strict_backend

# A test file that uses one of these starts processes, or takes seconds to build a model.
NOT_PURE = {"architectures", "hub_models", "jobs", "multiprocessing", "runpy", "subprocess", "transformers"}


def pytest_addoption(parser):
    parser.addoption("--standin", action="store_true", help="run only the CUDA variants, on the stand-in if need be")


def pytest_configure(config):
    # Otherwise transformers asks the hub for kernels on CUDA, and TRL reports each run to it.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    config.addinivalue_line("markers", "on_mesh: runs on every rank of a mesh; set by ranks.on_mesh")
    config.addinivalue_line("markers", "cuda: runs with CUDA tensors, on GPUs or on the stand-in; set by conftest.py")
    config.addinivalue_line("markers", "on_host: the default device stays the CPU, as loaders and trainers expect")
    config.addinivalue_line("markers", "unit: quick, and starts no process; set by conftest.py")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("on_mesh"):
        if only := mark.kwargs["only"]:
            device_types = [only]
        elif metafunc.config.getoption("standin"):
            device_types = ["cuda"]
        else:
            device_types = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        settings = [Setting(shape, device_type) for device_type in device_types for shape in mark.kwargs["shapes"]]
        metafunc.parametrize("setting", settings, ids=str, indirect=True)


@functools.cache
def is_pure(module):
    """Whether the file's own imports leave out all of NOT_PURE."""
    imported = re.findall(r"^ *(?:from|import) (\w+)", inspect.getsource(module), re.MULTILINE)
    return NOT_PURE.isdisjoint(imported)


def pytest_itemcollected(item):
    if item.get_closest_marker("on_mesh"):
        if item.callspec.params["setting"].device_type == "cuda":
            item.add_marker("cuda")
    elif isinstance(item, pytest.Function) and not item.get_closest_marker("slow") and is_pure(item.module):
        item.add_marker("unit")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.pluginmanager.has_plugin(RankSession.NAME):
        return
    if config.getoption("standin"):
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("cuda")])
        items[:] = [item for item in items if item.get_closest_marker("cuda")]
    pools = Pools(config)
    config.add_cleanup(pools.close)
    for index, item in enumerate(items):
        if item.get_closest_marker("on_mesh"):
            items[index] = RemoteTest.from_parent(item.parent, name=item.name, test=item, pools=pools)


@pytest.fixture(autouse=True)
def setting(request):
    """Seeds every test. On ranks it also makes the rank's device the default one."""
    setting = getattr(request, "param", None)
    on_cuda = setting is not None and setting.device_type == "cuda"
    torch.manual_seed(0)
    if on_cuda and cuda_standin.is_loaded():
        world.join()
        world.current.backend.stages_through_cpu = False  # take NCCL's branches, though gloo carries the tensors
    with contextlib.ExitStack() as stack:
        if on_cuda and cuda_standin.is_loaded():
            stack.enter_context(strict_backend())
        # A device context is a torch function mode: without one, CPU tests take the path that users take.
        if on_cuda and not request.node.get_closest_marker("on_host"):
            stack.enter_context(torch.device("cuda", torch.cuda.current_device()))
        yield setting


@pytest.fixture
def mesh(setting):
    ranks = torch.arange(setting.world_size, device="cpu").view(setting.shape).tolist()
    return sw.ProcessMesh(ranks, dim_names=list(DIM_NAMES[: len(setting.shape)]))


@pytest.fixture
def device(setting):
    return torch.get_default_device()


@pytest.fixture
def folder(request, setting):
    """An empty folder, the same on all ranks."""
    return request.config.pluginmanager.get_plugin(RankSession.NAME).folder
