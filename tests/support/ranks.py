"""Run a test on every rank of a mesh.

    @on_mesh((2,), (3,), (2, 2))
    def test_something(mesh): ...

Each rank is a long-lived process with a pytest session of its own, which collects the same file and
runs the test that it is told to. Fixtures, marks and parameters therefore work as they do anywhere,
and nothing has to be picklable.
"""

import dataclasses
import faulthandler
import math
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pathlib
import signal
import sys
import tempfile
import threading
import time

import pytest
import torch
import torch.distributed as dist

import cuda_standin

DIM_NAMES = ("x", "y", "z")
# Once a rank has failed, the others are probably waiting for it in a collective.
SECONDS_AFTER_A_FAILURE = 5
SLOW_IMPORTS = ("torch", "torch._dynamo", "transformers.modeling_utils")


def on_mesh(*shapes, seconds=120):
    """Run the test on a mesh of each shape, on each kind of device. Past `seconds` it has hung."""
    return pytest.mark.on_mesh(shapes=shapes, seconds=seconds, only=None)


def on_cuda(*shapes, seconds=120):
    """As `on_mesh`, but with CUDA tensors only: on GPUs, or on the stand-in where there are none."""
    return pytest.mark.on_mesh(shapes=shapes, seconds=seconds, only="cuda")


def on_cpu(*shapes, seconds=120):
    """As `on_mesh`, but with CPU tensors only: for what a GPU lacks, or answers with an assertion that ends its use."""
    return pytest.mark.on_mesh(shapes=shapes, seconds=seconds, only="cpu")


def standin():
    """The stand-in's counters, `launches()` and `host_syncs()`. On a real GPU it skips the test."""
    if not cuda_standin.is_loaded():
        pytest.skip("only the stand-in counts kernels and host syncs")
    return sys.modules["cuda_standin.device"]


@dataclasses.dataclass(frozen=True)
class Setting:
    """Where a test runs."""

    shape: tuple[int, ...]
    device_type: str

    @property
    def world_size(self):
        return math.prod(self.shape)

    def __str__(self):
        return "x".join(map(str, self.shape)) + ("" if self.device_type == "cpu" else f"-{self.device_type}")


@dataclasses.dataclass(frozen=True)
class Verdict:
    outcome: str  # passed, skipped, xfailed or failed
    detail: str = ""


class RankSession:
    """The pytest plugin that makes a rank's session run tests on request."""

    NAME = "rank_session"

    def __init__(self, pipe):
        self.__name__ = self.NAME
        self.pipe = pipe
        self.folder = None
        self.items = {}
        self.reports = []
        self.directories = {}

    def pytest_collect_directory(self, path, parent):
        # pytest ties a conftest's fixtures to the first node of its folder, and would make a new one for each file.
        return self.directories.setdefault(path, pytest.Dir.from_parent(parent, path=path))

    def pytest_collection(self):
        return True

    def pytest_report_teststatus(self):
        return "", "", ""

    def pytest_collectreport(self, report):
        self.reports.append(report)

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtestloop(self, session):
        while True:
            path, nodeid, self.folder = self.pipe.recv()
            self.reports.clear()
            if nodeid not in self.items:
                self.items.update((item.nodeid, item) for item in session.perform_collect([path]))
            if item := self.items.get(nodeid):
                self.reports.clear()
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            sys.stdout.flush()
            self.pipe.send(self.verdict(found=item is not None))

    def verdict(self, found):
        if failures := [report.longreprtext for report in self.reports if report.failed]:
            return Verdict("failed", "\n".join(failures))
        if not found:
            return Verdict("failed", "this rank did not collect the test: its id must be the same in every process")
        for report in self.reports:
            if report.skipped and hasattr(report, "wasxfail"):
                return Verdict("xfailed", report.wasxfail)
            if report.skipped:
                return Verdict("skipped", report.longrepr[2].removeprefix("Skipped: "))
        return Verdict("passed")


def exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def join_world(rank, world_size, device_type, store_path):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    torch.set_num_threads(1)
    backend = "gloo"
    if device_type == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        torch.cuda.set_device(rank % torch.cuda.device_count())
        # NCCL refuses two ranks on one GPU.
        if torch.cuda.device_count() >= world_size and dist.is_nccl_available():
            backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=dist.FileStore(store_path, world_size), rank=rank, world_size=world_size)


def serve(rank, world_size, device_type, store_path, log_path, pipe, pytest_arguments):
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.register(signal.SIGUSR1, file=log, all_threads=False)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    join_world(rank, world_size, device_type, store_path)
    os.environ.pop("PYTEST_ADDOPTS", None)
    pytest.main(pytest_arguments, plugins=[RankSession(pipe)])


_STANDIN_SERVER = multiprocessing.forkserver.ForkServer()


def start(process, on_standin):
    """Ranks are forked from a server that has made the slow imports. The stand-in needs a server of its own."""
    imports = [name for name in SLOW_IMPORTS if name in sys.modules]
    with pytest.MonkeyPatch.context() as patch:
        if on_standin:
            _STANDIN_SERVER.set_forkserver_preload(imports)
            patch.setenv("PYTHONPATH", cuda_standin.environment()["PYTHONPATH"])
            patch.setattr(multiprocessing.forkserver, "connect_to_new_process", _STANDIN_SERVER.connect_to_new_process)
        else:
            multiprocessing.set_forkserver_preload(imports)
        process.start()


class Pool:
    """The rank processes of one world size and device type."""

    def __init__(self, world_size, device_type, pytest_arguments):
        context = multiprocessing.get_context("forkserver")
        self.scratch = tempfile.TemporaryDirectory(prefix="shardwise-ranks-")
        self.logs = [pathlib.Path(self.scratch.name, f"{rank}.log") for rank in range(world_size)]
        self.pipes, self.processes = [], []
        store_path = os.path.join(self.scratch.name, "store")
        for rank, log in enumerate(self.logs):
            log.touch()
            ours, theirs = context.Pipe()
            arguments = (rank, world_size, device_type, store_path, log, theirs, pytest_arguments)
            process = context.Process(target=serve, args=arguments)
            start(process, on_standin=device_type == "cuda" and not torch.cuda.is_available())
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, path, nodeid, seconds):
        """One verdict per rank."""
        with tempfile.TemporaryDirectory(dir=self.scratch.name) as folder:
            for pipe, process in zip(self.pipes, self.processes):
                if process.is_alive():
                    pipe.send((str(path), nodeid, pathlib.Path(folder)))
            return self.collect(seconds)

    def collect(self, seconds):
        verdicts, waiting = {}, set(self.pipes)
        deadline = time.monotonic() + seconds
        while waiting and (ready := multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))):
            for pipe in ready:
                waiting.remove(pipe)
                rank = self.pipes.index(pipe)
                verdicts[rank] = self.receive(rank)
                if verdicts[rank].outcome == "failed":
                    deadline = min(deadline, time.monotonic() + SECONDS_AFTER_A_FAILURE)
        return [verdicts.get(rank) or self.describe_hang(rank) for rank in range(len(self.pipes))]

    def receive(self, rank):
        try:
            return self.pipes[rank].recv()
        except (EOFError, ConnectionError):
            self.processes[rank].join(SECONDS_AFTER_A_FAILURE)
            return Verdict("failed", f"died with exit code {self.processes[rank].exitcode}")

    def describe_hang(self, rank):
        log = self.logs[rank]
        printed = log.stat().st_size
        os.kill(self.processes[rank].pid, signal.SIGUSR1)
        time.sleep(0.3)
        stack = log.read_bytes()[printed:].decode(errors="replace")
        os.truncate(log, printed)
        frames = [line for line in stack.splitlines() if "/pluggy/" not in line]
        above_pytest = next((index for index, line in enumerate(frames) if "/_pytest/" in line), None)
        return Verdict("failed", "\n".join(["hung", *frames[:above_pytest]]))

    def take_output(self):
        """What each rank has printed since the last call."""
        outputs = [log.read_text(errors="replace") for log in self.logs]
        for log in self.logs:
            os.truncate(log, 0)
        return outputs

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes):
            process.join()
            pipe.close()
        self.scratch.cleanup()


class Pools:
    """Starts pools on demand, and keeps each until its ranks may be out of step."""

    def __init__(self, config):
        self.pools = {}
        self.pytest_arguments = ["-qq", "--capture=no", "--tb=short", "-p", "no:cacheprovider"]
        self.pytest_arguments += ["--rootdir", str(config.rootpath), *config.getini("testpaths")]
        if config.inipath:
            self.pytest_arguments += ["-c", str(config.inipath)]

    def run(self, item, setting, seconds):
        key = (setting.world_size, setting.device_type)
        if key not in self.pools:
            self.pools[key] = Pool(*key, self.pytest_arguments)
        pool, in_step = self.pools[key], False
        try:
            verdicts = pool.run(item.path, item.nodeid, seconds)
            in_step = {verdict.outcome for verdict in verdicts} in ({"passed"}, {"skipped"})
            for rank, output in enumerate(pool.take_output()):
                item.add_report_section("call", f"output of rank {rank}", output)
            return verdicts
        finally:
            if not in_step:
                self.pools.pop(key).close()

    def close(self):
        while self.pools:
            self.pools.popitem()[1].close()


class RemoteTest(pytest.Item):
    """Stands for an `on_mesh` test in the main session, so that its fixtures run on the ranks only."""

    def __init__(self, *, test, pools, **kwargs):
        super().__init__(**kwargs)
        self.test, self.pools = test, pools

    def runtest(self):
        seconds, setting = (
            self.test.get_closest_marker("on_mesh").kwargs["seconds"],
            self.test.callspec.params["setting"],
        )
        if setting.device_type == "cuda" and torch.version.cuda and not torch.cuda.is_available():
            pytest.skip("there is no GPU, and the stand-in for one needs a CPU-only build of torch")
        verdicts = self.pools.run(self, setting, seconds)
        ranks_by_failure = {}
        for rank, verdict in enumerate(verdicts):
            if verdict.outcome == "failed":
                ranks_by_failure.setdefault(verdict.detail, []).append(str(rank))
        if ranks_by_failure:
            failures = [f"rank {', '.join(ranks)}: {detail}" for detail, ranks in ranks_by_failure.items()]
            pytest.fail("\n\n".join(failures), pytrace=False)
        for verdict in verdicts:
            if verdict.outcome != "passed":
                (pytest.skip if verdict.outcome == "skipped" else pytest.xfail)(verdict.detail)

    def repr_failure(self, excinfo, style=None):
        if excinfo.errisinstance(pytest.fail.Exception):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self):
        return self.test.reportinfo()
