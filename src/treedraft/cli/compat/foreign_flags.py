"""What the flags of SGLang, vLLM and TensorRT-LLM mean here. docs/migration.md lists the same tables."""

from treedraft.text.tool_formats.registry import FORMATS

SPEC = "--speculative-config"  # each of its keys counts as a flag, in vLLM's dotted spelling
CONFIG = "--config"


def _table(rows: dict[str, str]) -> dict[str, str]:
    return {flag: meaning for flags, meaning in rows.items() for flag in flags.split()}


# To one of our flags, or to a name without dashes, which `translation.Line` resolves once it has seen every flag.
RENAMED = _table(
    {
        "--model --model-path": "MODEL",
        "--tokenizer-path": "--tokenizer",
        "-q": "--quantization",
        "--random-seed": "--seed",
        "--allowed-origins": "--allowed-origin",
        "--mem-fraction-static --gpu-memory-utilization": "--memory-fraction",
        "--max-total-tokens": "--kv-cache-tokens",
        "--context-length": "--max-model-len",
        "--max-running-requests --max-num-seqs": "--max-requests",
        "--max-num-batched-tokens --chunked-prefill-size": "--max-batch-tokens",
        "--max-prefill-tokens": "prefill",
        "--tp --tp-size --tensor-parallel-size -tp": "--tensor-parallel",
        f"{SPEC}.draft_tensor_parallel_size": "draft ranks",
        "--enable-prefix-caching": "--prefix-cache",
        "--disable-radix-cache --no-enable-prefix-caching": "--no-prefix-cache",
        "--disable-cuda-graph --enforce-eager": "--no-cuda-graphs",
        "--json-model-override-args --hf-overrides": "--config-overrides",
        "--rope-scaling": "--config-overrides.rope_scaling",
        "--rope-theta": "--config-overrides.rope_theta",
        f"{SPEC} -sc": SPEC,
        f"--speculative-algorithm --spec-method {SPEC}.method": "method",
        "--speculative-draft-model-path --speculative-draft-model --speculative-draft": "drafter",
        f"--speculative-model --spec-model {SPEC}.model": "drafter",
        "--speculative-num-steps": "steps",
        f"{SPEC}.suffix_decoding_max_cached_requests": "remembered",
        f"{SPEC}.suffix_decoding_corpus_tokens": "--suffix-cache-tokens",
        "--speculative-eagle-topk": "topk",
        "--speculative-num-draft-tokens --speculative-dflash-block-size": "nodes",
        f"--num-speculative-tokens --spec-tokens {SPEC}.num_speculative_tokens": "drafts",
        "--speculative-dspark-block-size": "drafts",
        "--speculative-accept-threshold-single": "--accept-threshold-single",
        "--speculative-accept-threshold-acc": "--accept-threshold-acc",
        "--speculative-draft-window-size": "--draft-window",
        "--eagle-choices": "--tree",
    }
)

# These cannot change a reply: they tune what is planned or fixed here, or turn on what is always on.
IDLE_SWITCHES = """
    --trust-remote-code --enable-auto-tool-choice --enable-reasoning --enable-chunked-prefill --enable-metrics
    --enable-cache-report --enable-prompt-tokens-details --enable-deterministic-inference --enable-torch-compile
    --no-enforce-eager --async-scheduling --disable-overlap-schedule --disable-custom-all-reduce
    --disable-log-requests --disable-log-stats --skip-server-warmup --speculative-adaptive
    --enable-log-requests --no-enable-log-requests --disable-uvicorn-access-log --no-enable-chunked-prefill
    --no-async-scheduling --disable-cascade-attn --enable-flashinfer-autotune --no-enable-flashinfer-autotune
    --enable-flashinfer-allreduce-fusion --language-model-only --disable-chunked-mm-input
"""
IDLE_VALUES = f"""
    --attention-backend --sampling-backend --grammar-backend --guided-decoding-backend --cuda-graph-max-bs
    --cuda-graph-bs --torch-compile-max-bs --compilation-config -cc --page-size --block-size --swap-space --log-level
    --uvicorn-log-level --speculative-attention-mode --speculative-draft-attention-backend
    {SPEC}.prompt_lookup_min {SPEC}.prompt_lookup_max {SPEC}.draft_sample_method {SPEC}.enable_adaptive_verification
    {SPEC}.suffix_decoding_max_tree_depth {SPEC}.suffix_decoding_max_spec_factor {SPEC}.suffix_decoding_min_token_prob
    {SPEC}.attention_backend {SPEC}.parallel_drafting {SPEC}.max_model_len {SPEC}.moe_backend {SPEC}.enforce_eager
    --moe-backend --moe-runner-backend --linear-backend --mamba-backend --attention-config --kernel-config
    --max-cudagraph-capture-size --cudagraph-capture-sizes --mamba-cache-mode --mamba-scheduler-strategy
    --watchdog-timeout --model-loader-extra-config --api-server-count --stream-interval
    --limit-mm-per-prompt --mm-processor-cache-gb --mm-processor-cache-type --mm-encoder-attn-backend
    --mm-processor-kwargs
"""
# These only place another engine's work among its GPUs.
_LAYOUT_SWITCHES = "--enable-expert-parallel --enable-eplb --enable-dp-attention --enable-dp-lm-head"
_LAYOUT_VALUES = """
    --ep --ep-size --expert-parallel-size --decode-context-parallel-size -dcp --distributed-executor-backend
    --all2all-backend --moe-a2a-backend --moe-dense-tp-size --mm-encoder-tp-mode
"""
LAYOUT = {*_LAYOUT_SWITCHES.split(), *_LAYOUT_VALUES.split()}
SLEEP = {"--enable-sleep-mode", "--enable-memory-saver"}  # not --admin-routes, which opens more than they ask for
IDLE = {*IDLE_SWITCHES.split(), *IDLE_VALUES.split(), *LAYOUT, *SLEEP}

# What we lack, and the values that do not ask for it.
LACKING = {
    flag: (feature, harmless.split())
    for flags, feature, harmless in [
        ("--pp-size --pipeline-parallel-size -pp", "pipeline parallelism", "1"),
        ("--dp-size --data-parallel-size -dp --data-parallel-size-local", "data parallelism", "1"),
        ("--nnodes", "starting several machines without torchrun", "1"),
        ("--node-rank", "starting several machines without torchrun", "0"),
        (
            f"--speculative-draft-model-quantization {SPEC}.quantization",
            "choosing a drafter's rounding",
            "none unquant",
        ),
        ("--tool-server", "running tools in the server", ""),
        ("--cpu-offload-gb", "offloading", "0"),
        (
            "--enable-lora --lora-paths --lora-modules",
            "choosing an adapter for each request (--lora merges one into the model)",
            "",
        ),
        (f"--speculative-draft-model-revision {SPEC}.revision", "choosing a drafter's revision", "main"),
        ("--tokenizer-mode", "another kind of tokenizer", "auto"),
        ("--override-generation-config", "changing single sampling defaults", "auto"),
        ("--speculative-token-map", "a separate map of draft tokens", ""),
        (f"{SPEC}.rejection_sample_method", "vLLM's lossy acceptance", "standard block"),
    ]
    for flag in flags.split()
}
ADVICE = {
    "pipeline parallelism": "Give --tp all of the GPUs.",
    "data parallelism": "Start that many replicas behind a router: see docs/scaling.md#replicas.",
    "starting several machines without torchrun": "See docs/scaling.md#several-machines.",
    "changing single sampling defaults": "Give --generation-config a folder with a generation_config.json.",
}

# With the value `mistral`, these choose Mistral's own copy of a model over the usual files in the same repository.
MISTRAL_FILES = "--tokenizer-mode", "--config-format", "--load-format"

# Their names for the values of our flags.
VALUES = {
    "--dtype": _table({"half fp16": "float16", "bf16": "bfloat16", "float fp32": "float32"}),
    "--load-format": _table({"safetensors pt gguf fastsafetensors runai_streamer": "auto"}),
    "--quantization": {"int8_per_channel_weight_only": "int8"},
    "--tool-call-parser": {alias: name for name, each in FORMATS.items() for alias in each.aliases},
    "--reasoning-parser": _table(
        {
            "qwen3 qwen3-thinking deepseek-r1 deepseek_r1 deepseek-v3 deepseek_v3 kimi_k2": "think",
            "openai_gptoss gpt-oss": "harmony",
            "muse": "muse_glimmer",
        }
    ),
}

# What a method drafts with when no drafter is named. A named drafter's kind is detected from its files.
METHODS = _table(
    {
        "ngram ngram_gpu": "ngram",
        "suffix": "suffix",
        "none": "none",
        "eagle nextn mtp deepseek_mtp qwen3_5_mtp qwen3_next_mtp": "mtp",
        "eagle3 standalone draft_model dflash dspark": "",
    }
)

_SWITCHES = {*IDLE_SWITCHES.split(), *_LAYOUT_SWITCHES.split(), *SLEEP, "--enable-lora"}
_SWITCHES |= {flag for flag, ours in RENAMED.items() if ours.endswith(("prefix-cache", "cuda-graphs"))}
TAKES_VALUE = {flag: flag not in _SWITCHES for flag in (*RENAMED, *IDLE, *LACKING, CONFIG) if "." not in flag}
TAKES_VALUE["--config-format"] = True
