"""The code that only CUDA tensors reach, where no test of its own area takes it there."""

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
from shardwise._tools.check import trials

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
    assert report.peak_bytes >= 2 * 4096


@on_cuda((2,))
def test_uva_refuses_what_it_cannot_map(mesh):
    with pytest.raises(RuntimeError, match="call .cpu"):
        sw.ones(4, mesh, ["x"]).uva()
    with pytest.raises(RuntimeError, match="no CUDA device"):
        sw.ones(4, mesh, ["x"], device="cpu").uva(torch.cuda.device_count())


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
