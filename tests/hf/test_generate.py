"""`generate` on a sharded model, against one device."""

import copy
import itertools
import types

import pytest
import torch
import transformers
from transformers.generation import stopping_criteria

import shardwise as sw
from architectures import build
from compare import Traffic
from ranks import on_cuda, on_mesh

WAYS = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "no_repeat_ngram_size": 2, "num_return_sequences": 2},
    "static": {"cache_implementation": "static"},
    "static beams": {"cache_implementation": "static", "num_beams": 2},
}
LAYERS = 2


def pair(name, mesh, tp="x", zero=None, **changes):
    """A model, and a sharded copy of it."""
    changes = {"initializer_range": 0.3, **changes} if name != "t5" else changes
    reference, batch = build(name, **changes)
    reference.eval()
    model = copy.deepcopy(reference)
    if tp:
        sw.parallelize(model, mesh, sw.auto_plan(model, mesh, tp, lambda model: model(**batch).loss))
    return reference, sw.fully_shard(model, mesh, zero) if zero else model


def prompts(mesh=None, dp=None, rows=3):
    mask = (torch.arange(5) >= torch.arange(rows)[:, None]).long()
    batch = {"input_ids": (torch.arange(rows * 5).view(rows, 5) * 7 % 90 + 3) * mask, "attention_mask": mask}
    return {key: sw.shard_tensor(value, mesh, [dp, None]) if dp else value for key, value in batch.items()}


def reply(model, batch, count=5, **options):
    torch.manual_seed(1)
    options = {"disable_compile": True, **options}  # which a static cache would ask for on a GPU
    return model.generate(**batch, max_new_tokens=count, use_cache=True, return_dict_in_generate=True, **options)


def layers_of(output):
    (cache,) = (value for value in output.values() if isinstance(value, transformers.Cache))
    parts = [getattr(cache, name, cache) for name in ("self_attention_cache", "cross_attention_cache")]
    return [layer for part in parts for layer in part.layers]


def traffic_of_a_token(model, batch, **options):
    counts = []
    for count in (2, 3):
        with Traffic() as traffic:
            reply(model, batch, count, min_new_tokens=count, **options)
        counts.append(traffic.kinds)
    return {kind: more for kind in set(counts[1]) if (more := counts[1].count(kind) - counts[0].count(kind))}


SLOW_SEARCHES = [("llama", None, None), ("gpt2", "y", None), ("t5", "y", None)]


@on_mesh((2, 2))
@pytest.mark.parametrize(
    ("name", "dp", "zero"),
    [("llama", "y", "y"), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_SEARCHES)],
)
def test_every_search_gives_one_devices_tokens_and_keeps_the_cache_sharded(mesh, name, dp, zero):
    reference, model = pair(name, mesh, zero=zero)
    for way, options in WAYS.items():
        got, want = reply(model, prompts(mesh, dp), **options), reply(reference, prompts(), **options)
        assert type(got.sequences) is torch.Tensor
        assert got.sequences.tolist() == want.sequences.tolist(), way
        for layer in layers_of(got):
            for held in (layer.keys, layer.values):
                assert held.dist_attr.sharding_specs == [dp, "x", None, None], way
    assert vars(model).keys() - vars(reference).keys() <= {"_shardwise_zero"}


@on_mesh((2,))
def test_only_the_prompts_are_sharded_and_a_rank_has_none(mesh):
    reference, model = pair("llama", mesh, tp=None)
    for options in WAYS.values():
        got, want = reply(model, prompts(mesh, "x", rows=1), **options), reply(reference, prompts(rows=1), **options)
        assert got.sequences.tolist() == want.sequences.tolist()


@pytest.mark.slow
@on_cuda((2,), seconds=600)
@pytest.mark.parametrize("dp", [None, "x"])
def test_a_static_cache_on_a_gpu_compiles_the_model_if_asked(mesh, dp):
    torch.compiler.reset()
    reference, model = pair("llama", mesh, tp=None if dp else "x")
    want = reply(reference, prompts()).sequences.tolist()
    for config in (None, *[transformers.CompileConfig(backend="aot_eager", mode=None)] * 2):
        got = reply(model, prompts(mesh, dp), **WAYS["static"], disable_compile=False, compile_config=config)
        assert got.sequences.tolist() == want
        assert hasattr(model, "_compiled_call") == (config is not None)


@on_mesh((2, 2))
@pytest.mark.parametrize("dp", [None, "y"])
def test_a_token_costs_the_layers_sums_and_one_gather(mesh, device, dp):
    _, model = pair("llama", mesh)
    votes = dp is not None and device.type == "cpu"  # on whether any rank's tokens are out of range
    for way, options in WAYS.items():
        traffic = traffic_of_a_token(model, prompts(mesh, dp, rows=4), **options)
        assert traffic == {"all_reduce": 2 * LAYERS + 1 + votes, "all_gather": 1}, way


@on_mesh((2,))
@pytest.mark.parametrize("cache", [None, "static"])
def test_a_sliding_window_stays_sharded(mesh, cache):
    reference, model = pair("gemma2", mesh, sliding_window=4)
    got, want = (reply(one, prompts(), cache_implementation=cache) for one in (model, reference))
    assert got.sequences.tolist() == want.sequences.tolist()
    assert traffic_of_a_token(model, prompts(), cache_implementation=cache)["all_gather"] == 1


@on_mesh((2,))
@pytest.mark.parametrize("dp", [None, "x"])
def test_a_streamer_on_one_rank(mesh, dp):
    reference, model = pair("llama", mesh, tp=None if dp else "x")
    seen = []
    streamer = types.SimpleNamespace(put=lambda tokens: seen.append(tokens.view(3, -1)), end=lambda: None)
    reply(model, prompts(mesh, dp), do_sample=True, streamer=streamer if sw.rank() == 0 else None)
    if sw.rank() == 0:
        assert torch.cat(seen, 1).tolist() == reply(reference, prompts(), do_sample=True).sequences.tolist()


@on_mesh((2,), seconds=60)
@pytest.mark.parametrize("beams", [1, 2])
def test_all_ranks_stop_when_the_first_clock_says_so(mesh, monkeypatch, beams):
    _, model = pair("llama", mesh)
    ticks = itertools.count(0, 10 if sw.rank() == 1 else 1)
    monkeypatch.setattr(stopping_criteria, "time", types.SimpleNamespace(time=lambda: next(ticks)))
    assert reply(model, prompts(), 20, min_new_tokens=20, max_time=25, num_beams=beams).sequences.shape == (3, 5 + 3)


@on_mesh((2,), seconds=60)
def test_a_criterion_that_one_rank_has_stops_all(mesh):
    _, model = pair("llama", mesh)
    cancel = [lambda tokens, scores: torch.full((3,), tokens.shape[1] == 7)] if sw.rank() == 0 else []
    assert reply(model, prompts(), min_new_tokens=5, stopping_criteria=cancel).sequences.shape == (3, 7)


@on_mesh((2,), seconds=60)
def test_what_would_split_the_ranks_is_refused(mesh):
    reference, model = pair("llama", mesh)
    with pytest.raises(ValueError, match="different prompts on different ranks"):
        model.generate(torch.full((1, 2 + sw.rank()), 5), max_new_tokens=2)
    torch.manual_seed(sw.rank())
    with pytest.raises(ValueError, match="random generators differ"):
        model.generate(**prompts(), max_new_tokens=2, do_sample=True)
    with pytest.raises(ValueError, match="Continuous batching cannot take"):
        model.generate_batch([[3, 4]])
    assert reply(model, prompts()).sequences.tolist() == reply(reference, prompts()).sequences.tolist()
