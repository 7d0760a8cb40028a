"""Expert layers: tokens stay on their rank, or travel to their experts and back."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import shardwise as sw
from architectures import experts_send_more
from compare import Traffic, assert_same, putter, same_as_one_device
from ranks import on_cpu, on_mesh

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def written_back(rows, order, tokens, weights):
    unsorted = torch.empty_like(rows).index_copy_(0, order, rows)
    return (unsorted.view(*weights.shape, -1) * weights[..., None]).sum(1)


def added_back(rows, order, tokens, weights):
    weighted = rows * weights.flatten()[order].unsqueeze(1)
    return torch.zeros_like(tokens).index_add(0, order // weights.shape[1], weighted)


def scattered_back(rows, order, tokens, weights):
    index = (order // weights.shape[1]).reshape(-1, 1).expand(-1, rows.shape[1])
    return tokens.scatter_add(0, index, rows + tokens.gather(0, index))


def picked_back(rows, order, tokens, weights):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order))
    return (rows[inverse] + rows[order.argsort()]).view(*weights.shape, -1).sum(1)


def layer(put, rows, experts, inner=None, back=written_back, count=5, tokens=11, chosen=None, between=None):
    x = put(torch.randn(tokens, 8), rows, requires_grad=True)
    up = put(torch.randn(count, 8, 16), experts, None, inner, requires_grad=True)
    down = put(torch.randn(count, 16, 8) / 8, experts, inner, requires_grad=True)
    bias = put(torch.randn(count, 16), None, inner, requires_grad=True)
    weights, ids = x[:, :count].softmax(1).topk(2)
    keys, order = (ids if chosen is None else chosen(ids)).flatten().sort()
    offsets = torch.histc(keys.float(), count, 0, count - 1).cumsum(0, dtype=torch.int32)
    hidden = F.grouped_mm(x[order // 2], up, offs=offsets).add_(bias[keys])
    hidden = F.silu(hidden) if between is None else between(hidden)
    out = back(F.grouped_mm(hidden, down, offs=offsets), order, x, weights)
    out.square().sum().backward()
    return out, x.grad, up.grad, down.grad, bias.grad


@on_mesh((3,))
@pytest.mark.parametrize("back", [written_back, added_back, scattered_back, picked_back])
@pytest.mark.parametrize("experts", ["x", None])
def test_an_expert_layer_gives_one_devices_values(mesh, back, experts):
    out, *_ = same_as_one_device(mesh, lambda put: layer(put, "x", experts, back=back), **CLOSE)
    assert out.placements == (sw.Shard(0),)


@on_mesh((2, 2))
@pytest.mark.parametrize(
    ("rows", "experts", "inner"),
    [
        ("x", "x", "y"),
        ("x", "y", None),
        ("x", None, "y"),
        ("x", ("x", "y"), None),
        (("x", "y"), "y", None),
        (("x", "y"), "x", "y"),
        (("x", "y"), ("y", "x"), None),
    ],
    ids=str,
)
def test_experts_stack_on_other_mesh_dims(mesh, rows, experts, inner):
    def put(tensor, *specs, requires_grad=False):
        return sw.shard_tensor(tensor, mesh, [*specs, None, None][: tensor.ndim], requires_grad=requires_grad)

    torch.manual_seed(0)
    want = layer(putter(None), rows, experts, inner)
    torch.manual_seed(0)
    assert_same(layer(put, rows, experts, inner), want, **CLOSE)


@on_mesh((3,))
@pytest.mark.parametrize(
    "options", [{"tokens": 2}, {"count": 2}, {"chosen": lambda ids: ids * 0 + 3}], ids=["tokens", "experts", "arrivals"]
)
def test_a_rank_may_have_nothing(mesh, options):
    same_as_one_device(mesh, lambda put: layer(put, "x", "x", **options), **CLOSE)


def _written_through_a_view(hidden):
    half = hidden[:, 8:]
    with torch.no_grad():
        hidden.sum()
    half.mul_(2)
    return hidden


@on_mesh((3,))
@pytest.mark.parametrize(
    "between",
    [lambda h: h.cumsum(0), torch.tril, lambda h: F.dropout(h, 0.5), lambda h: h * h.detach(), _written_through_a_view],
    ids=["cumsum", "tril", "dropout", "detach", "view"],
)
def test_any_other_op_sees_the_rows_in_one_devices_order(mesh, between):
    same_as_one_device(mesh, lambda put: layer(put, "x", "x", between=between), rtol=1e-3, atol=1e-3)


@on_mesh((3,), (2, 2))
@pytest.mark.parametrize("stable", [False, True])
def test_sorted_integers_read_as_on_one_device(mesh, stable):
    def program(put):
        keys, order = put(torch.randint(-3, 4, (5, 6)), "x", "y").flatten().sort(stable=stable)
        return keys + 1, keys[3], order.tolist(), order // 7, put(torch.randn(30), "x")[order.flip(0)]

    same_as_one_device(mesh, program)


@on_mesh((3,))
def test_groups_need_not_follow_the_keys(mesh):
    def program(put):
        x, weight = put(torch.randn(12, 8), "x"), put(torch.randn(4, 8, 8), "x")
        order = put(torch.randint(100, (12,)), "x").argsort()
        return F.grouped_mm(x[order], weight, offs=torch.tensor([1, 1, 7, 10], dtype=torch.int32))[:10]

    same_as_one_device(mesh, program, **CLOSE)


@on_cpu((2,))
def test_a_bad_index_fails_on_every_rank(mesh):
    keys, _ = sw.shard_tensor(torch.tensor([0, 1, 2, 9]), mesh, ["x"]).sort()
    with pytest.raises(IndexError, match="9 is out of bounds"):
        torch.ones(4, 2)[keys]


def mixtral(**sizes):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_local_experts": 4, "num_experts_per_tok": 2} | sizes
    config = transformers.MixtralConfig(
        vocab_size=8, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, initializer_range=0.3, **sizes
    )
    return transformers.AutoModel.from_config(config, experts_implementation="grouped_mm").layers[0].mlp


@on_mesh((2,))
@pytest.mark.parametrize(("plan", "trips"), [({"experts.*_proj": ["x", None, None]}, 4), ({}, 0)], ids=["ep", "dp"])
def test_only_counts_are_gathered_in_an_unmodified_model(mesh, plan, trips):
    def program(put):
        block, x = mixtral(), put(torch.randn(2, 9, 16), "x", requires_grad=True)
        if isinstance(x, sw.DistTensor):
            sw.parallelize(block, mesh, plan)
        with Traffic() as traffic:
            (out := block(x)).backward(out.detach())
        if isinstance(x, sw.DistTensor):
            expected = (trips and 7, 2) if experts_send_more() else (trips, 1)
            assert (traffic.kinds.count("all_to_all"), traffic.kinds.count("all_gather")) == expected
        with torch.inference_mode():
            return out, block(x), x.grad, [p.grad for p in block.parameters()]

    same_as_one_device(mesh, program, **CLOSE)


@on_mesh((2, 2))
@pytest.mark.parametrize("way", ["tp", "zero"])
def test_an_unmodified_model_stacks_with_tensor_parallelism_and_zero(mesh, way):
    def program(put):
        block, x = mixtral(), put(torch.randn(4, 6, 16), "x", "y" if way == "zero" else None, requires_grad=True)
        if isinstance(x, sw.DistTensor) and way == "tp":
            fused = {"cut": "y", "parts": 2}
            sw.parallelize(block, mesh, {"*.gate_up_proj": ["x", fused, None], "*.down_proj": ["x", None, "y"]})
        elif isinstance(x, sw.DistTensor):
            sw.fully_shard(sw.parallelize(block, mesh, {"experts.*_proj": ["x", None, None]}), mesh, "y")
        with Traffic() as traffic:
            (out := torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)).backward(out.detach())
        trips = 11 if experts_send_more() else 6
        assert traffic.kinds.count("all_to_all") == (trips if isinstance(x, sw.DistTensor) else 0)
        return out, x.grad, [p.grad for p in block.parameters()]

    same_as_one_device(mesh, program, **CLOSE)


@on_mesh((3,))
def test_a_rank_outside_the_mesh_follows(mesh):
    part = sw.ProcessMesh([1, 2], dim_names=["x"])
    same_as_one_device(part, lambda put: layer(put, "x", "x", back=picked_back), **CLOSE)


@pytest.mark.parametrize("experts", ["dp", None])
def test_activations_do_not_grow_with_the_ranks(experts):
    """One layer of Qwen3-30B-A3B's size."""

    def peak(ranks):
        with sw.dry_run(ranks=ranks) as report:
            mesh = sw.init_mesh(dp=ranks)
            block = mixtral(hidden_size=2048, intermediate_size=768, num_local_experts=128, num_experts_per_tok=8)
            sw.parallelize(block.bfloat16().requires_grad_(False), mesh, {"experts.*_proj": [experts, None, None]})
            x = sw.empty((ranks, 4096, 2048), mesh, ["dp", None, None], dtype=torch.bfloat16, device="meta")
            block(x.requires_grad_()).sum().backward()
        return report.peak_bytes - report.memory["parameters"]

    few, many = peak(2), peak(32)
    assert many < 1.2 * few, (few, many)


class Mixture(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(8, 4)
        self.experts = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(4))
        self.router.bias.data[3] = -99  # so that one expert gets no token

    def forward(self, x):
        weights, chosen = self.router(x).softmax(1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, slots = torch.where(chosen == number)
            out.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, slots, None])
        return out


@on_mesh((3,))
def test_a_list_of_experts_under_zero_divides_each_experts_tokens(mesh):
    seen = []

    def program(put):
        model, x = Mixture(), put(torch.randn(20, 8), "x", requires_grad=True)
        if isinstance(x, sw.DistTensor):
            sw.fully_shard(model, mesh, "x")
            for expert in model.experts[:3]:
                expert.register_forward_hook(lambda *call: seen.append(call[2].placements))
        (out := model(x)).square().sum().backward()
        return out, x.grad, [p.grad for p in model.parameters()]

    same_as_one_device(mesh, program, **CLOSE)
    assert seen == [(sw.Shard(0),)] * 3


@on_mesh((2,))
@pytest.mark.parametrize("watch", [lambda rows: rows.retain_grad(), lambda rows: rows.register_hook(print)], ids="ab")
def test_a_gradient_that_is_asked_for_too_late_raises(mesh, watch):
    kept = []  # a gradient that is retained can only be read from a tensor that lives on

    def too_late(rows):
        kept.append(rows)
        result = rows.tanh()
        watch(rows)
        return result

    torch.manual_seed(0)
    with pytest.raises(RuntimeError, match="before their first use"):
        layer(putter(mesh), "x", "x", between=too_late)


ROW_OPS = {
    "index_add_": lambda x, out, index: out.index_add_(0, index, x[index].sin(), alpha=2),
    "+=": lambda x, out, index: out.__setitem__(index.unique(), out[index.unique()] + x[index.unique()].sin()) or out,
    "None first": lambda x, out, index: out.index_add(0, index, x[None, index - len(x)].reshape(-1, x.shape[1])),
}


@on_mesh((3,), (2, 2))
@pytest.mark.parametrize("name", ROW_OPS)
@pytest.mark.parametrize("among", [50, 14], ids=["all ranks", "one rank"])
def test_listed_rows_travel_by_all_to_all(mesh, name, among):
    kinds = set()

    def program(put):
        x, start = (put(torch.randn(50, 1024), "x", "y", requires_grad=True) for _ in range(2))
        index, seed = torch.randint(among, (41,)), put(torch.randn(50, 1024), "x", "y")
        with Traffic() as traffic:
            (out := ROW_OPS[name](x, start.clone(), index)).backward(seed)
        kinds.update(traffic.kinds)
        return out, x.grad, start.grad

    same_as_one_device(mesh, program, **CLOSE)
    assert kinds == {"all_to_all"}


@on_mesh((2,))
def test_listed_rows_out_of_range_raise_on_all_ranks(mesh, device):
    if device.type != "cpu":
        pytest.skip("on a GPU it is an assertion")
    x, index = putter(mesh)(torch.randn(20, 1024), "x"), torch.arange(5, 21)
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        x[index]
    with pytest.raises(IndexError, match="out of range"):
        x.index_add(0, index, x[index - 1])
