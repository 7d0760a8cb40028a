import copy
import json
import pathlib
import random
import re

import pytest
import torch
from torch import nn

import architectures
import shardwise as sw
from architectures import build, step
from ranks import on_mesh
from shardwise._rules import table

TWO = {"tp": 2}
PAIR = {"0": {"column": "tp"}, "2": {"row": "tp"}}


def megatron(group, head, dim="tp", is_tied=False):
    return {
        "model.embed_tokens": {"vocab": dim},
        "model.layers.*.self_attn.q_proj": {"column": dim, "unit": group},
        "model.layers.*.self_attn.k_proj": {"column": dim, "unit": head},
        "model.layers.*.self_attn.v_proj": {"column": dim, "unit": head},
        "model.layers.*.self_attn.o_proj": {"row": dim, "unit": group},
        "model.layers.*.mlp.gate_proj": {"column": dim},
        "model.layers.*.mlp.up_proj": {"column": dim},
        "model.layers.*.mlp.down_proj": {"row": dim},
        "lm_head": {"vocab" if is_tied else "column": dim},
    }


def loss_on(batch):
    return lambda model: model(**batch).loss


def plan_for(name, mesh=TWO, **changes):
    model, batch = build(name, **changes)
    return sw.auto_plan(model, mesh, "tp", loss_on(batch))


def mlp(middle=None):
    return nn.Sequential(nn.Linear(16, 64), middle or nn.GELU(), nn.Linear(64, 16))


def on_rows(model):
    return model(torch.ones(6, 16)).square().mean()


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


# ---- what it finds


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_llama_gets_megatrons_plan(attention):
    assert plan_for("llama", attn_implementation=attention) == megatron(group=32, head=16)


@pytest.mark.parametrize("has_mask", [True, False])
def test_nine_heads_are_cut_in_whole_groups(has_mask):
    sizes = {"hidden_size": 72, "intermediate_size": 192, "num_attention_heads": 9, "num_key_value_heads": 3}
    model, batch = build("llama", **sizes, vocab_size=96, tie_word_embeddings=True)
    if not has_mask:
        del batch["attention_mask"]
    assert sw.auto_plan(model, TWO, "tp", loss_on(batch)) == megatron(group=24, head=8, is_tied=True)


def test_a_large_llama_on_meta_with_a_real_mask():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        plan = plan_for("llama", {"tp": 8}, **sizes, vocab_size=32000, num_hidden_layers=12)
    assert plan == megatron(group=1024, head=128)


@pytest.mark.parametrize("name", ["opt", "bloom", "roberta", "t5", "mixtral"])
def test_meta_gives_the_real_models_plan(name):
    with torch.device("meta"):
        model, batch = build(name)
    assert sw.auto_plan(model, TWO, "tp", loss_on(batch)) == plan_for(name) != {}


def test_fused_and_transposed_weights():
    plan = plan_for("gpt2")
    assert plan["transformer.h.*.attn.c_attn"] == {"column": "tp", "unit": 16, "parts": 3, "transposed": True}
    assert plan["transformer.h.*.attn.c_proj"] == {"row": "tp", "unit": 16, "transposed": True}
    assert plan_for("gpt_neox")["gpt_neox.layers.*.attention.query_key_value"] == {"column": "tp", "unit": 48}
    assert plan_for("phi3")["model.layers.*.mlp.gate_up_proj"] == {"column": "tp", "parts": 2}


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
def test_stacked_experts_are_cut_along_their_width(experts):
    plan = plan_for("mixtral", experts_implementation=experts)
    assert plan["model.layers.*.mlp.experts.gate_up_proj"][1]["parts"] == 2
    assert plan["model.layers.*.mlp.experts.down_proj"][2] is not None
    assert "model.layers.*.mlp.gate" not in plan


def test_a_position_bias_follows_the_heads():
    plan = plan_for("t5")
    assert plan["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] == [None, "tp"]
    assert plan["decoder.block.*.layer.1.EncDecAttention.k"] == {"column": "tp", "unit": 16}


def test_grouped_queries_with_dropout_and_no_mask():
    model, batch = build("llama", attention_dropout=0.1)
    del batch["attention_mask"]
    assert sw.auto_plan(model, TWO, "tp", loss_on(batch)) == megatron(group=32, head=16)


def test_an_interleaved_gate_is_cut_in_pairs():
    model = nn.Sequential(nn.Linear(16, 128), Calls(lambda x: x[:, ::2].sigmoid() * x[:, 1::2]), nn.Linear(64, 16))
    assert sw.auto_plan(model, TWO, "tp", on_rows) == {"0": {"column": "tp", "unit": 2}, "2": {"row": "tp"}}


def test_layers_that_differ_are_not_folded_together():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
    column, row = PAIR.values()
    assert sw.auto_plan(model, TWO, "tp", on_rows) == {"0": column, "1": row, "2": column, "3": row}


def test_a_small_share_stays_whole():
    adapter = nn.Sequential(nn.Linear(256, 2), nn.GELU(), nn.Linear(2, 256))
    model = nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256), adapter)
    assert sw.auto_plan(model, TWO, "tp", lambda m: m(torch.ones(4, 256)).square().sum()) == PAIR


def test_a_blocked_class_is_cut_if_the_move_pays():
    plan = plan_for("phi3")
    assert "column" in plan["model.layers.*.self_attn.qkv_proj"]
    assert "row" in plan["model.layers.*.self_attn.o_proj"]
    assert "moved for scaled_dot_product_attention" in plan.explain()


def test_an_expert_that_got_no_token_is_cut_like_the_others():
    experts = nn.ModuleList(mlp() for _ in range(3))
    plan = sw.auto_plan(experts, TWO, "tp", lambda m: on_rows(m[0]) + on_rows(m[2]))
    assert plan == {"*.0": {"column": "tp"}, "*.2": {"row": "tp"}}


@pytest.mark.parametrize("kind", ["function", "Function"])
def test_a_users_rule_is_followed(kind):
    def through_numpy(x):
        return torch.from_numpy(x.detach().numpy() * 2)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return through_numpy(x)

    if kind == "function":
        op = sw.register_rule(through_numpy, "... -> ...")
    else:
        sw.register_rule(Double, "... -> ...")
        op = Double.apply
    plan = sw.auto_plan(mlp(Calls(op)), TWO, "tp", on_rows)
    assert plan == PAIR
    assert "moved for" not in plan.explain()


def test_meta_values_written_into_a_real_tensor():
    def staged(x):
        room = torch.zeros(x.shape, device=x.device)
        room[:] = x
        return room[torch.tensor([True, False, True, True, False, True])] + 1

    with torch.device("meta"):
        model = mlp(Calls(staged))
    seen = []
    sw.auto_plan(model, TWO, "tp", lambda m: seen.append(m(torch.ones(6, 16))))
    assert seen[0].is_meta
    assert seen[0].shape == (4, 16)


# ---- the plan and its explanation


def test_the_plan_is_plain_data():
    plan = plan_for("mixtral")
    assert json.loads(json.dumps(plan)) == plan
    assert copy.deepcopy(plan).explain() == plan.explain()


def test_the_explanation_gives_shares_and_collectives():
    rows = [line.split() for line in sw.auto_plan(mlp(), TWO, "tp", on_rows).explain().splitlines()]
    # All but the second bias; one all-reduce of 6 x 16 floats, and none backward as the input needs no gradient.
    assert ["0", "64", f"{2112 / 2128:.1%}", "100.0%", "1", "all_reduce", "(384", "B)"] in rows


def test_the_manual_shows_what_its_example_prints(capsys):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "auto-plan.md").read_text()
    code, printed = re.findall(r"^```(?:python|text)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    exec(code, {})
    assert capsys.readouterr().out == printed


def test_nothing_worth_cutting_warns_and_names_the_op():
    with pytest.warns(UserWarning, match=r"plan is empty: weight_.*lstm") as caught:
        plan = sw.auto_plan(nn.LSTM(16, 16), TWO, "tp", lambda m: m(torch.ones(3, 2, 16)))
    assert plan == {}
    assert "lstm" in plan.explain()
    assert caught[0].filename == __file__


def test_a_model_without_matrices_or_one_that_is_not_run_warns():
    with pytest.warns(UserWarning, match="no large weight matrix"):
        assert sw.auto_plan(nn.LayerNorm(16), TWO, "tp", on_rows) == {}
    with pytest.warns(UserWarning, match="used no parameter"):
        assert sw.auto_plan(mlp(), TWO, "tp", lambda _: on_rows(mlp())) == {}


# ---- it changes nothing


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.mlp = nn.Embedding(8, 16, max_norm=0.1), nn.BatchNorm1d(16), mlp(nn.Dropout())
        self.generator, self.calls, self.history = torch.Generator(), 0, []
        self.register_buffer("last", torch.zeros(1))

    def forward(self, fails):
        self.calls += 1
        self.history.append(random.random())
        self.mlp[0].weight.data.mul_(2)
        self.mlp[2].bias.data = torch.ones(16)
        self.zero_grad()
        x = self.norm(self.table(torch.arange(6)) + torch.rand(16, generator=self.generator))
        self.last = self.cache = self.mlp(x)
        if fails:
            raise KeyError("the model's own")
        return self.last.sum()


def state_of(model):
    tensors = [*model.parameters(), *model.buffers()]
    values = [*tensors, *(p.grad for p in model.parameters()), torch.get_rng_state(), model.generator.get_state()]
    identities = [(id(t), t._version, t.data_ptr()) for t in tensors]
    hooks = [len(module._forward_hooks) for module in model.modules()]
    plain = model.calls, list(model.history), sorted(vars(model)), random.getstate()
    return [t.tolist() for t in values], identities, hooks, plain


@pytest.mark.parametrize("fails", [False, True])
def test_the_pass_changes_nothing(fails):
    model = Restless()
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    before = state_of(model)
    if fails:
        with pytest.raises(KeyError, match="the model's own"):
            sw.auto_plan(model, TWO, "tp", lambda m: m(fails))
    else:
        assert sw.auto_plan(model, TWO, "tp", lambda m: m(fails).backward())
    assert state_of(model) == before


# ---- bad input


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2), TWO, "tp", on_rows), "takes a torch.nn.Module"),
        ((mlp(), TWO, "dp", on_rows), "gives 'dp' no size"),
        ((mlp(), {"tp": -1}, "tp", on_rows), "no size from 1 up"),
        ((mlp(), 2, "tp", on_rows), "expected a ProcessMesh"),
        ((mlp(), TWO, ["tp"], on_rows), "one mesh dim"),
        ((mlp(), TWO, "tp", torch.ones(2)), "give a function"),
        ((nn.LazyLinear(4), TWO, "tp", on_rows), "run the model once"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        sw.auto_plan(*arguments)


def test_choices_that_depend_on_meta_weights_are_guessed():
    with torch.device("meta"):
        model = mlp(Calls(lambda x: x[x.sum(1).argsort().tolist()] / x.max().item()))
    assert sw.auto_plan(model, TWO, "tp", on_rows).keys() == {"0", "2"}


# ---- on ranks


@on_mesh((2,))
@pytest.mark.parametrize(
    ("name", "most_calls"), [("llama", 12), ("gpt2", 13), ("phi3", 16), ("falcon", 12), ("t5", 26), ("mixtral", 12)]
)
def test_planned_models_match_one_device(mesh, name, most_calls):
    parameters, work, calls = architectures.compare(name, mesh, "x")
    assert parameters < 0.55
    assert work < 0.55
    assert calls <= most_calls


@on_mesh((3,), (2, 2))
def test_more_ranks_than_groups_and_a_second_mesh_dim(mesh):
    parameters, _, _ = architectures.compare("llama", mesh, mesh.dim_names[-1])
    assert parameters < 0.55


@on_mesh((2,))
@pytest.mark.parametrize("name", ["gpt2", "phi3", "gpt_bigcode"])
def test_the_explanation_predicts_the_collectives(mesh, name):
    model, batch = build(name)
    batch = {key: value.to(sw.device()) for key, value in batch.items()}
    plan = sw.auto_plan(model.to(sw.device()), mesh, "x", loss_on(batch))
    with sw.random_mode("fast"):
        kinds = [kind for kind, _ in step(sw.parallelize(model, mesh, plan), loss_on(batch))[2].elements()]
    (total,) = (line for line in plan.explain().splitlines() if line.startswith("in all"))
    assert "  " + ", ".join(f"{kinds.count(kind)} {kind}" for kind in sorted(set(kinds))) + " (" in total


@on_mesh((2,))
def test_ranks_with_different_passes_get_one_plan(mesh):
    model = nn.ModuleDict({"first": mlp(), "second": mlp()})
    plan = sw.auto_plan(model, mesh, "x", lambda m: on_rows(m["second" if sw.rank() else "first"]))
    assert plan == {"first.0": {"column": "x"}, "first.2": {"row": "x"}}


@on_mesh((2,))
def test_a_failure_on_one_rank_reaches_all(mesh):
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        sw.auto_plan(mlp(), mesh, "x", lambda m: on_rows(m) + 1 / (1 - sw.rank()))


@on_mesh((2, 2))
@pytest.mark.parametrize("device", ["meta", None])
def test_a_batch_that_is_already_sharded(mesh, device):
    model, batch = build("llama")
    batch = {key: sw.shard_tensor(value, mesh, ["x", None]) for key, value in batch.items()}
    plan = sw.auto_plan(model.to(device or sw.device()), mesh, "y", loss_on(batch))
    assert plan == megatron(group=32, head=16, dim="y")


@on_mesh((2,))
def test_a_model_that_is_already_cut_is_refused(mesh):
    model = sw.parallelize(mlp(), mesh, {"0": {"column": "x"}})
    with pytest.raises(ValueError, match="before parallelize"):
        sw.auto_plan(model, mesh, "x", on_rows)


@pytest.mark.parametrize("fault", [KeyError, RuntimeError])
def test_a_faulty_lowering_is_not_taken_for_an_op_that_does_not_shard(monkeypatch, fault):
    def broken(*args, **kwargs):
        raise fault("a fault")

    monkeypatch.setitem(table.entries, "tanh", [table.Entry("lowering", broken)])
    model = nn.Sequential(nn.Linear(256, 1024), nn.Tanh(), nn.Linear(1024, 256))
    try:
        for forget_plans in table.on_change:
            forget_plans()
        with pytest.raises(fault, match="a fault"):
            sw.auto_plan(model, TWO, "tp", lambda m: m(torch.ones(8, 256)).sum())
    finally:
        for forget_plans in table.on_change:
            forget_plans()
