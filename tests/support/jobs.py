"""Start `shardwise run` on a small script, and see what it prints and leaves behind.

The launcher is forked from a process that has imported torch, which saves seconds. The ranks start as they always do,
so scripts import torch only where they need it.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import textwrap
import time

import psutil
import pytest

from ranks import SLOW_IMPORTS

PATIENCE = 180

PREAMBLE = """
import os, pathlib, signal, subprocess, sys, time
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
pathlib.Path(f"pid-{os.getpid()}").touch()

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

def ready():
    pathlib.Path(f"ready-{rank}").touch()

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def save_when_preempted():
    import multiprocessing
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True)
    worker.start()
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    ready()
    while not signals:
        time.sleep(0.02)
    pathlib.Path("saving").touch()
    time.sleep(6)  # longer than the ranks of a failed job are given
    say("saved", len(signals), worker.is_alive())

def start_child(**options):
    pathlib.Path(f"pid-{subprocess.Popen(['sleep', '600'], **options).pid}").touch()

def start_mesh():
    global sw, torch, mesh, x
    import torch, shardwise as sw
    # Imports may take longer than a short --timeout.
    imported = f"../imported-{os.environ['MASTER_PORT']}"
    pathlib.Path(f"{imported}-{rank}").touch()
    for other in range(sw.world_size()):
        wait_for(f"{imported}-{other}")
    mesh = sw.init_mesh(dp=-1)
    x = sw.shard_tensor(torch.arange(8.0).view(4, 2), mesh, ["dp", None])
"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def launch(folder, arguments, environment, namespace, ignored):
    if namespace:
        with open(f"/var/run/netns/{namespace}") as handle:
            assert ctypes.CDLL(None).setns(handle.fileno(), 0) == 0
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for number, name in ((1, "output"), (2, "errors")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), number)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
    for number in (signal.SIGHUP, *ignored):
        signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
    from shardwise._cli import main

    sys.exit(main(arguments))


class Job:
    def __init__(self, folder, body, options, arguments, environment, namespace, ignored):
        self.folder, self.script = folder, folder / "script.py"
        folder.mkdir()
        self.script.write_text(PREAMBLE + textwrap.dedent(body))
        for name in ("output", "errors"):
            (folder / name).touch()
        own = (
            "OMP_NUM_THREADS",
            "PYTHONHASHSEED",
            "GLOO_SOCKET_IFNAME",
            "NCCL_SOCKET_IFNAME",
            "SHARDWISE_SPOT_CHECK",
            "SHARDWISE_TIMEOUT",
        )
        inherited = {name: value for name, value in os.environ.items() if name not in own}
        environment = {**inherited, "TMPDIR": str(folder), **environment}
        arguments = ["run", *options, "script" if "-m" in options else "script.py", *arguments]
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([name for name in SLOW_IMPORTS if name in sys.modules])
        self.launcher = context.Process(target=launch, args=(folder, arguments, environment, namespace, ignored))
        self.launcher.start()

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def errors(self):
        return (self.folder / "errors").read_text()

    @property
    def lines(self):
        return sorted(self.output.splitlines())

    def line(self, code):
        """How the launcher names the script's line that holds this code."""
        ((number, text),) = [row for row in enumerate(self.script.read_text().splitlines(), 1) if code in row[1]]
        return f"{self.script}:{number}: {text.strip()}"

    def wait_until(self, condition):
        wait_until(lambda: condition() or not self.launcher.is_alive())
        assert condition(), self.errors

    def wait_until_ready(self, ranks=2):
        self.wait_until(lambda: len(list(self.folder.glob("ready-*"))) == ranks)

    def living(self):
        found = []
        for path in self.folder.glob("pid-*"):
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(path.name.removeprefix("pid-")))
                if process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def finish(self):
        """The launcher's exit status. When it exits, all else must have."""
        self.launcher.join(PATIENCE)
        assert self.launcher.exitcode is not None, self.errors
        assert self.living() == []
        assert not list(self.folder.glob("shardwise-run-*"))
        return self.launcher.exitcode


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(body, options="-n 2", arguments=(), namespace=None, ignored=(), **environment):
        folder = tmp_path / f"jöb {len(jobs)}"
        jobs.append(Job(folder, body, options.split(), arguments, environment, namespace, ignored))
        return jobs[-1]

    yield start
    for job in jobs:
        job.launcher.kill()
        job.launcher.join()


def sockets_of(*pids):
    return [connection for connection in psutil.net_connections() if connection.pid in pids]
