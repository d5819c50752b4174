"""Models load as they are published and as people edit them."""

import gc
import json
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoConfig, AutoModelForCausalLM

from random_models import (
    EMBEDDING,
    SCORED,
    SMALL,
    complete,
    copy_model,
    eager_llm,
    edit_json,
    edit_tensors,
    load_oracle,
    logprob_error,
    random_prompt,
    remove_tokenizer,
    save_random_model,
)
from support import TARGET, assert_same, engine_of, make_llm, reference
from treedraft import SamplingParams
from treedraft.errors import TreedraftError
from treedraft.kernels import packing
from treedraft.kernels.cpu import library
from treedraft.kernels.tables import Packed
from treedraft.models.keys import with_overrides
from treedraft.models.registry import parse_decoder
from treedraft.weights.checkpoint import RandomCheckpoint
from treedraft.weights.repo import ModelRepo

CASE = reference("llama-small")["cases"][0]
PROMPT = random_prompt(70)
LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}


def assert_gives_the_reference(folder):
    with eager_llm(folder) as llm:
        [completion] = llm.chat(CASE["messages"], SamplingParams(temperature=0, max_tokens=12, prompt_logprobs=0))
    assert len(completion.prompt_logprobs) == len(CASE["prompt_ids"])
    assert completion.token_ids == CASE["output_ids"][:12]


@pytest.mark.parametrize(
    ("saved", "overrides", "meant"),
    [
        ({"rope_scaling": LINEAR}, {"rope_theta": 500}, {"rope_theta": 500, **LINEAR}),
        ({"rope_theta": 500}, {"rope_parameters": LINEAR}, {"rope_theta": 500, **LINEAR}),
        ({"rope_scaling": LINEAR}, {"rope_parameters": {"rope_theta": 500}}, {"rope_theta": 500, **LINEAR}),
        ({"rope_parameters": {"rope_theta": 9, **LINEAR}}, {"rope_theta": 500}, {"rope_theta": 500, **LINEAR}),
        ({"rope_parameters": {"rope_theta": 500, **LINEAR}}, {"rope_scaling": None}, {"rope_theta": 500}),
        (
            {"rope_parameters": {"rope_theta": 500, **YARN}},
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            {"rope_theta": 500, **LINEAR},
        ),
        ({"rope_scaling": LINEAR}, {"rope_scaling": {"factor": 3.0}}, {**LINEAR, "factor": 3.0}),
    ],
)
def test_rope_overrides_work_across_spellings(tmp_path, saved, overrides, meant):
    folder = copy_model(tmp_path / "saved", **saved)
    [completion] = complete(folder, [PROMPT], config_overrides=overrides)
    assert logprob_error(load_oracle(copy_model(tmp_path / "meant", rope_parameters=meant)), PROMPT, completion) < 1e-3


def test_rope_scaling_extends_the_context():
    scaling = YARN | {"original_max_position_embeddings": 2048}
    with eager_llm(SMALL, config_overrides={"rope_scaling": scaling}) as llm:
        assert llm.max_model_len == 8192


def test_overrides_repair_a_config(tmp_path):
    copy_model(tmp_path, rope_scaling={"rope_type": "unheard-of"}, num_hidden_layers="two")
    overrides = {"rope_scaling": None, "num_hidden_layers": 2}
    assert_same(complete(tmp_path, ["Hi there"], config_overrides=overrides), complete(SMALL, ["Hi there"]))


@pytest.mark.parametrize(("saved", "given"), [("dtype", "torch_dtype"), ("torch_dtype", "dtype")])
def test_the_dtype_is_overridden_in_either_spelling(saved, given):
    raw = ModelRepo(SMALL).read_config()
    raw[saved] = raw.pop("torch_dtype")
    assert parse_decoder(with_overrides(raw, {given: "float16"}, "overrides"), "model").stored_dtype == torch.float16


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"rope_tehta": 500}, "config_overrides sets 'rope_tehta'"),
        ({"rope_scaling": {"rope_type": "yarn", "facter": 4.0}}, "config_overrides sets 'facter'"),
        ({"rope_parameters": {"rope_tpye": "linear", "factor": 4.0}}, "config_overrides sets 'rope_tpye'"),
        ({"rope_scaling": {"factor": 4.0}}, "config_overrides sets 'factor'.*rope_type"),
        ({"sliding_window": 128}, "'sliding_window' has no effect"),
        ({"rope_interleave": True}, "'rope_interleave' has no effect"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(overrides, cause):
    with pytest.raises(TreedraftError, match=cause):
        eager_llm(SMALL, config_overrides=overrides)


def test_dummy_weights_need_only_a_config(tmp_path):
    (copy_model(tmp_path) / "model.safetensors").unlink()
    params = replace(SCORED, logit_bias=dict.fromkeys(range(508, 576), -100))  # these ids have no text
    [with_text] = complete(tmp_path, [PROMPT], params, load_format="dummy")
    with eager_llm(remove_tokenizer(tmp_path), load_format="dummy") as llm:
        for needs_text in (("Hi", SCORED), ([PROMPT], SamplingParams(stop="x"))):
            with pytest.raises(TreedraftError, match="has no tokenizer"):
                llm.generate(*needs_text)
        [without] = llm.generate([PROMPT], params)
    assert with_text.text
    assert (without.text, without.token_ids, without.logprobs) == ("", with_text.token_ids, with_text.logprobs)


def test_dummy_weights_are_normal_and_seeded_by_name():
    checkpoint = RandomCheckpoint("model", torch.device("cpu"), torch.float32, torch.float32)
    first, other, again = (checkpoint.take(name, 256, 256) for name in "aba")
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert (first.mean().item(), first.std().item()) == pytest.approx((0, 0.02), abs=5e-4)
    assert checkpoint.norm("a", 4).tolist() == [1] * 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_configs_as_windows_saves_them(tmp_path, encoding):
    template = copy_model(tmp_path) / "chat_template.jinja"
    template.write_text(ModelRepo(SMALL).read_json("tokenizer_config.json")["chat_template"])
    for path in (template, *tmp_path.glob("*config.json")):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_gives_the_reference(tmp_path)


def test_a_byte_order_mark_beside_a_large_tokenizer(tmp_path):
    """From 100,000 tokens on, transformers reads config.json itself."""
    path = copy_model(tmp_path) / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    vocabulary = Tokenizer.from_file(str(path)).get_vocab() | {f"filler{id_}": id_ for id_ in range(512, 100_100)}
    edit_json(path, model=model | {"vocab": vocabulary})
    (tmp_path / "config.json").write_text((SMALL / "config.json").read_text(), "utf-8-sig")
    assert len(ModelRepo(tmp_path).load_tokenizer()) == 100_100


def _as_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def _with_tensors(change):
    return lambda folder: edit_tensors(folder, change)


LAYOUTS = {
    "pickle": _as_pickle,
    "tied head saved twice": _with_tensors(lambda all_: all_.update({"lm_head.weight": all_[EMBEDDING].clone()})),
    "tied head saved alone": _with_tensors(lambda all_: all_.update({"lm_head.weight": all_.pop(EMBEDDING)})),
    "old rope buffer": _with_tensors(lambda all_: all_.update({"model.rotary_emb.inv_freq": torch.ones(16)})),
    "another copy of the weights": lambda folder: (folder / "consolidated.safetensors").write_text("never opened"),
    "no generation config": lambda folder: (folder / "generation_config.json").unlink(),
    "no architectures": lambda folder: edit_json(folder / "config.json", architectures=None),
    "nulls": lambda folder: edit_json(folder / "config.json", head_dim=None, mlp_bias=None, torch_dtype=None),
}


@pytest.mark.parametrize("change", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(tmp_path, change):
    change(copy_model(tmp_path))
    assert_gives_the_reference(tmp_path)


@pytest.mark.parametrize("filename", ["config.json", "generation_config.json"])
def test_any_of_several_eos_ids_ends_a_reply(tmp_path, filename):
    output = CASE["output_ids"]
    edit_json(copy_model(tmp_path) / filename, eos_token_id=[510, output[4]])
    [completion] = complete(tmp_path, [CASE["prompt_ids"]], SamplingParams(temperature=0, max_tokens=12))
    assert (completion.token_ids, completion.finish_reason) == (output[: output.index(output[4]) + 1], "stop")


LONG = {"max_position_embeddings": 131072, "rope_theta": 500000.0, "pretraining_tp": 1}
QWEN = {"rope_theta": 1000000.0, "use_sliding_window": False, "max_window_layers": 1}
# The traits of published configs, on one set of widths.
PUBLISHED = {
    "llama-2": ("Llama", {"rope_scaling": None}),
    "llama-3.1": ("Llama", LONG | {"num_key_value_heads": 8, "rope_scaling": LLAMA3 | {"factor": 8.0}}),
    "llama-3.2": (
        "Llama",
        LONG | {"head_dim": 64, "tie_word_embeddings": True, "rope_scaling": LLAMA3 | {"factor": 32.0}},
    ),
    "mistral-0.1": ("Mistral", {"sliding_window": 4096, "max_position_embeddings": 32768, "rms_norm_eps": 1e-5}),
    "mistral-0.3": ("Mistral", {"sliding_window": None, "head_dim": None, "rope_theta": 1000000.0}),
    "mistral-nemo": ("Mistral", {"hidden_size": 5120, "head_dim": 128, "sliding_window": None}),
    "mistral-defaults": ("Mistral", {}),
    "qwen2.5": ("Qwen2", QWEN | {"sliding_window": 131072, "use_mrope": False}),
    "qwen2.5-yarn": ("Qwen2", QWEN | {"rope_scaling": YARN | {"type": "yarn"}}),
    "qwen3": ("Qwen3", QWEN | {"hidden_size": 1024, "sliding_window": None, "max_position_embeddings": 40960}),
    "qwen3-yarn": ("Qwen3", QWEN | {"max_position_embeddings": 40960, "rope_scaling": YARN}),
    "qwen3-resaved": ("Qwen3", {"layer_types": ["full_attention"] * 2, "rope_parameters": {"rope_theta": 5000000}}),
}


@pytest.mark.parametrize(("family", "settings"), PUBLISHED.values(), ids=PUBLISHED)
def test_published_configs_mean_what_transformers_takes_them_to(tmp_path, family, settings):
    raw = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower(), "num_hidden_layers": 2}
    raw |= {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, **settings}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    ours, theirs = parse_decoder(with_overrides(raw, None, ""), "model"), AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(theirs).model
    rope, attention = type(model.rotary_emb)(theirs), model.layers[0].self_attn
    [spec] = {each.attention for each in ours.specs}
    torch.testing.assert_close(spec.rope.frequencies, rope.inv_freq, rtol=1e-6, atol=0)
    assert spec.rope.gain == pytest.approx(rope.attention_scaling)
    assert (spec.head_size, spec.num_kv_heads) == (attention.head_dim, theirs.num_key_value_heads)
    assert (spec.qkv_bias, spec.output_bias) == (attention.q_proj.bias is not None, attention.o_proj.bias is not None)
    assert (ours.eps, ours.tied_head) == (theirs.rms_norm_eps, theirs.tie_word_embeddings)
    assert (spec.window, ours.num_layers) == (getattr(theirs, "sliding_window", None), 2)
    assert ours.max_positions == (131072 if "yarn" in str(settings) else theirs.max_position_embeddings)


TEMPLATE = (
    "{% for tool in tools or [] %}Tool {{ tool.function.name }}. {% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content if message.content is string }}"
    "{% for call in message.tool_calls %}{{ call.function.name }}(){% endfor %}. {% endfor %}"
    "{% if add_generation_prompt %}{{ 'Answer:' if enable_thinking is false else 'Think:' }}{% endif %}"
)
AS_JSON = "{{ messages[0].content | tojson }}"
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {}}}
PARTS = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]


@pytest.fixture(scope="module")
def templated(tmp_path_factory):
    folder = copy_model(tmp_path_factory.mktemp("templated"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with eager_llm(folder) as llm:
        yield llm


@pytest.mark.parametrize(
    ("messages", "keywords", "text"),
    [
        (HI, {}, "user: Hi. Think:"),
        (HI, {"tools": []}, "user: Hi. Think:"),
        (HI, {"tools": [TOOL]}, "Tool add. user: Hi. Think:"),
        (HI, {"chat_template_kwargs": {"enable_thinking": False}}, "user: Hi. Answer:"),
        (HI, {"chat_template_kwargs": {"add_generation_prompt": False}}, "user: Hi. "),
        (HI, {"chat_template_kwargs": {"chat_template": "Say {{ messages[0].content }}"}}, "Say Hi"),
        (
            [*HI, {"role": "assistant", "content": "Well"}],
            {"chat_template_kwargs": {"continue_final_message": True}},
            "user: Hi. assistant: Well",
        ),
        ([*HI, {"role": "assistant", "content": None, "tool_calls": [TOOL]}], {}, "user: Hi. assistant: add(). Think:"),
        ([{"role": "tool", "content": {"sum": 3}}], {"chat_template_kwargs": {"chat_template": AS_JSON}}, '{"sum": 3}'),
        ([{"role": "user", "content": PARTS}], {}, "user: Hi\nthere. Think:"),
    ],
)
def test_chat_renders_the_template(templated, messages, keywords, text):
    expected = templated.generate(text, SCORED)
    assert_same(templated.chat(messages, SCORED, **keywords), expected)
    assert "".join(templated.stream(messages, SCORED, **keywords)) == expected[0].text


def test_the_first_token_is_added_to_text_but_not_again_to_a_chat(tmp_path):
    path = copy_model(tmp_path) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.post_processor = TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 508)])
    tokenizer.save(str(path))
    (tmp_path / "chat_template.jinja").write_text("<|endoftext|>{{ messages[0].content }}")
    with eager_llm(tmp_path) as llm:
        expected = llm.generate([[508, *tokenizer.encode("Hi", add_special_tokens=False).ids]], SCORED)
        assert_same(llm.generate("Hi", SCORED) + llm.chat(HI, SCORED), expected * 2)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_the_cpus_own_kernels_agree_with_pytorchs(tmp_path, monkeypatch, stored):
    save_random_model(tmp_path, stored=stored, attention_bias=True, mlp_bias=True, vocab_size=333)
    completions = []
    for is_available in (True, False):
        monkeypatch.setattr(library, "is_available", lambda answer=is_available: answer)
        with eager_llm(tmp_path, device="cpu", dtype="auto") as llm:
            assert isinstance(engine_of(llm).runner.target.head.weight.matrix, Packed) == is_available
            completions += llm.generate([random_prompt(70, 333)], SCORED)
    fast, portable = completions
    assert fast.token_ids == portable.token_ids
    assert fast.logprobs == [pytest.approx(entry, abs=1e-4) for entry in portable.logprobs]


def test_a_float32_checkpoint_is_not_rounded_whatever_its_config_says(tmp_path):
    edit_json(save_random_model(tmp_path) / "config.json", torch_dtype="bfloat16")
    stored = load_file(tmp_path / "model.safetensors")["lm_head.weight"]
    with eager_llm(tmp_path, device="cpu") as llm:
        assert torch.equal(engine_of(llm).runner.target.head(torch.eye(stored.shape[1])), stored.T)


@pytest.mark.parametrize(("value", "size"), [(65280, 2), (-65280, 2), (65536, 4), (-65536, 4)])
def test_bfloat16_is_packed_as_float16_only_where_that_holds_it(value, size):
    weight = packing.make_weight(torch.tensor([[value, 1]], dtype=torch.bfloat16), None, torch.float32)
    assert weight.matrix.panels.itemsize == size


def test_an_overflowing_checkpoint_runs_in_float32_and_is_refused_in_float16(tmp_path):
    def rescale(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"] *= 2**20
        tensors["model.layers.0.post_attention_layernorm.weight"] /= 2**20
        tensors["model.layers.0.mlp.gate_proj.weight"] *= 2**20

    edit_tensors(copy_model(tmp_path), rescale)
    assert_gives_the_reference(tmp_path)
    with pytest.raises(TreedraftError, match=r"too large for float16.*bfloat16"):
        eager_llm(tmp_path, dtype="float16")


@pytest.mark.parametrize("draft", ["ngram", SMALL, TARGET.parent / "eagle3"], ids=["ngram", "model", "eagle3"])
def test_close_frees_weights_and_cache_at_once(draft):
    llm = make_llm(draft=draft, tree="chain:2", max_requests=1)
    stream = llm.stream(CASE["messages"], SamplingParams(temperature=0, ignore_eos=True))
    next(stream)
    stacks = [engine_of(llm).runner.target.stack, *engine_of(llm).planner.drafters[0].stacks]
    held = [
        weakref.ref(each)
        for each in (engine_of(llm).runner.target.embed.table, *stacks, *(one.cache.tensors[0] for one in stacks))
    ]
    del stacks
    gc.disable()  # what is left to the collector may stay for a long time
    try:
        llm.close()
        assert [ref() for ref in held] == [None] * len(held)
    finally:
        gc.enable()
    llm.close()
    with pytest.raises(TreedraftError, match="closed"):
        llm.generate("Hi")
