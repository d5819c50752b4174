"""Every layout and variant drafts as it should, and whatever we cannot run is refused by name."""

import fractions

import pytest
import torch
from draft_formulas import BlockFormulas, EagleFormulas, everything
from draft_layouts import Saved, as_specforge, as_speculators, with_convolutions, with_reduced_vocabulary, with_selector
from draft_spy import assert_reproduces, generate, spied

from support import DATA, make_llm, reference
from treedraft import SamplingParams, TreedraftError

EAGLE1, EAGLE3, SPECULATORS = map(Saved.read, ["eagle1", "eagle3", "eagle3-speculators"])
ZLAB, DFLASH, DSPARK = map(Saved.read, ["dflash-zlab", "dflash-deepspec", "dspark-deepspec"])
TARGET_EMBEDDING = {"embed_tokens.weight": Saved.read("qwen3").tensors["model.embed_tokens.weight"]}
PROMPTS = [case["prompt_ids"] for case in reference("qwen3")["cases"]]
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
DFLASH2 = with_selector(with_convolutions(ZLAB)).set(architectures=["DFlash2DraftModel"])
# What trainers copy from a Qwen3.5 target
HYBRID_ROPE = {"rope_theta": 1e6, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
HYBRID_KEYS = {"rope_parameters": HYBRID_ROPE, "attn_output_gate": True, "linear_conv_kernel_dim": 4}


def named(cases):
    return [pytest.param(*case, id=name) for name, case in cases.items()]


def assert_drafts_like(name, folder):
    expected = reference(name)
    llm, proposals = spied(folder, f"chain:{expected['depth']}")
    cases = expected["cases"][:1]
    assert_reproduces(cases, generate(llm, cases), proposals)


ORIGINAL_EAGLE3 = EAGLE3.set(architectures=["LlamaForCausalLM"]).unset("rope_theta", "rope_scaling", "head_dim")
LAYOUTS = {
    "eagle1-renamed": ("eagle1", EAGLE1.set(architectures=["LlamaForCausalLMEagle"]).drop("embed_tokens")),
    "specforge-nested-ids": ("eagle3", EAGLE3.set(eagle_config={LAYER_IDS: [1, 3, 4], "use_aux_hidden_state": True})),
    "specforge-exported": ("eagle3", EAGLE3.put(TARGET_EMBEDDING).drop("t2d")),
    "angelslim": (
        "eagle3",
        EAGLE3.set(architectures=["Eagle3LlamaForCausalLM"], model_type="qwen3", tie_word_embeddings=True),
    ),
    "modelopt-eagle3": (
        "eagle3",
        EAGLE3.set(
            eagle_config={LAYER_IDS: [1, 3, 4], "use_input_layernorm_in_first_layer": True, "use_last_layernorm": True}
            | {"use_mtp_layernorm": False, "next_layer_regular": True, "parallel_draft_step": 1},
            **{LAYER_IDS: [2, 4, 5]},
        ),
    ),
    "angelslim-dflash": ("dflash-zlab", ZLAB.set(architectures=["QwenDFlashDraftModel"], num_anchors=512)),
    "modelopt-dspark": (
        "dspark-deepspec",
        as_specforge(DSPARK.unset("enable_confidence_head", "confidence_head_with_markov")).set(
            architectures=["DFlashDraftModel"], shift_label=True, use_confidence_head=True
        ),
    ),
    "speculators-eagle3-with-training-tensors": (
        "eagle3-speculators",
        SPECULATORS.set(architectures=["Eagle3Speculator"])
        .drop("embed_tokens")
        .random({"verifier_norm.weight": [128], "verifier_lm_head.weight": [288, 128]}),
    ),
    "zlab-nested-block-size": (
        "dflash-zlab",
        ZLAB.set(block_size=16, dflash_config=ZLAB.config["dflash_config"] | {"block_size": 8}),
    ),
    "zlab-cap-of-zero": ("dflash-zlab", ZLAB.set(final_logit_softcapping=0)),
    "speculators-dflash": ("dflash-zlab", as_speculators(ZLAB, "dflash", 7, sample_from_anchor=False)),
    "speculators-dflash-defaults": ("dflash-zlab", as_speculators(ZLAB, "dflash").unset("block_size")),
    "speculators-dflash-anchor-first": ("dflash-deepspec", as_speculators(DFLASH, "dflash", sample_from_anchor=True)),
    "speculators-dspark": ("dspark-deepspec", as_speculators(DSPARK, "dspark", 7, sample_from_anchor=True)),
    "speculators-dspark-defaults": (
        "dspark-deepspec",
        as_speculators(DSPARK, "dspark").unset("enable_confidence_head", "confidence_head_with_markov"),
    ),
    "speculators-dspark-fill-in-by-its-depth": (
        "dflash-zlab",
        as_speculators(ZLAB, "dspark", 7, markov_rank=0, enable_confidence_head=False),
    ),
    "dspark-in-its-own-section": (
        "dspark-deepspec",
        DSPARK.set(architectures=["DSparkDraftModel"]).nest("dspark_config", "markov_rank", "target_layer_ids"),
    ),
    "deepspec-for-a-hybrid": ("dspark-deepspec", DSPARK.set(model_type="qwen3_5_text", **HYBRID_KEYS)),
    "speculators-for-a-hybrid": ("dflash-zlab", as_speculators(ZLAB.set(**HYBRID_KEYS), "dflash")),
    "speculators-eagle3-for-a-hybrid": (
        "eagle3-speculators",
        SPECULATORS.set(
            transformer_layer_config=SPECULATORS.config["transformer_layer_config"]
            | {"rope_parameters": HYBRID_ROPE | {"partial_rotary_factor": 1.0}}
        ),
    ),
    "geometry-in-text-config": ("dflash-zlab", ZLAB.nest("text_config", "hidden_size", "head_dim", "rope_theta")),
    "specforge-dspark": ("dspark-deepspec", as_specforge(DSPARK)),
    "specforge-dspark-confidence-by-its-loss": (
        "dspark-deepspec",
        as_specforge(DSPARK.unset("enable_confidence_head")).set(confidence_head_alpha=1.0),
    ),
}


@pytest.mark.parametrize(("name", "saved"), named(LAYOUTS))
def test_another_layout_gives_the_same_drafts(name, saved, tmp_path):
    assert_drafts_like(name, saved.write(tmp_path))


@pytest.mark.parametrize(
    ("filename", "shards"), [("pytorch_model.bin", 1), ("pytorch_model.bin", 2), ("model.safetensors", 3)]
)
def test_the_original_eagle3_loads_from_each_kind_of_file(filename, shards, tmp_path):
    assert_drafts_like("eagle3", ORIGINAL_EAGLE3.write(tmp_path, filename, shards))


def attention_shapes(layer, inputs, queries, keys, width=128):
    shapes = {"q": [queries, inputs], "k": [keys, inputs], "v": [keys, inputs], "o": [width, queries]}
    return {f"{layer}.self_attn.{part}_proj.weight": shape for part, shape in shapes.items()}


def biases(layer, parts):
    return {f"{layer}.self_attn.{part}_proj.bias": [64 if part in "kv" else 128] for part in parts}


def with_markov(kind, module, outputs, inputs):
    shapes = {f"markov_head.{module}.weight": [outputs, inputs], f"markov_head.{module}.bias": [outputs]}
    return DSPARK.set(markov_head_type=kind).random(shapes)


def sliding(saved, *kinds):
    return saved.set(layer_types=[f"{kind}_attention" for kind in kinds], sliding_window=12, use_sliding_window=True)


def nested(**keys):
    return ZLAB.set(dflash_config=ZLAB.config["dflash_config"] | keys)


def causal(query, key, anchor):
    return key <= query


def near(query, key, anchor):
    return (query - key).abs() < 12


def near_and_causal(query, key, anchor):
    return (key <= query) & (query - key < 12)


def near_the_anchor(query, key, anchor):
    return key >= anchor - 12


def near_the_anchor_and_causal(query, key, anchor):
    return (key <= query) & (key >= anchor - 12)


def eagle(saved, taps=(2, 4, 5), theta=1e4, **settings):
    saved = saved.with_random_norms()
    return saved, EagleFormulas(saved.tensors, taps, theta, **settings)


def block(saved, taps=(2, 4, 7), **settings):
    saved = saved.with_random_norms()
    return saved, BlockFormulas(saved.tensors, taps, **settings)


def fill_in(saved, taps=(2, 5, 7), size=8, **settings):
    return block(saved, taps, size=size, anchor_first=False, **settings)


def speculators_layer(**keys):
    return SPECULATORS.set(transformer_layer_config=SPECULATORS.config["transformer_layer_config"] | keys)


def narrow_eagle3():
    """Half as wide as its target, so with an embedding of its own."""
    sizes = {128: 64, 256: 128}
    shapes = {
        name: [sizes.get(size, size) for size in each.shape] for name, each in EAGLE3.drop("d2t", "t2d").tensors.items()
    }
    shapes |= attention_shapes("midlayer", 128, 128, 64, width=64) | {"embed_tokens.weight": [512, 64]}
    return EAGLE3.set(hidden_size=64, intermediate_size=128, target_hidden_size=128).random(shapes)


RNN = with_markov("rnn", "joint_proj", 96, 192)
FC_NORM = EAGLE3.set(fc_norm=True).random({f"fc_norm.{tap}.weight": [128] for tap in range(3)})
HEAD_NORMS = {f"layers.0.self_attn.{part}_norm.weight": [32] for part in "qk"}
AS_SPECULATORS_TRAINS = {"taps": (1, 4, 6), "theta": 1e6, "norm_before_residual": True, "norm_output": True}
VARIANTS = {
    "eagle1": eagle(EAGLE1, (8,)),
    "eagle1-qkv-biases-and-no-fc-bias": eagle(EAGLE1.drop("fc.bias").random(biases("layers.0", "qkv")), (8,)),
    "eagle3": eagle(EAGLE3),
    "eagle3-fc-norm": eagle(FC_NORM),
    "eagle3-one-tap": eagle(EAGLE3.set(eagle_config={LAYER_IDS: [3]}).random({"fc.weight": [128, 128]}), (4,)),
    "angelslim-taps": eagle(EAGLE3.set(aux_hidden_states_layer_ids=[6, 0, 2]), (7, 1, 3)),
    "eagle3-no-taps": eagle(EAGLE3.set(eagle_config={"use_aux_hidden_state": False}).drop("fc."), (8,)),
    "eagle3-target-head": eagle(EAGLE3.set(draft_vocab_size=None).drop("lm_head", "d2t", "t2d")),
    "eagle3-narrow": eagle(narrow_eagle3()),
    "eagle3-head-size-80": eagle(
        EAGLE3.set(head_dim=80).random(attention_shapes("midlayer", 256, 320, 160)), head_size=80
    ),
    "eagle3-head-size-256": eagle(
        EAGLE3.set(head_dim=256, num_attention_heads=1, num_key_value_heads=1).random(
            attention_shapes("midlayer", 256, 256, 256)
        ),
        head_size=256,
    ),
    "eagle3-window-from-position-limit": eagle(EAGLE3.set(max_position_embeddings=24), window=24),
    "speculators-eagle3-qwen3-layer-and-own-embedding": eagle(
        speculators_layer(model_type="qwen3").random(HEAD_NORMS | {"embed_tokens.weight": [512, 128]}),
        **AS_SPECULATORS_TRAINS,
    ),
    "speculators-eagle3-sliding": eagle(
        speculators_layer(layer_types=["sliding_attention"], sliding_window=12), window=12, **AS_SPECULATORS_TRAINS
    ),
    "dspark-vanilla": block(DSPARK),
    "dspark-gated": block(with_markov("gated", "gate_proj", 32, 160)),
    "dspark-rnn": block(RNN),
    "dspark-confidence-without-token": block(
        DSPARK.set(confidence_head_with_markov=False).random({"confidence_head.proj.weight": [1, 128]})
    ),
    "dspark-confidence-without-markov-head": block(
        DSPARK.set(markov_rank=0).drop("markov_head").random({"confidence_head.proj.weight": [1, 128]})
    ),
    "zlab-default-taps-and-block-size": fill_in(
        ZLAB.set(dflash_config={"mask_token_id": 511}).unset("block_size").random({"fc.weight": [128, 256]}), (2, 6), 16
    ),
    "zlab-head-size-256": fill_in(
        ZLAB.set(head_dim=256, num_attention_heads=5, num_key_value_heads=1)
        .random(attention_shapes("layers.0", 128, 1280, 256) | attention_shapes("layers.1", 128, 1280, 256))
        .random({f"layers.{layer}.self_attn.{part}_norm.weight": [256] for layer in range(2) for part in "qk"}),
        head_size=256,
    ),
    "dflash2": fill_in(DFLASH2, top_k=16),
    "dflash2-other-sizes": fill_in(with_selector(with_convolutions(DFLASH2, 3, 8), 21, 16), top_k=21),
    "dflash2-scaled-and-capped": fill_in(
        DFLASH2.set(output_multiplier=0.5, final_logit_softcapping=9.0), top_k=16, logit_scale=0.5, logit_cap=9
    ),
    "selector-alone-over-few-tokens": fill_in(with_selector(ZLAB, 4), top_k=4),
    "selector-reduced": fill_in(with_reduced_vocabulary(DFLASH2), top_k=16),
    "dspark-convolutions": block(with_convolutions(DSPARK)),
    "speculators-dflash2-defaults": fill_in(
        as_speculators(sliding(with_selector(DFLASH2, rank=256), "sliding", "full"), "dflash2").unset(
            "conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"
        ),
        top_k=16,
        sees=(near_the_anchor, everything),
    ),
    "zlab-biases": fill_in(
        ZLAB.set(attention_bias=True).random(biases("layers.0", "qkvo") | biases("layers.1", "qkvo"))
    ),
    "zlab-scales-and-cap": fill_in(
        ZLAB.set(input_embedding_scale=3.0, output_multiplier=0.5, final_logit_softcapping=4.0),
        embedding_scale=3,
        logit_scale=0.5,
        logit_cap=4,
    ),
    "zlab-causal": fill_in(ZLAB.set(is_causal=True), sees=(causal, causal)),
    "modelopt-causal": fill_in(nested(causal=True), sees=(causal, causal)),
    "modelopt-sliding": fill_in(nested(use_swa=True, swa_window_size=12), sees=(near, near)),
    "modelopt-sliding-and-causal": fill_in(
        nested(use_swa=True, causal=True).set(sliding_window=12), sees=(near_and_causal, near_and_causal)
    ),
    "zlab-nested-window": fill_in(
        sliding(nested(use_swa=True, swa_window_size=12), "sliding", "full").set(sliding_window=99),
        sees=(near_and_causal, everything),
    ),
    "zlab-anchor-first": block(nested(sample_from_anchor=True), (2, 5, 7), size=8),
    "zlab-logit-scale": fill_in(ZLAB.set(logit_scale=0.5), logit_scale=0.5),
    "zlab-taps-by-their-inputs": fill_in(nested(target_layer_ids=None, layer_ids=[3, 1, 6]), (3, 1, 6)),
    "deepspec-fill-in": fill_in(DFLASH.set(dspark_bonus_anchor=True), (2, 4, 7), 7),
    "speculators-causal": fill_in(as_speculators(ZLAB, "dflash", is_causal=True), sees=(causal, causal)),
    "zlab-sliding": fill_in(sliding(ZLAB, "sliding", "full"), sees=(near_and_causal, everything)),
    "zlab-sliding-from-a-layer-on": fill_in(
        sliding(ZLAB).unset("layer_types").set(max_window_layers=1), sees=(everything, near_and_causal)
    ),
    "zlab-sliding-both-ways": fill_in(sliding(ZLAB, "full", "sliding").set(is_causal=False), sees=(everything, near)),
    "zlab-window-shorter-than-the-block": fill_in(
        sliding(ZLAB, "sliding", "full").set(is_causal=False, block_size=16), size=16, sees=(near, everything)
    ),
    "speculators-sliding": fill_in(
        as_speculators(sliding(ZLAB, "sliding", "full"), "dflash"), sees=(near_the_anchor_and_causal, everything)
    ),
    "speculators-sliding-both-ways": fill_in(
        as_speculators(sliding(ZLAB, "sliding", "sliding"), "dflash", sliding_window_non_causal=True),
        sees=(near_the_anchor, near_the_anchor),
    ),
    "speculators-dflash-reduced": fill_in(with_reduced_vocabulary(as_speculators(ZLAB, "dflash"))),
    "speculators-dspark-reduced": block(with_reduced_vocabulary(as_speculators(DSPARK, "dspark"))),
    "speculators-dspark-rnn-fill-in": fill_in(as_speculators(RNN, "dspark", sample_from_anchor=False), (2, 4, 7), 7),
}


def assert_follows(formulas, folder, topk=3, **options):
    """Each node of a branching tree has the children that a chain forced down its path would have."""
    llm, proposals = spied(folder, f"dynamic:4,{topk},12", **options)
    llm.generate([PROMPTS[0], PROMPTS[5]], SamplingParams(temperature=0, max_tokens=7))  # the second fills a page
    # A GPU launches one more round before it learns that a request has ended.
    proposals = [each for each in proposals if each.text[:-7] not in (PROMPTS[0], PROMPTS[5])]
    assert len(proposals) >= 4
    for proposal in proposals[:2] + proposals[-2:]:
        for node, first in enumerate(range(0, len(proposal.tokens), topk)):
            logprobs, confidence = formulas.after(proposal.text, proposal.path_to(proposal.parents[first]))
            actual = pytest.approx(proposal.logprobs[first : first + topk], abs=1e-3)
            assert logprobs.topk(topk).values.tolist() == actual
            assert logprobs[proposal.tokens[first : first + topk]].tolist() == actual
            assert (proposal.confidences and proposal.confidences[node]) == pytest.approx(confidence, abs=1e-3)


@pytest.mark.parametrize(("saved", "formulas"), named(VARIANTS))
def test_every_node_of_a_tree_follows_the_formulas(saved, formulas, tmp_path):
    assert_follows(formulas, saved.write(tmp_path))


def test_norms_of_taps_load_under_their_old_names(tmp_path):
    saved, formulas = eagle(FC_NORM.unset("fc_norm").set(use_aux_norm=True))
    for tap, level in enumerate(["low", "mid", "high"]):
        saved = saved.rename(f"fc_norm.{tap}", f"aux_norm_{level}")
    assert_follows(formulas, saved.write(tmp_path))


def test_codebooks_load_as_embeddings_too(tmp_path):
    saved, formulas = fill_in(DFLASH2, top_k=16)
    assert_follows(formulas, saved.rename("codebook", "codebook.weight").write(tmp_path))


def test_a_selector_gives_no_more_children_than_it_keeps(tmp_path):
    llm, proposals = spied(with_selector(ZLAB, 2).write(tmp_path), "dynamic:1,5,6")
    llm.generate(PROMPTS[:1], SamplingParams(temperature=0, max_tokens=2))
    assert [token >= 0 for token in proposals[0].tokens] == [True, True, False, False, False]


def test_an_override_rotates_whole_heads(tmp_path):
    saved, formulas = fill_in(ZLAB.set(**HYBRID_KEYS))
    assert_follows(formulas, saved.write(tmp_path), draft_config_overrides={"partial_rotary_factor": 1})


@pytest.mark.parametrize(("saved", "formulas"), [eagle(EAGLE3, window=12), block(DSPARK, sees=(near, near))])
def test_draft_window_hides_older_tokens(saved, formulas, tmp_path):
    assert_follows(formulas, saved.write(tmp_path), draft_window=12)


def with_offset(index, offset):
    return EAGLE3.put({"d2t": EAGLE3.tensors["d2t"].index_fill(0, torch.tensor(index), offset)})


REFUSED = {
    "missing-tensor": (EAGLE3.drop("midlayer.hidden_norm"), "lacks the tensor midlayer.hidden_norm.weight"),
    "missing-head": (EAGLE3.drop("lm_head"), "lacks the tensor lm_head.weight"),
    "missing-map": (EAGLE3.drop("d2t"), "lacks the tensor d2t"),
    "missing-markov-head": (DSPARK.drop("markov_head"), "lacks the tensor markov_head"),
    "unused-norm": (SPECULATORS.set(norm_before_fc=False), "not account for: input_norm.weight"),
    "unused-eagle1-norm": (EAGLE1.random({"norm.weight": [128]}), "not account for: norm.weight"),
    "unused-markov-head": (RNN.set(markov_head_type="vanilla"), "not account for: markov_head.joint_proj"),
    "map-out-of-range": (with_offset(287, 512).drop("t2d"), "vocabulary map .* d2t"),
    "map-with-a-duplicate": (with_offset(0, 1 + EAGLE3.tensors["d2t"][1]).drop("t2d"), "vocabulary map .* d2t"),
    "map-unlike-its-mask": (EAGLE3.put({"d2t": torch.zeros(288, dtype=torch.int64)}), "vocabulary map .* d2t"),
    "unused-convolution": (DFLASH2.unset("conv_kernel_size", "conv_group_size"), "not account for: .*_conv"),
    "unused-selector": (DFLASH2.unset("selector_rank", "selector_top_k"), "not account for: candidate_selector"),
    "half-a-selector": (DFLASH2.unset("selector_top_k"), "selector_top_k must be"),
    "uneven-groups": (DFLASH2.set(conv_group_size=48), "conv_group_size must be a divisor"),
    "selector-and-markov-head": (with_selector(DSPARK), "Markov or confidence head, selector_rank"),
    "selector-on-eagle3": (EAGLE3.set(selector_rank=8), "sets selector_rank"),
    "partial-rope-on-dflash": (ZLAB.set(**HYBRID_KEYS), "partial_rotary_factor to 0.25"),
    "partial-rope-on-eagle3": (EAGLE3.set(partial_rotary_factor=0.25), "partial_rotary_factor to 0.25"),
    "rope-by-layer-type": (ZLAB.set(rope_parameters={"full_attention": {"rope_theta": 5}}), "every type of layer"),
    "unknown-dspark-switch": (DSPARK.set(dspark_config={"new_trick": 2}), "sets new_trick to 2"),
    "peagle": (as_speculators(ZLAB, "peagle"), "peagle is not supported"),
    "domino": (ZLAB.set(dflash_config={"projector_type": "domino"}), "'domino' is not supported"),
    "deepseek-v4": (DSPARK.set(architectures=["DSparkDraftModel"]), "DeepSeek-V4"),
    "gemma4-dspark": (DSPARK.set(architectures=["Gemma4DSparkModel"]), "Gemma4DSparkModel is not supported"),
    "gemma4-eagle3": (EAGLE3.set(architectures=["Gemma4Eagle3Model"]), "Gemma4Eagle3Model is not supported"),
    "unknown-markov-head": (DSPARK.set(markov_head_type="lstm"), "markov_head_type.*lstm"),
    "interleaved-rope": (ZLAB.set(is_neox_style=False), "sets is_neox_style to False"),
    "scaled-values": (nested(attention_value_scale=0.6), "sets attention_value_scale to 0.6"),
    "unknown-block-switch": (nested(new_trick=False), "sets new_trick to False"),
    "unknown-eagle-switch": (EAGLE3.set(eagle_config={"new_trick": 2}), "sets new_trick to 2"),
    "eagle3-switch-on-a-block": (ZLAB.set(norm_output=True), "sets norm_output"),
    "eagle3-switch-on-eagle1": (EAGLE1.set(norm_before_residual=True), "sets norm_before_residual"),
    "block-switch-on-eagle3": (EAGLE3.set(logit_scale=0.5), "sets logit_scale"),
    "taps-on-eagle1": (EAGLE1.set(target_layer_ids=[3]), "sets target_layer_ids"),
    "scaled-markov-head": (DSPARK.set(logit_scale=0.5), "logit_scale must be 1"),
    "unknown-layer-type": (ZLAB.set(layer_types=["linear_attention"] * 2), "layer type.*linear_attention"),
    "sliding-without-a-window": (nested(use_swa=True).set(sliding_window=None), "sliding_window must be"),
    "taps-that-disagree": (
        EAGLE3.set(eagle_config={LAYER_IDS: [2, 4, 5]}, **{LAYER_IDS: [2, 4, 5]}),
        f"eagle_config.{LAYER_IDS} and {LAYER_IDS} disagree",
    ),
    "causality-that-disagrees": (nested(causal=True).set(is_causal=False), "is_causal and causal disagree"),
    "eagle1-layers": (EAGLE1.set(num_hidden_layers=2), "several layers"),
    "eagle3-layers": (speculators_layer(num_hidden_layers=2), "several layers"),
    "other-vocabulary": (EAGLE3.set(vocab_size=32000), "another model, with a vocabulary size of 32000"),
    "other-width": (EAGLE1.set(hidden_size=256), "another model, with a hidden size of 256"),
    "other-depth": (ZLAB.set(num_target_layers=36), "another model, with a layer count of 36"),
    "other-taps": (SPECULATORS.set(**{LAYER_IDS: [2, 18, 33]}), r"another model, with the layers \[2, 18, 33\]"),
}


@pytest.mark.parametrize(("saved", "message"), named(REFUSED))
def test_a_checkpoint_that_we_cannot_run_is_refused_by_name(saved, message, tmp_path):
    with pytest.raises(TreedraftError, match=message):
        spied(saved.write(tmp_path), "chain:2")


def test_an_override_of_none_sets_a_refused_key_aside(tmp_path):
    saved, formulas = eagle(EAGLE3.set(eagle_config={"new_trick": 2, LAYER_IDS: [0, 1, 2]}, **{LAYER_IDS: [2, 4, 5]}))
    overrides = {"new_trick": None, f"eagle_config.{LAYER_IDS}": None}
    assert_follows(formulas, saved.write(tmp_path), draft_config_overrides=overrides)


def test_a_mask_embedding_in_a_file_of_its_own_is_refused(tmp_path):
    torch.save(torch.ones(128), ZLAB.write(tmp_path) / "mask_embedding.pt")
    with pytest.raises(TreedraftError, match=r"mask_embedding\.pt, which is not supported"):
        spied(tmp_path, "chain:2")


def test_a_pickled_object_is_refused(tmp_path):
    folder = EAGLE1.put({"extra": fractions.Fraction(1, 2)}).write(tmp_path, "pytorch_model.bin")
    with pytest.raises(TreedraftError, match=r"pytorch_model\.bin holds more than tensors"):
        spied(folder, "chain:2")


@pytest.mark.parametrize("name", ["dflash-zlab", "dspark-deepspec"])
def test_a_tree_deeper_than_the_block_is_refused(name):
    with pytest.raises(TreedraftError, match="depth 8, and the drafter's block holds 7"):
        make_llm(draft=DATA / name, tree="chain:8")


@pytest.mark.parametrize("draft", ["none", "ngram"])
@pytest.mark.parametrize(("option", "value"), [("draft_window", 64), ("draft_config_overrides", {"rope_theta": 1e4})])
def test_options_of_neural_drafters_are_refused_without_one(draft, option, value):
    with pytest.raises(TreedraftError, match=f"{option} needs a neural drafter"):
        make_llm(draft=draft, **{option: value})


@pytest.mark.parametrize(
    "name",
    ["eagle1", "eagle3", "eagle3-speculators", "eagle3-deepspec", "dflash-zlab", "dspark-deepspec", "llama-small"],
)
def test_random_weights_need_only_a_config(name, tmp_path):
    folder = Saved(Saved.read(name).config, {}).write(tmp_path)
    llm = make_llm(draft=folder, tree="dynamic:3,2,6", load_format="dummy", cuda_graphs=False)
    params = [SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, speculate=each) for each in (True, False)]
    drafted, plain = llm.generate([PROMPTS[0]] * 2, params)
    assert drafted.speculation.drafted > 0
    assert drafted.token_ids == plain.token_ids
