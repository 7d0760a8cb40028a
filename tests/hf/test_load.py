"""`hf.from_pretrained` and `hf.save_pretrained`, against the stock loader and writer."""

import copy
import errno
import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import architectures
import shardwise as sw
from compare import Traffic, assert_same
from hub_models import every_tensor, files_in, on_first_rank, publish, shard_rows, train
from ranks import on_mesh
from shardwise import hf
from shardwise._checkpoint import files
from shardwise.hf import _deferred

EXACT = {"rtol": 0, "atol": 0}
CLOSE = {"rtol": 1e-3, "atol": 1e-5}
WEIGHTS = "model.safetensors"
QUICK = ["gpt2", "mixtral", "t5", "roberta"]


def stock(cls, folder, **arguments):
    return cls.from_pretrained(folder, **arguments).to(sw.device())


def assert_same_model(model, reference):
    ours, theirs = every_tensor(model), every_tensor(reference)
    assert list(ours) == list(theirs)
    assert_same(ours, theirs, **EXACT)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in reference.named_parameters()]
    assert [t.requires_grad for t in ours.values()] == [t.requires_grad for t in theirs.values()]
    assert (type(model), model.training, model.config) == (type(reference), False, reference.config)


def assert_same_folder(ours, theirs):
    assert files_in(ours) == files_in(theirs)
    for file in theirs.glob("*.json"):
        assert json.loads((ours / file.name).read_text()) == json.loads(file.read_text())
    for file in theirs.glob("*.safetensors"):
        torch.testing.assert_close(load_file(ours / file.name), load_file(file), **EXACT)


def rewrite(folder, change):
    on_first_rank(lambda: save_file(change(load_file(folder / WEIGHTS)), folder / "new", {"format": "pt"}))
    on_first_rank(lambda: (folder / "new").replace(folder / WEIGHTS))


def share_held(model):
    return architectures.held(model) / model.num_parameters()


@on_mesh((2, 2), seconds=300)
@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in architectures.ARCHITECTURES],
)
def test_a_round_trip_gives_the_stock_model_and_files(mesh, folder, name):
    cls, _ = publish(folder / "base", name, max_shard_size="200KB")
    model, reference = hf.from_pretrained(folder / "base", mesh, "y", "x", cls=cls), stock(cls, folder / "base")
    assert_same_model(model, reference)
    assert share_held(model) < 0.3
    hf.save_pretrained(model, folder / "ours")
    on_first_rank(lambda: reference.save_pretrained(folder / "stock"))
    assert_same_folder(folder / "ours", folder / "stock")


@on_mesh((3,))
def test_a_rank_reads_only_its_shards(mesh, folder, monkeypatch):
    publish(folder, "mixtral")
    read, sizes = files.Reader.read_into, []
    monkeypatch.setattr(files.Reader, "read_into", lambda *args: (sizes.append(args[1].numel()), read(*args)))
    monkeypatch.setattr(_deferred, "_SLAB_ELEMENTS", 500)
    model = hf.from_pretrained(folder, mesh, tp="x")
    assert sum(sizes) == architectures.held(model) < 0.5 * model.num_parameters()
    assert max(sizes) <= 500
    assert_same_model(model, stock(transformers.AutoModelForCausalLM, folder))


@pytest.mark.parametrize(
    "convert",
    [
        lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=-2),
        lambda a, b: torch.split(torch.stack([a, b], 2), [1, 5], dim=1)[1].transpose(0, dim1=2).contiguous(),
        lambda a, b: torch.chunk(a.to(torch.bfloat16).unsqueeze(1), 4)[2].squeeze(0),
        lambda a, b: a.reshape(2, 2, 6).transpose(0, 1).reshape(4, 6) * b[1:2],
        lambda a, b: torch.cat([a, torch.ones(1, 6)]),
    ],
)
def test_any_box_of_a_converted_weight_can_be_read(convert):
    stored = torch.randn(2, 4, 6)
    result = convert(*(_deferred.deferred(t.shape, t.dtype, _deferred.from_full(t.detach)) for t in stored))
    expected = convert(*stored)
    for box in ([range(size) for size in expected.shape], [range(size // 2, size) for size in expected.shape]):
        place = tuple(slice(side.start, side.stop) for side in box)
        found = result.read(tuple(box)) if isinstance(result, _deferred.Deferred) else result[place]
        torch.testing.assert_close(found, expected[place], **EXACT)


def test_a_conversion_in_place_is_refused():
    with pytest.raises(NotImplementedError, match="in place"):
        _deferred.deferred([2], torch.float32, _deferred.from_full(lambda: torch.ones(2))).mul_(2)


@on_mesh((2, 2))
def test_the_default_names_are_used_where_the_mesh_has_them(mesh, folder):
    publish(folder, "llama")
    both, one = sw.init_mesh(dp=2, tp=2), sw.init_mesh(dp=2, other=2)
    ways = [(both, {}), (both, {"zero": None}), (one, {}), (mesh, {}), (both, {"plan": {}, "zero": None})]
    shares = [share_held(hf.from_pretrained(folder, on, **way)) for on, way in ways]
    assert shares == pytest.approx([0.25, 0.5, 0.5, 1, 1], abs=0.01)


@on_mesh((2,))
def test_older_files_load(mesh, folder):
    """With no prefix, with a mask that is no longer stored, and as a pickle."""
    cls, _ = publish(folder, "gpt2")
    rewrite(folder, lambda state: {k.removeprefix("transformer."): v for k, v in state.items()})
    rewrite(folder, lambda state: state | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    reference = stock(cls, folder)
    assert_same_model(hf.from_pretrained(folder, mesh, tp="x"), reference)
    on_first_rank(lambda: torch.save(reference.state_dict(), folder / "pytorch_model.bin"))
    assert_same_model(hf.from_pretrained(folder, mesh, zero="x", use_safetensors=False), reference)


@on_mesh((2,))
@pytest.mark.parametrize("head", ["equal", "different", "alone"])
def test_stored_values_decide_a_tie(mesh, folder, head):
    cls, _ = publish(folder, "llama", {"tie_word_embeddings": True})
    table = "model.embed_tokens.weight"
    take = dict.pop if head == "alone" else dict.get
    rewrite(folder, lambda state: {"lm_head.weight": take(state, table) + (head == "different"), **state})
    model = hf.from_pretrained(folder, mesh, zero="x")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "different")
    assert_same_model(model, stock(cls, folder))


@on_mesh((2,))
def test_hub_arguments_reach_the_model(mesh, folder):
    cls, _ = publish(folder / "inner", "t5")
    on_first_rank(lambda: transformers.GenerationConfig(num_beams=3).save_pretrained(folder / "inner"))
    arguments = {"subfolder": "inner", "dtype": torch.float16, "dropout_rate": 0.3}
    model = hf.from_pretrained(folder, mesh, tp="x", cls=transformers.AutoModelForSeq2SeqLM, **arguments)
    assert {p.dtype for p in model.parameters()} == {torch.float16, torch.float32}
    assert (model.generation_config.num_beams, model.config.dropout_rate) == (3, 0.3)
    assert_same_model(copy.deepcopy(model), stock(cls, folder, **arguments))


@on_mesh((2, 2))
@pytest.mark.parametrize("name", ["albert", "llama"])
def test_a_new_head_is_initialised_as_on_one_device(mesh, folder, name):
    _, batch = publish(folder, name)
    batch = {key: value[:1] for key, value in batch.items()} | {"labels": torch.tensor([2])}
    cls, arguments = transformers.AutoModelForSequenceClassification, {"num_labels": 3, "pad_token_id": None}
    torch.manual_seed(3)
    model, draw = hf.from_pretrained(folder, mesh, "y", "x", cls=cls, **arguments), torch.rand(1)
    torch.manual_seed(3)
    reference = stock(cls, folder, **arguments)
    assert draw == torch.rand(1)
    assert_same_model(model, reference)
    assert_same(train(model, shard_rows(batch, mesh)), train(reference, batch), **CLOSE)


@on_mesh((2, 2))
def test_a_tied_vocabulary_can_grow(mesh, folder):
    cls, batch = publish(folder, "llama", {"tie_word_embeddings": True})
    model, reference = hf.from_pretrained(folder, mesh, "y", "x"), stock(cls, folder)
    for one in (model, reference):
        torch.manual_seed(0)
        one.resize_token_embeddings(101)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(train(model, shard_rows(batch, mesh)), train(reference, batch), **CLOSE)


@on_mesh((2,))
def test_weights_can_be_initialised_afresh_on_request(mesh, folder):
    cls, _ = publish(folder, "llama")
    rewrite(folder, lambda state: {key: value for key, value in state.items() if "1.mlp.up" not in key})
    arguments = {"vocab_size": 100, "ignore_mismatched_sizes": True}
    torch.manual_seed(3)
    model, report = hf.from_pretrained(folder, mesh, tp="x", strict=False, output_loading_info=True, **arguments)
    torch.manual_seed(3)
    assert_same_model(model, stock(cls, folder, **arguments))
    assert report["missing_keys"] == {"model.layers.1.mlp.up_proj.weight"}


def without(part):
    return lambda state: {key: value for key, value in state.items() if part not in key}


def changed(part, change):
    return lambda state: {key: change(value).contiguous() if part in key else value for key, value in state.items()}


@on_mesh((2,))
@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (without("lm_head"), {}, "weights are missing from .*: lm_head.weight; "),
        (without("model.norm"), {"cls": transformers.AutoModelForSequenceClassification}, ": model.norm.weight; "),
        (without("0.block_sparse_moe.experts.3.w1"), {}, "make up model.layers.0.mlp.experts.gate_up_proj do not fit"),
        (without("0.block_sparse_moe.experts.3.w2"), {}, r"down_proj as \[3, 64, 128\] and not \[4, 64, 128\]"),
        (changed("1.self_attn.k_proj", torch.t), {}, r"1.self_attn.k_proj.weight as \[64, 32\] and not \[32, 64\]"),
        (changed("o_proj", lambda weight: weight.to(torch.int8)), {}, "o_proj.weight as torch.int8, so it is quant"),
        (changed(".w1.", lambda weight: weight.to(torch.float8_e4m3fn)), {}, "gate_up_proj as torch.float8_e4m3fn"),
    ],
    ids=["head", "backbone", "half an expert", "an expert", "shape", "int8", "fp8"],
)
def test_bad_weights_raise_on_every_rank(mesh, folder, change, arguments, message):
    publish(folder, "mixtral")
    rewrite(folder, change)
    with pytest.raises(ValueError, match=message):
        hf.from_pretrained(folder, mesh, tp="x", **arguments)


@on_mesh((2,))
def test_other_faults_raise_on_every_rank(mesh, folder):
    publish(folder / "good", "llama")
    publish(folder / "quantised", "llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}})
    publish(folder / "short", "llama")
    on_first_rank(lambda: (folder / "short" / WEIGHTS).write_bytes((folder / "good" / WEIGHTS).read_bytes()[:-8]))
    for name, arguments, kind, message in [
        ("absent", {}, OSError, "absent"),
        ("absent" if sw.rank() else "good", {}, OSError, "absent"),
        ("quantised", {}, ValueError, r"is quantised \(method: gptq\)"),
        ("short", {}, ValueError, "model.safetensors is not a whole safetensors file"),
        ("good", {"zero": "dp"}, ValueError, "no dim 'dp' for zero="),
        ("good", {"device_map": "auto"}, ValueError, "leave device_map= out"),
        ("good", {"quantization_config": {"bits": 4}}, ValueError, "cannot shard quantised"),
        ("good", {"cls": torch.nn.Linear}, ValueError, "give a model class of transformers"),
        ("good", {"plan": {"nothing": {"row": "x"}}}, ValueError, "matches no module"),
    ]:
        with pytest.raises(kind, match=message):
            hf.from_pretrained(folder / name, mesh, **arguments)
    with pytest.raises(OSError, match="cannot load nobody/nothing from a folder or from the hub"):
        hf.from_pretrained("nobody/nothing", mesh, local_files_only=True)
    assert not any(tensor.is_meta for tensor in transformers.AutoModel.from_pretrained(folder / "good").parameters())


@on_mesh((2,))
def test_saving_again_replaces_the_weights_and_keeps_other_files(mesh, folder):
    cls, _ = publish(folder / "run", "mixtral")
    on_first_rank(lambda: (folder / "run" / "tokenizer.json").write_text("{}"))
    model = hf.from_pretrained(folder / "run", mesh, zero="x")
    for size in ("300KB", "500KB", "1GB"):
        with torch.no_grad():
            model.lm_head.weight += 1
        hf.save_pretrained(model, folder / "run", max_shard_size=size)
        assert_same_model(model, stock(cls, folder / "run"))
    assert files_in(folder / "run") == ["config.json", "generation_config.json", WEIGHTS, "tokenizer.json"]


@on_mesh((2,))
def test_a_failed_save_raises_on_every_rank_and_keeps_the_folder(mesh, folder, monkeypatch):
    publish(folder / "run", "llama")
    publish(folder / "before", "llama")
    model = hf.from_pretrained(folder / "run", mesh, zero="x", dtype=torch.bfloat16)
    bytes_of, room = files.bytes_of, iter(range(3))

    def until_full(shard):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return bytes_of(shard)

    monkeypatch.setattr(files, "bytes_of", until_full)
    with pytest.raises(OSError, match="No space left"):
        hf.save_pretrained(model, folder / "run")
    assert_same_folder(folder / "run", folder / "before")
    with pytest.raises(NotADirectoryError, match="give save_pretrained a folder"):
        hf.save_pretrained(model, folder / "run" / WEIGHTS)
    with pytest.raises(ValueError, match="not a Linear"):
        hf.save_pretrained(model.lm_head, folder / "run")


@on_mesh((2,))
def test_replicas_that_differ_are_not_saved(mesh, folder):
    publish(folder / "run", "llama")
    publish(folder / "before", "llama")
    model = hf.from_pretrained(folder / "run", mesh, tp="x")
    trainer = hf.Trainer(torch.nn.Sequential(model), transformers.TrainingArguments(folder / "run"), mesh=mesh)
    model.model.norm.weight.data[3] += sw.rank()
    for export in (lambda: hf.save_pretrained(model, folder / "run"), trainer.save_model):
        with pytest.raises(RuntimeError, match="model.norm.weight differs between ranks"):
            export()
        assert_same_folder(folder / "run", folder / "before")


@on_mesh((2,))
def test_the_models_own_save_points_to_ours_and_takes_a_full_state(mesh, folder):
    cls, _ = publish(folder / "base", "llama", {"tie_word_embeddings": True})
    model = sw.fully_shard(stock(cls, folder / "base"), mesh, "x")
    state = sw.full_state_dict(model)
    assert state["lm_head.weight"] is state["model.embed_tokens.weight"]
    assert {(type(t), t.device.type, t.requires_grad) for t in state.values()} == {(torch.Tensor, "cpu", False)}
    if sw.rank() == 0:
        for arguments in ({}, {"state_dict": model.state_dict()}):
            with pytest.raises(ValueError, match=r"shardwise.hf.save_pretrained\(model, folder\) on every rank"):
                model.save_pretrained(folder / "own", **arguments)
        assert not (folder / "own").exists()
        model.save_pretrained(folder / "own", state_dict=state)
        assert_same_folder(folder / "own", folder / "base")


@on_mesh((3,))
def test_ranks_outside_the_mesh_take_part(mesh, folder):
    cls, _ = publish(folder / "base", "llama")
    model = hf.from_pretrained(folder / "base", sw.ProcessMesh([2, 1], dim_names=["tp"]))
    hf.save_pretrained(model, folder / "ours")
    assert_same_folder(folder / "ours", folder / "base")
    assert_same(sw.full_state_dict(model), cls.from_pretrained(folder / "base").cpu().state_dict(), **EXACT)


@on_mesh((2, 2))
def test_experts_are_divided_on_top_of_the_plan(mesh, folder):
    cls, batch = publish(folder / "base", "mixtral")
    model, reference = hf.from_pretrained(folder / "base", mesh, tp="y", ep="x", zero="x"), stock(cls, folder / "base")
    assert_same_model(model, reference)
    for stack in model.model.layers[0].mlp.experts.parameters():
        assert stack.placements[0] == sw.Shard(0) or len(stack.local()) == len(stack) // 4
        assert stack.local().numel() == stack.numel() // 4
    assert_same(model(**shard_rows(batch, mesh)).loss, reference(**batch).loss, rtol=1e-4, atol=1e-5)
    publish(folder / "dense", "llama")
    with pytest.raises(ValueError, match="no stacked experts to divide along 'x'"):
        hf.from_pretrained(folder / "dense", mesh, ep="x")


@on_mesh((2, 2))
def test_saving_opens_no_communicator(mesh, folder, monkeypatch):
    cls, batch = publish(folder / "base", "llama")
    model = hf.from_pretrained(folder / "base", mesh, tp="y", zero="x")
    with Traffic() as training:
        model(**batch).loss.backward()
    monkeypatch.setattr("shardwise._interop.export._SLAB_BYTES", 1000)
    with Traffic() as saving:
        hf.save_pretrained(model, folder / "ours")
    assert saving.groups - {(0, 1, 2, 3)} == training.groups and not {"send", "recv"} & set(saving.kinds)
    assert_same_model(model, stock(cls, folder / "ours"))


@on_mesh((2,))
def test_a_model_of_diffusers_is_saved_as_on_one_device(mesh, folder):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    model = diffusers.UNet2DModel(**blocks, norm_num_groups=2, layers_per_block=1)
    ways = [{"max_shard_size": "20KB"}, {}, {"variant": "fp32"}]
    on_first_rank(lambda: [model.save_pretrained(folder / str(index), **way) for index, way in enumerate(ways)])
    sw.fully_shard(model, mesh, "x")
    with pytest.raises(ValueError, match=r"call shardwise.hf.save_pretrained\(model, folder\) on every rank"):
        model.save_pretrained(folder / "ours")
    for index, way in enumerate(ways):
        ours = folder / way.get("variant", "ours")
        hf.save_pretrained(model, ours, **way)
        assert files_in(ours) == files_in(folder / str(index))
        assert_same(
            model.state_dict(),
            type(model).from_pretrained(ours, variant=way.get("variant")).to(sw.device()).state_dict(),
            **EXACT,
        )


def test_the_libraries_are_imported_only_when_used():
    program = """
import sys
import shardwise as sw
from shardwise import hf
assert not {"transformers", "peft", "accelerate", "trl", "diffusers", "lightning", "torchmetrics"} & set(sys.modules)
sys.modules["transformers"] = None
hf.from_pretrained("any", sw.init_mesh(tp=1))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300, check=False)
    assert "shardwise.hf needs transformers; run: pip install transformers" in result.stderr
