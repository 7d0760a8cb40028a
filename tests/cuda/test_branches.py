"""The code that only CUDA tensors reach, where no test of its own area takes it there."""

import ctypes
import json
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import shardwise as sw
from compare import assert_same, same_as_one_device
from programs import check, check_error, floats, ints
from ranks import on_cuda, standin
from shardwise._comm import world
from shardwise._spawn import results
from shardwise._tools import check as tools_check
from shardwise._tools.check import trials
from shardwise._tools.cost import machine

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@on_cuda((2,))
def test_indices_are_checked_without_waiting_for_the_device(mesh):
    def program(table, indices):
        return F.embedding(indices, table), table[indices], table.gather(0, indices), F.nll_loss(table.t(), indices[0])

    table, indices = floats(6, 4), ints(6, 2, 4)
    check(mesh, program, table, indices)
    operands = sw.shard_tensor(table, mesh, ["x", None]), sw.shard_tensor(indices, mesh, [None, None])
    program(*operands)
    with standin().host_syncs() as syncs:
        program(*operands)
    assert not syncs


@on_cuda((2,))
def test_layers_with_a_path_of_their_own(mesh):
    check(mesh, lambda x: F.group_norm(x, 2), floats(2, 4, 3, 3), **CLOSE)
    check(mesh, lambda x: F.dropout(x, 0.3), floats(4, 6))
    recurrent = nn.GRU(3, 3, num_layers=2, dropout=0.5)
    check(mesh, lambda x: recurrent(x)[0], floats(2, 4, 3), **CLOSE)


@on_cuda((2,))
def test_a_factorization_that_fails_raises_on_every_rank(mesh):
    check_error(mesh, torch.linalg.cholesky, torch.stack([torch.eye(2), -torch.eye(2)]))


@on_cuda((2,))
def test_a_ring_gives_one_devices_gradient_where_a_bias_hides_all_keys(mesh):
    def program(put):
        x, bias = put(torch.randn(1, 1, 4, 8), None, None, "x", requires_grad=True), torch.zeros(4, 4)
        bias[1] = torch.finfo(bias.dtype).min
        return torch.autograd.grad(F.scaled_dot_product_attention(x, x, x, bias).sin().sum(), x)

    same_as_one_device(mesh, program, **CLOSE)


@on_cuda((2,))
def test_ranks_that_share_a_gpu_send_through_the_host(mesh, monkeypatch):
    monkeypatch.setattr(world.current.backend, "stages_through_cpu", world.current.backend.name == "gloo")
    monkeypatch.setattr(world.current, "transport", world.current.backend)
    for trial in (trials.every_collective, trials.sends, trials.fully_sharded, trials.pipeline):
        trial()


@on_cuda((2,))
def test_a_checkpoint_holds_the_devices_generator(mesh, folder):
    x = sw.randn((4, 4), mesh, ["x", None])
    state = {"x": x}
    sw.save(state, folder / "saved")
    expected = x.full(), torch.rand(3)
    x.zero_()
    sw.load(state, folder / "saved")
    assert_same((x, torch.rand(3)), expected)
    assert "cuda" in repr(x)


@on_cuda((2,))
def test_the_tools_watch_cuda_tensors(mesh):
    def step():
        x = sw.randn((4, 4), mesh, ["x", None], requires_grad=True)
        F.dropout(x @ x.t(), 0.5).sum().backward()

    with sw.verify():
        step()
    with sw.trace() as trace:
        step()
    assert trace.records and all(record.seconds >= 0 for record in trace.records)
    with sw.dry_run(ranks=8) as report:
        x = sw.empty((8, 1024), sw.init_mesh(dp=-1), ["dp", None])
        assert x.is_cuda and F.dropout(x, 0.1).is_cuda and x.cpu().cuda().is_cuda
        heads = x.view(8, 1, 128, 8)
        assert F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).is_cuda
        tokens = sw.empty((1, 1, 128, 8), x.process_mesh, [None, None, "dp", None])
        assert F.scaled_dot_product_attention(tokens, tokens, tokens, dropout_p=0.1).is_cuda
    assert report.peak_bytes >= 2 * 4096


@on_cuda((2,))
def test_uva_refuses_what_it_cannot_map(mesh):
    with pytest.raises(RuntimeError, match="call .cpu"):
        sw.ones(4, mesh, ["x"]).uva()
    with pytest.raises(RuntimeError, match="no CUDA device"):
        sw.ones(4, mesh, ["x"], device="cpu").uva(torch.cuda.device_count())


@on_cuda((2,))
def test_uva_registers_the_shard_for_as_long_as_it_is_mapped(mesh, monkeypatch):
    """The stand-in has no driver, so functions play its part. `test_uva` is for a real one."""
    standin()
    registered = {}

    def device_pointer(result, host, flags):
        ctypes.cast(result, ctypes.POINTER(ctypes.c_uint64))[0] = host.value
        return host.value not in registered

    runtime = types.SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: registered.update({address: size}),
        cudaHostUnregister=registered.pop,
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda status: None)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: types.SimpleNamespace(cuMemHostGetDevicePointer_v2=device_pointer))
    x = sw.shard_tensor(torch.arange(6.0), mesh, ["x"], device="cpu", requires_grad=True)
    x.sum().backward()
    host = x.local().detach()
    x.uva()
    host.mul_(2)
    assert x.is_cuda and x.grad.is_cuda and (x + x.grad).tolist() == [1, 3, 5, 7, 9, 11]
    assert registered == {host.data_ptr(): 12}
    del x
    assert not registered


@on_cuda((2,))
def test_check_shows_the_device_and_measures_it(mesh, folder, capsys):
    assert not tools_check.check(sw.__version__, str(folder), str(folder / "machine.json"), tools_check.TRIALS)
    if sw.rank() == 0:
        measured = machine.read(json.loads((folder / "machine.json").read_text()))
        assert measured.device == "cuda" and measured.memory < torch.cuda.get_device_properties(0).total_memory
        assert torch.cuda.get_device_name() in capsys.readouterr().out


@on_cuda((2,))
def test_spawn_returns_the_devices_tensors_on_the_host(mesh, folder):
    values = torch.arange(4.0)
    results.write(folder / "result", [values, sw.shard_tensor(values, mesh, ["x"])])
    if sw.rank() == 0:
        assert_same(results.read(folder / "result"), [values.cpu()] * 2)


@on_cuda((2,))
def test_tokens_travel_to_their_experts(mesh):
    def layer(put):
        x, weights = put(torch.randn(6, 8), "x", requires_grad=True), put(torch.randn(4, 8, 8), "x", requires_grad=True)
        keys, order = x[:, :4].argmax(1).sort()
        offsets = torch.histc(keys.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
        rows = F.grouped_mm(x[order], weights, offs=offsets) + torch.randn(4, 8)[keys]
        result = torch.zeros_like(x).index_add(0, order, rows)
        return result, torch.autograd.grad(result.square().sum(), [x, weights])

    same_as_one_device(mesh, layer, **CLOSE)


@on_cuda((2,))
def test_a_loader_that_pins_memory_delivers_to_the_device(mesh):
    with torch.device("cpu"):
        rows = torch.arange(16.0).view(8, 2)
        batches = list(sw.shard_dataloader(DataLoader(rows, batch_size=4, pin_memory=True), mesh, "x"))
    assert_same(batches, rows.cuda().split(4))
