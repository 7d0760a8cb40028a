"""Jobs of two launchers: over loopback, and in two network namespaces that a veth pair joins."""

import os
import pathlib
import re
import shutil
import signal
import socket
import subprocess
import sys
import uuid

import pytest

from jobs import PATIENCE, free_port, sockets_of
from jobs import start as start

BACKENDS = {"static": "--node-rank {host}", "c10d": "--rdzv-conf is_host={host}"}


@pytest.fixture
def on_loopback(start):
    def start_both(body, backend):
        options = f"-n 1 --nnodes 2 --rdzv-endpoint 127.0.0.1:{free_port()} --local-addr 127.0.0.1 {BACKENDS[backend]}"
        environment = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        return [start(body, options.format(host=host), **environment) for host in range(2)]

    return start_both


@pytest.mark.parametrize("backend", ["static", pytest.param("c10d", marks=pytest.mark.slow)])
def test_two_launchers_form_one_job(on_loopback, backend):
    for job in on_loopback("start_mesh(); say(x.sum().item(), sw.world_size())", backend):
        assert job.finish() == 0, job.errors
        assert job.lines == ["28.0 2"]


@pytest.mark.parametrize(("backend", "other"), [("static", "time.sleep(600)"), ("c10d", "pass")])
def test_a_failure_on_one_host_ends_all_with_the_same_cause(on_loopback, backend, other):
    for job in on_loopback(f"if rank == 1: raise KeyError('there')\n{other}", backend):
        assert job.finish() == 1
        assert "shardwise: rank 1 raised:" in job.errors and job.errors.endswith("KeyError: 'there'\n")


@pytest.mark.parametrize(("sent", "words"), [(signal.SIGTERM, "got SIGTERM"), (signal.SIGKILL, "lost contact")])
def test_a_launcher_that_is_stopped_takes_the_other_along(on_loopback, sent, words):
    first, second = on_loopback("ready(); time.sleep(600)", "static")
    for job in (first, second):
        job.wait_until_ready(1)
    os.kill(first.launcher.pid, sent)
    assert second.finish() == 1
    assert words in second.errors


@pytest.mark.parametrize("both", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_all_hosts_share_a_hash_seed_and_have_time_to_save_when_one_is_preempted(on_loopback, both):
    first, second = jobs = on_loopback('say(hash("a")); save_when_preempted()', "static")
    for job in jobs:
        job.wait_until_ready(1)
    os.kill(second.launcher.pid, signal.SIGTERM)
    if both:
        first.wait_until((first.folder / "saving").exists)
        os.kill(first.launcher.pid, signal.SIGTERM)
    assert [job.finish() for job in jobs] == [128 + signal.SIGTERM if both else 1, 128 + signal.SIGTERM]
    assert first.lines == second.lines and "saved 1 True" in first.lines


@pytest.mark.parametrize(
    ("backend", "sent"), [("static", signal.SIGINT), pytest.param("c10d", signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_signal_ends_the_wait_for_the_other_hosts(start, backend, sent):
    host = BACKENDS[backend].format(host=int(backend == "c10d"))
    job = start("", f"-n 1 --nnodes 2 --rdzv-endpoint 127.0.0.1:{free_port()} --local-addr 127.0.0.1 {host}")
    job.wait_until(lambda: list(job.folder.glob("shardwise-run-*")) and sockets_of(job.launcher.pid))
    os.kill(job.launcher.pid, sent)
    assert job.finish() == 128 + sent
    assert "Traceback" not in job.errors


@pytest.mark.slow
def test_a_host_joins_a_running_job(start):
    body = """
        start_mesh()
        ready()
        while sw.world_size() < 3:
            x.sum()
        say(x.sum().item())
    """
    options = f"-n 1 --nnodes 2:3 --rdzv-endpoint 127.0.0.1:{free_port()} --local-addr 127.0.0.1 --rdzv-conf "
    environment = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    jobs = [start(body, f"{options}last_call_timeout=1,is_host={host}", **environment) for host in (1, 0)]
    for job in jobs:
        job.wait_until_ready(1)
    jobs.append(start(body, f"{options}is_host=0", **environment))
    for job in jobs:
        assert job.finish() == 0, job.errors
        assert job.lines == ["28.0"]
    assert all("because a host has joined" in job.errors for job in jobs[:2])


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


class Network:
    """Two hosts, with no way out but to each other."""

    def __init__(self):
        self.hosts = [f"shardwise-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def build(self):
        for host in self.hosts:
            ip("netns", "add", host)
        ip("-n", self.hosts[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", self.hosts[1])
        for number, host in enumerate(self.hosts, 1):
            ip("-n", host, "address", "add", f"192.0.2.{number}/24", "dev", "wire")
            for interface in ("lo", "wire"):
                ip("-n", host, "link", "set", interface, "up")

    def set_link(self, state):
        ip("-n", self.hosts[1], "link", "set", "wire", state)

    def remove(self):
        for host in self.hosts:
            subprocess.run(["ip", "netns", "delete", host], capture_output=True)


@pytest.fixture
def network():
    if not shutil.which("ip"):
        pytest.skip("needs the ip command, from iproute2")
    network = Network()
    try:
        try:
            network.build()
        except subprocess.CalledProcessError as refusal:
            pytest.skip(f"cannot make network namespaces: {refusal.stderr.strip()}")
        yield network
    finally:
        network.remove()


def cut_a_running_job(start, network, options):
    body = """
        start_mesh()
        say(attempt, x.sum().item())
        if attempt == 0:
            ready()
            wait_for("go")
        total = x.sum()
        say(attempt, "done", total.item())
    """
    options = f"-n 1 --nnodes 2 --rdzv-endpoint 192.0.2.1:29400 --timeout 5 {options}"
    jobs = [start(body, options, namespace=host) for host in network.hosts]
    for job in jobs:
        job.wait_until_ready(1)
    network.set_link("down")
    for job in jobs:
        (job.folder / "go").touch()
    return jobs


@pytest.mark.slow
def test_a_cut_link_ends_both_hosts_with_the_line_that_waited(start, network):
    """The spot check leaves the host that lacks the store in a call to it, which has no timeout."""
    jobs = cut_a_running_job(start, network, "")
    for job in jobs:
        assert job.finish() == 1
        assert job.lines == ["0 28.0"]
        assert f"\n    at {job.line('total = x.sum()')}" in job.errors
        assert "No word from 1 of the 2 hosts" in job.errors
    assert "waiting in all_reduce" in jobs[0].errors


@pytest.mark.slow
def test_a_job_starts_again_when_the_link_is_back(start, network):
    jobs = cut_a_running_job(start, network, "--max-restarts 1")
    for job in jobs:
        job.wait_until(lambda job=job: "starting all ranks again" in job.errors)
    network.set_link("up")
    for job in jobs:
        assert job.finish() == 0, job.errors
        assert job.lines == ["0 28.0", "1 28.0", "1 done 28.0"]


@pytest.mark.slow
def test_the_slurm_recipe(network, tmp_path):
    """Two stand-ins play SLURM's part: they list the hosts, and start a task on each."""
    manual = (pathlib.Path(__file__).parents[2] / "docs" / "launching.md").read_text(encoding="utf-8")
    (recipe,) = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", manual, re.DOTALL)
    first, second = (f'ip netns exec {host} timeout {PATIENCE} "$@"' for host in network.hosts)
    programs = {"scontrol": "echo 192.0.2.1; echo 192.0.2.2", "srun": f"{first} & {second} && wait $!"}
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "train.py").write_text(
        "import shardwise as sw\nprint(sw.ones([4], sw.init_mesh(dp=-1), ['dp']).sum().item())"
    )
    path = os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])
    slurm = {"SLURM_JOB_ID": "4711", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "node[1-2]"}
    environment = {**os.environ, **slurm, "PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    job = subprocess.run(["bash", "-c", recipe], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("4.0") == 2
