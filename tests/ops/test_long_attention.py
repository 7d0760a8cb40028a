"""Attention along a sharded sequence: heads, rings and both."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise as sw
from compare import Traffic, assert_same, same_as_one_device
from ranks import on_cuda, on_mesh
from shardwise import _internals
from shardwise._ops import ring
from shardwise._ops.long_attention import head_groups

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
LENGTH = 22
PLACES = torch.arange(LENGTH, device="cpu")
DISTANCES = PLACES[:, None] - PLACES
PADDING = (torch.tensor([[0], [9]], device="cpu") <= PLACES)[:, None, None]
MASKS = {
    "none": None,
    "causal": None,
    "padding": PADDING,
    "rows that see nothing": PADDING & (DISTANCES >= 0),
    "documents": (PLACES[:, None] // 5 == PLACES // 5).tril(),
    "window": (DISTANCES >= 0) & (DISTANCES < 4),
    "slopes": -DISTANCES.abs() * torch.arange(4.0, device="cpu")[None, :, None, None],
    "lowest": torch.where(PADDING & (DISTANCES >= 0), 0, torch.finfo(torch.float32).min),
}


def attend(put, specs, heads=(4, 2), length=LENGTH, dtype=torch.float32, **options):
    inputs = [put(torch.randn(2, n, length, 8, dtype=dtype), *specs, requires_grad=True) for n in (*heads, heads[1])]
    out = F.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
    return out, torch.autograd.grad(out.sin().sum(), inputs)


@on_mesh((3,), (4,))
@pytest.mark.parametrize("name", MASKS)
def test_every_mask_gives_one_devices_values(mesh, device, name, monkeypatch):
    monkeypatch.setattr(ring, "_MOST_SCORES", 20)
    options = {"is_causal": name == "causal", "attn_mask": None if MASKS[name] is None else MASKS[name].to(device)}
    out, _ = same_as_one_device(mesh, lambda put: attend(put, [None, None, "x"], **options), **CLOSE)
    assert out.placements == (sw.Shard(2),)


@on_mesh((2, 2))
@pytest.mark.parametrize("specs", [["y", None, "x"], [None, "y", "x"], [None, None, "x"]], ids=str)
@pytest.mark.parametrize("heads", [(4, 2), (2, 1)], ids=str)
def test_beside_a_sharded_batch_or_heads(mesh, specs, heads):
    same_as_one_device(mesh, lambda put: attend(put, specs, heads, is_causal=True, scale=0.5), **CLOSE)


@on_mesh((3,))
@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], ids=["fused", "math"])
def test_fewer_tokens_than_ranks(mesh, kernel):
    def program(put):
        with sdpa_kernel([kernel, SDPBackend.MATH]):
            return [attend(put, [None, None, "x"], length=2, is_causal=flag) for flag in (False, True)]

    same_as_one_device(mesh, program, **CLOSE)


@on_mesh((3,))
def test_without_a_fused_kernel_a_bias_learns_and_second_derivatives_work(mesh):
    def program(put):
        x, bias = put(torch.randn(2, 7, 4), None, "x", requires_grad=True), torch.randn(7, 7, requires_grad=True)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # torch 2.14 fuses three dims too
            out = F.scaled_dot_product_attention(x, x, x, bias)
            out = out + F.scaled_dot_product_attention(x, x, x, is_causal=True)
        (gradient,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return out, torch.autograd.grad(gradient.square().sum(), [x, bias])

    same_as_one_device(mesh, program, **CLOSE)


@on_mesh((3,))
def test_autocast_and_a_rank_outside_the_mesh(mesh, device):
    def program(put):
        with torch.autocast(device.type, torch.bfloat16):
            return attend(put, [None, None, "x"], (2, 1), is_causal=True)

    same_as_one_device(sw.ProcessMesh([1, 2], dim_names=["x"]), program, rtol=0.05, atol=0.05)


def test_the_way_that_moves_least_is_chosen():
    assert [head_groups(ranks, 32, 4, True) for ranks in (2, 3, 4, 6, 32)] == [2, 1, 4, 2, 4]
    assert head_groups(2, 32, 4, False) == 1  # two ranks pass few keys for less than they would trade many queries


class Largest(TorchDispatchMode):
    """The most elements in any result on this rank."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


def mistral(**options):
    sizes = {
        "vocab_size": 8,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "sliding_window": None,
    }
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False, "initializer_range": 0.3}
    return transformers.MistralForCausalLM(transformers.MistralConfig(**sizes | options))


@on_mesh((3,), (2, 2))
@pytest.mark.parametrize("kind", ["plain", "padded", "packed", "window"])
def test_sharded_token_ids_are_enough_and_no_rank_builds_the_square(mesh, kind):
    length, specs = 80, ("y", "x")

    def program(put):
        model, places = mistral(sliding_window=9 if kind == "window" else None), torch.arange(length)
        ids = put(torch.randint(8, (2, length)), *specs)
        given = {
            "padded": {"attention_mask": put((places >= torch.tensor([[0], [30]])).long(), *specs)},
            "packed": {"position_ids": put(torch.stack([places % 25, places % 50]), *specs)},
        }
        with Largest() as largest, Traffic():
            out = model(ids, labels=ids, **given.get(kind, {}))
            out.loss.backward()
        assert largest.elements < length**2 or not isinstance(ids, sw.DistTensor)
        return out.logits, out.loss, [p.grad for p in model.parameters()]

    assert sw.Shard(1) in same_as_one_device(mesh, program, **CLOSE)[0].placements


def test_work_and_activations_fall_with_the_ranks_and_causal_work_is_balanced():
    def measure(ranks, rank=0):
        with sw.dry_run(ranks=ranks, rank=rank) as report:
            sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
            model = mistral(**sizes, num_key_value_heads=4).bfloat16().requires_grad_(False)
            model.model.embed_tokens.requires_grad_()
            ids = sw.shard_tensor(torch.zeros(1, 2**17, dtype=torch.long), sw.init_mesh(cp=ranks), [None, "cp"])
            model(ids, labels=ids).loss.backward()
        return report.flops, report.peak_bytes - report.memory["parameters"]

    few, many = measure(4), measure(32)
    assert many[0] <= 0.15 * few[0] and many[1] <= 0.15 * few[1], (few, many)
    assert measure(32, 31)[0] == pytest.approx(many[0], rel=0.01)


@on_mesh((3,))
@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_dropout_along_a_sharded_sequence(mesh, mode):
    """With the identity for values, the output is the attention weights."""
    query, value = torch.zeros(1, 1, 16, 16), torch.eye(16)[None, None]
    shards = [sw.shard_tensor(x, mesh, [None, None, "x", None]) for x in (query, query, value)]
    torch.manual_seed(0)
    with sw.random_mode(mode):
        got = F.scaled_dot_product_attention(*shards, dropout_p=0.5, is_causal=True).full()
    torch.manual_seed(0)
    want = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5 * (mode == "exact"), is_causal=True)
    assert_same(got, want if mode == "exact" else 2 * want * (got != 0), **CLOSE)
    assert 40 < got.count_nonzero() < 100


@on_cuda((2,))
@pytest.mark.parametrize("is_fused", [False, True])
def test_dropout_on_cuda_never_gathers_the_batch(mesh, monkeypatch, is_fused):
    if not torch.version.cuda and is_fused:
        monkeypatch.setattr(_internals, "choose_attention", lambda *_, **__: SDPBackend.EFFICIENT_ATTENTION.value)
    data = torch.randn(1, 2, 6, 8, device="cuda", dtype=torch.float32 if is_fused else torch.float64).repeat(4, 1, 1, 1)
    x = sw.shard_tensor(data, mesh, ["x", None, None, None])
    torch.manual_seed(0)
    with pytest.warns(match="for each shard") if is_fused else contextlib.nullcontext(), Traffic() as traffic:
        out = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    assert not traffic.kinds and out.placements == (sw.Shard(0),)
    assert not torch.equal(*out.full().chunk(2))
    if not is_fused:
        torch.manual_seed(0)
        assert_same(out, F.scaled_dot_product_attention(data, data, data, dropout_p=0.5), **CLOSE)


def _on_the_cpu(name):
    """A CUDA kernel's shapes, from torch's own description of it, with the CPU kernel's values."""
    op, schema = getattr(_internals, name), getattr(_internals, name).default._schema

    def run(*args, **kwargs):
        given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
        shapes = op(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
        found = [torch.zeros_like(x, device="cuda") if isinstance(x, torch.Tensor) else x for x in shapes]
        named = {key: x.cpu() for key, x in given.items() if isinstance(x, torch.Tensor)}
        inputs, bias, length = (
            [named[key] for key in ("query", "key", "value")],
            given.get("attn_bias"),
            args[0].shape[2],
        )
        assert bias is None or (
            bias.stride(3) == 1 and bias.stride(2) % 16 == 0 and bias.shape[:3] == args[0].shape[:3]
        )
        options = {"attn_mask": named.get("attn_bias"), "scale": given["scale"]}
        if "backward" in name:
            saved = named["out"], named["logsumexp"][..., :length]
            values = _internals.fused_attention_backward(
                args[0].cpu(), *inputs, *saved, 0, given["is_causal"], **options
            )
        else:
            values = _internals.fused_attention(*inputs, 0, given["is_causal"], **options)
        for place, value in zip(found, values):
            place[:, :, : value.shape[2]] = value
        return found

    return run


@on_cuda((2,))
@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.bfloat16, "causal"), (torch.float32, "window")], ids=["flash", "efficient"]
)
def test_the_ring_calls_cudas_kernels(mesh, monkeypatch, dtype, name):
    if not torch.version.cuda:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        for kernel in ("flash_attention", "efficient_attention"):
            for op in (kernel, f"{kernel}_backward"):
                monkeypatch.setattr(_internals, op, _on_the_cpu(op))
    options = {"is_causal": name == "causal", "attn_mask": None if MASKS[name] is None else MASKS[name].cuda()}
    close = CLOSE if dtype == torch.float32 else {"rtol": 0.05, "atol": 0.05}
    same_as_one_device(mesh, lambda put: attend(put, [None, None, "x"], (2, 1), dtype=dtype, **options), **close)
