"""MTP, mixtures of experts and FP8, on tiny models."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from random_models import (
    DEEPSEEK,
    QWEN_MOE,
    SCORED,
    complete,
    copy_model,
    eager_llm,
    edit_json,
    edit_tensors,
    load_oracle,
    logprob_error,
    quantise,
    random_prompt,
    save_random_model,
    write_config,
)
from support import DATA, TARGET, assert_same, engine_of, make_llm, reference, tokens_per_round
from treedraft import SamplingParams, TreedraftError
from treedraft.kernels import mix_experts
from treedraft.kernels.reference.experts import route
from treedraft.kernels.tables import BudgetRule
from treedraft.models.files import ModelFiles
from treedraft.models.footprint import Footprint
from treedraft.planner.auto import PlanAheadPlanner
from treedraft.planner.plan import BatchStats, Buckets
from treedraft.runner.memory import check_weights_fit
from treedraft.weights.checkpoint import Shard
from treedraft.weights.repo import ModelRepo
from treedraft.weights.tensor_files import stored_tensors

TRAINED = DATA / "deepseek-v3"
PROMPTS = [case["prompt_ids"] for case in reference("deepseek-v3")["cases"]]
PARAMS = [SamplingParams(temperature=index % 2, seed=index, max_tokens=40, logprobs=2) for index in range(len(PROMPTS))]
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def test_mtp_changes_nothing_and_trees_beat_chains():
    with make_llm(TRAINED, draft="none", prefix_cache=False) as llm:
        plain = [llm.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
    gains = {}
    for tree in ("chain:3", "dynamic:3,4,16", "auto"):
        with make_llm(TRAINED, draft="mtp", tree=tree) as llm:
            completions = llm.generate(PROMPTS, PARAMS)
        assert_same(completions, plain)
        gains[tree] = tokens_per_round(completions)
    assert gains["dynamic:3,4,16"] > gains["chain:3"] > 2.5
    assert gains["auto"] > 2


def test_the_cache_holds_one_latent_vector_for_a_token():
    with eager_llm(TRAINED) as llm:
        assert engine_of(llm).runner.target.stack.cache.bytes_per_page == 3 * 64 * (64 + 16) * 4


def test_a_promised_mtp_layer_that_the_files_lack(tmp_path):
    edit_tensors(copy_model(tmp_path, TRAINED), lambda all: [all.pop(name) for name in list(all) if "layers.3" in name])
    with pytest.raises(TreedraftError, match=r"promises an MTP layer, but its files lack model\.layers\.3"):
        make_llm(tmp_path, draft="mtp")
    assert_same(complete(tmp_path, PROMPTS[:1]), complete(TRAINED, PROMPTS[:1]))


def test_an_mtp_layer_is_loaded_strictly(tmp_path):
    edit_tensors(copy_model(tmp_path, TRAINED), lambda all: all.update({"model.layers.3.extra": torch.ones(1)}))
    with pytest.raises(TreedraftError, match=r"does not account for: model\.layers\.3\.extra"):
        make_llm(tmp_path, draft="mtp")


def test_mtp_is_refused_by_name(tmp_path):
    next_n = copy_model(tmp_path, TRAINED, architectures=["DeepseekV3ForCausalLMNextN"])
    for model, options, message in [
        (TRAINED, {"draft": next_n}, r'stand-alone NextN folder.*draft="mtp"'),
        (next_n, {}, r'stand-alone NextN folder.*draft="mtp"'),
        (TARGET, {"draft": "mtp"}, "qwen3 has none"),
        (TRAINED, {"draft": "mtp", "draft_config_overrides": {"rope_theta": 5}}, "Use config_overrides"),
    ]:
        with pytest.raises(TreedraftError, match=message):
            make_llm(model, **options)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"topk_method": "greedy"}, "topk_method"),
        ({"n_group": 3}, "n_group"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ({"kv_lora_rank": 200}, "kv_lora_rank"),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, "FP8 format"),
        ({"quantization_config": FP8 | {"weight_block_size": [0, 128]}}, "weight_block_size"),
    ],
)
def test_a_variant_that_is_not_supported(overrides, message):
    with pytest.raises(TreedraftError, match=message):
        make_llm(TRAINED, config_overrides=overrides)


@pytest.mark.parametrize(
    ("settings", "block", "keeps"),
    [
        ({"family": "Qwen3"}, [128, 128], "nothing"),
        (QWEN_MOE, [48, 32], "experts.5."),
        (DEEPSEEK | {"n_shared_experts": 2}, [32, 32], "nothing"),
        (DEEPSEEK, [128, 128], "kv_a_proj"),
    ],
)
def test_fp8_matches_its_dequantised_weights(tmp_path, settings, block, keeps):
    folder = save_random_model(tmp_path / "fp8", stored=torch.bfloat16, **settings)
    oracle, prompts = load_oracle(quantise(folder, block, lambda name: keeps in name)), [random_prompt(70), [5]]
    for prompt, completion in zip(prompts, complete(folder, prompts), strict=True):
        assert logprob_error(oracle, prompt, completion) < 1e-3


def test_an_fp8_model_drafts_with_its_fp8_mtp_layer(tmp_path):
    folder = copy_model(tmp_path / "fp8", TRAINED)
    quantise(folder, [32, 32])
    with make_llm(folder, draft="none") as plain, make_llm(folder, draft="mtp", tree="chain:3") as llm:
        completions = llm.generate(PROMPTS, PARAMS)
        assert_same(completions, plain.generate(PROMPTS, PARAMS))
    assert tokens_per_round(completions) > 2.5


def test_fp8_stays_at_8_bits_for_the_kernels_however_it_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr("treedraft.kernels.cpu.library.is_available", lambda: False)
    folder, module = save_random_model(tmp_path / "fp8", "Qwen3"), "model.layers.0.mlp.gate_proj"
    whole = load_file(quantise(folder, [128, 64]) / "model.safetensors")[f"{module}.weight"]
    checkpoint = ModelFiles.open(ModelRepo(folder), None, False).checkpoint(torch.device("cpu"), *[torch.bfloat16] * 2)
    for rows, columns in ((0, 256), (0, 128)), ((96, 192), (32, 128)):
        weight = checkpoint.linear({module: Shard(256, *rows)}, Shard(128, *columns))
        expected = whole[slice(*rows), slice(*columns)]
        assert weight.matrix.table == "e4m3"
        assert torch.equal(weight.matrix.widened(), expected)
    too_fine = checkpoint.linear({module: 256}, Shard(128, 48, 128))
    assert torch.equal(too_fine.matrix, whole[:, 48:].bfloat16())


def test_fp8_tensors_need_a_config_that_says_so(tmp_path):
    folder = save_random_model(tmp_path / "fp8")
    quantise(folder, [128, 128])
    with pytest.raises(TreedraftError, match="declares its format"):
        complete(folder, [[1]], config_overrides={"quantization_config": None})


def test_random_fp8_weights_run(tmp_path):
    """A random MTP layer is hardly ever right, so a second request brings the reply as a prediction."""
    folder = write_config(tmp_path, **DEEPSEEK | {"num_nextn_predict_layers": 1}, quantization_config=FP8)
    [plain] = complete(folder, [[1, 2]], load_format="dummy")
    params = [SCORED, replace(SCORED, prediction=plain.token_ids)]
    drafted, predicted = complete(folder, [[1, 2]] * 2, params, load_format="dummy", draft="mtp", tree="dynamic:2,2,5")
    assert_same([drafted, predicted], [plain] * 2)
    assert len(plain.token_ids) == SCORED.max_tokens
    assert drafted.speculation.drafted > 0
    assert predicted.speculation.accepted > drafted.speculation.accepted


def test_the_costs_are_measured_on_trees_that_spread_over_the_experts(tmp_path, monkeypatch):
    touched = {}

    def spy(x, experts, *others):
        touched[len(x)] = len(route(x, experts)[0].unique())
        return mix_experts(x, experts, *others)

    monkeypatch.setattr("treedraft.kernels.mix_experts", spy)
    monkeypatch.setattr("treedraft.engine.profiler._CPU_SECONDS", 1000)
    folder = write_config(tmp_path, **QWEN_MOE | {"num_experts": 64, "num_hidden_layers": 1})
    with make_llm(folder, load_format="dummy", device="cpu", max_requests=1, profiled=True):
        assert 3 == touched[1] < touched[4] < touched[8] < touched[32]
        assert touched[32] > 32


@pytest.mark.parametrize(("has_experts", "counts"), [(False, [16, 32, 48, 64]), (True, [2, 4, 8, 16, 32, 48, 64])])
def test_a_gpu_may_verify_small_trees_where_each_row_reads_experts(has_experts, counts):
    limits = Buckets(1, 1024, True, BudgetRule(), None, has_experts=has_experts)
    assert PlanAheadPlanner([], limits).space.row_counts(BatchStats(1, 1)).tolist() == counts


def test_sizes_equal_those_of_the_stored_matrices():
    files, tensors = ModelFiles.open(ModelRepo(TRAINED), None, False), load_file(TRAINED / "model.safetensors")
    footprint = Footprint(files.checkpoint(torch.device("cpu"), torch.bfloat16, torch.bfloat16), files.config)

    def stored(wanted):
        return sum(tensor.nbytes for name, tensor in tensors.items() if tensor.ndim == 2 and wanted(name))

    for layer in (0, 1):
        assert sum(footprint.layers[layer]) == stored(lambda name, layer=layer: f"layers.{layer}." in name)
    unread = ("embed_tokens", "layers.3.", *(f"experts.{index}." for index in range(2, 8)))
    assert footprint.bytes_per_step() == pytest.approx(stored(lambda name: not any(part in name for part in unread)))


def test_the_memory_check_counts_the_mtp_layer_and_ranks_that_share_memory(monkeypatch):
    files, tensors = ModelFiles.open(ModelRepo(TRAINED), None, False), load_file(TRAINED / "model.safetensors")
    size = sum(tensor.nbytes for name, tensor in tensors.items() if tensor.ndim == 2 and "layers.3." not in name)
    monkeypatch.setattr("treedraft.runner.memory.free_memory", lambda device: size)
    with pytest.raises(TreedraftError, match="with its MTP layer need"):
        make_llm(TRAINED, draft="mtp", dtype="bfloat16")
    check_weights_fit(files, torch.device("cpu"), torch.bfloat16, 2, 2)
    check_weights_fit(files, torch.device("cpu"), torch.bfloat16, 2, 1, with_mtp=True)
    with pytest.raises(TreedraftError, match="GB for 2 ranks"):
        check_weights_fit(files, torch.device("cpu"), torch.bfloat16, 2, 2, with_mtp=True)


def test_a_missing_mtp_layer_is_known_from_the_index_alone(tmp_path):
    (copy_model(tmp_path, TRAINED) / "model.safetensors").unlink()
    shards = {name: "absent" for name in load_file(TRAINED / "model.safetensors") if "layers.3." not in name}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    with pytest.raises(TreedraftError, match="promises an MTP layer"):
        make_llm(tmp_path, draft="mtp")


@pytest.mark.parametrize("settings", [QWEN_MOE, DEEPSEEK])
def test_fused_experts_with_the_config_that_transformers_writes(tmp_path, settings):
    apart, fused = save_random_model(tmp_path / "apart", **settings), tmp_path / "fused"
    load_oracle(apart).save_pretrained(fused, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(fused / "model.safetensors")
    assert_same(complete(fused, [random_prompt(20)]), complete(apart, [random_prompt(20)]))
    name, share = "model.layers.1.mlp.experts.7.up_proj.weight", (slice(16, 32), slice(0, 128))
    assert torch.equal(
        stored_tensors(ModelRepo(fused))[name].read(share), load_file(apart / "model.safetensors")[name][share]
    )


def test_a_header_is_parsed_once_and_tensors_need_not_be_aligned(tmp_path, monkeypatch):
    path, tensors = tmp_path / "model.safetensors", {"a": torch.rand(3, 5), "b": torch.rand(7).half()}
    save_file(tensors, path)
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    path.write_bytes((length + 1).to_bytes(8, "little") + content[8 : 8 + length] + b" " + content[8 + length :])
    stored = stored_tensors(ModelRepo(tmp_path))
    monkeypatch.setattr("safetensors.safe_open", pytest.fail)
    assert {name: each.read(()).tolist() for name, each in stored.items()} == {
        name: tensor.tolist() for name, tensor in tensors.items()
    }


@pytest.mark.parametrize(
    ("model_type", "settings", "start"),
    [
        ("deepseek_v3", {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True, "legacy": True}, [508]),
        ("kimi_k2", {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}, []),
    ],
)
def test_tokenizers_as_deepseek_and_kimi_declare_them(tmp_path, model_type, settings, start):
    copy_model(tmp_path, TRAINED, model_type=model_type, auto_map={"AutoConfig": "own.Config"})
    edit_json(tmp_path / "tokenizer_config.json", bos_token="<|endoftext|>", **settings)
    tokenizer, text = ModelRepo(tmp_path).load_tokenizer(), "The cat saw a fox.\n"
    ids = ModelRepo(TARGET).load_tokenizer().encode(text)
    assert (tokenizer.encode(text), tokenizer.encode(text, add_special_tokens=False)) == (start + ids, ids)
    assert tokenizer.decode(ids) == text
