"""Jobs of two launchers: over loopback, and in two network namespaces that a veth pair joins."""

import os
import shutil
import signal
import socket
import subprocess
import uuid

import pytest

from jobs import free_port
from jobs import start as start

BACKENDS = {"static": "--node-rank {host}", "c10d": "--rdzv-conf is_host={host}"}


@pytest.fixture
def on_loopback(start, tmp_path):
    def start_both(body, backend):
        options = f"-n 1 --nnodes 2 --rdzv-endpoint 127.0.0.1:{free_port()} --local-addr 127.0.0.1 {BACKENDS[backend]}"
        environment = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "SHARED": str(tmp_path)}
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
    assert words in second.errors.splitlines()[-1]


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


def cut_a_running_job(start, network, folder, options):
    body = """
        start_mesh()
        say(attempt, x.sum().item())
        ready()
        wait_for("go")
        total = x.sum()
        say(attempt, "done", total.item())
    """
    options = f"-n 1 --nnodes 2 --rdzv-endpoint 192.0.2.1:29400 --timeout 5 {options}"
    jobs = [start(body, options, namespace=host, SHARED=str(folder)) for host in network.hosts]
    for job in jobs:
        job.wait_until_ready(1)
    network.set_link("down")
    for job in jobs:
        (job.folder / "go").touch()
    return jobs


def test_a_cut_link_ends_both_hosts_with_the_line_that_waited(start, network, tmp_path):
    for job in cut_a_running_job(start, network, tmp_path, ""):
        assert job.finish() == 1
        assert job.lines == ["0 28.0"]
        assert f"all_reduce among ranks 0, 1, for sum,\n    at {job.line('total = x.sum()')}" in job.errors
        assert "no word from 1 of the 2 hosts" in job.errors


@pytest.mark.slow
def test_a_job_starts_again_when_the_link_is_back(start, network, tmp_path):
    jobs = cut_a_running_job(start, network, tmp_path, "--max-restarts 1")
    for job in jobs:
        job.wait_until(lambda job=job: "starting all ranks again" in job.errors)
    network.set_link("up")
    for job in jobs:
        assert job.finish() == 0, job.errors
        assert job.lines == ["0 28.0", "1 28.0", "1 done 28.0"]
