"""The hooks and fixtures behind `ranks.on_mesh`."""

import contextlib

import pytest
import torch

import shardwise as sw
from ranks import DIM_NAMES, Pools, RankSession, RemoteTest, Setting
from shardwise._comm import observer
from shardwise._tools.spot_check import SpotCheck


def pytest_configure(config):
    config.addinivalue_line("markers", "on_mesh: runs on every rank of a mesh; set by ranks.on_mesh")


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("on_mesh"):
        device_types = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        settings = [Setting(shape, device_type) for device_type in device_types for shape in mark.kwargs["shapes"]]
        metafunc.parametrize("setting", settings, ids=str, indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.pluginmanager.has_plugin(RankSession.NAME):
        return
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
    # Otherwise the job's spot check would watch whichever tests come first.
    for watcher in [watcher for watcher in observer.active if isinstance(watcher, SpotCheck)]:
        watcher.__exit__()
    # A device context is a torch function mode: without one, CPU tests take the path that users take.
    with torch.device("cuda", torch.cuda.current_device()) if on_cuda else contextlib.nullcontext():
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
