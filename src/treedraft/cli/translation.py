"""What the flags of SGLang, vLLM and TensorRT-LLM mean here. docs/migration.md lists the same tables."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from treedraft import checks
from treedraft.drafters.shape import parse_tree
from treedraft.errors import TreedraftError

SPEC = "--speculative-config"  # each of its keys counts as a flag, in vLLM's dotted spelling


def _table(rows: dict[str, str]) -> dict[str, str]:
    return {flag: meaning for flags, meaning in rows.items() for flag in flags.split()}


# To one of our flags, or to a name without dashes, which `Line` resolves once it has seen every flag.
RENAMED = _table(
    {
        "--model --model-path": "MODEL",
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
"""
IDLE_VALUES = f"""
    --attention-backend --sampling-backend --grammar-backend --guided-decoding-backend --cuda-graph-max-bs
    --cuda-graph-bs --torch-compile-max-bs --compilation-config --page-size --block-size --swap-space --log-level
    --uvicorn-log-level --speculative-attention-mode --speculative-draft-attention-backend
    {SPEC}.prompt_lookup_min {SPEC}.prompt_lookup_max {SPEC}.draft_sample_method {SPEC}.enable_adaptive_verification
    {SPEC}.attention_backend {SPEC}.parallel_drafting {SPEC}.max_model_len
"""
IDLE = {*IDLE_SWITCHES.split(), *IDLE_VALUES.split()}

# What we lack, and the values that do not ask for it.
LACKING = {
    flag: (feature, harmless.split())
    for flags, feature, harmless in [
        ("--pp-size --pipeline-parallel-size -pp", "pipeline parallelism", "1"),
        ("--dp-size --data-parallel-size -dp --enable-dp-attention", "data parallelism", "1"),
        ("--ep-size --expert-parallel-size --enable-expert-parallel", "expert parallelism", "1"),
        ("--nnodes", "starting several machines without torchrun", "1"),
        (
            f"--quantization -q --speculative-draft-model-quantization {SPEC}.quantization",
            "quantising while loading (an FP8 checkpoint needs no flag)",
            "none",
        ),
        ("--kv-cache-dtype", "a separate type for the KV cache", "auto"),
        ("--cpu-offload-gb", "offloading", "0"),
        ("--enable-lora --lora-paths --lora-modules", "LoRA", ""),
        (f"--revision --speculative-draft-model-revision {SPEC}.revision", "choosing a revision", "main"),
        ("--tokenizer --tokenizer-path --tokenizer-mode", "a tokenizer other than the model's", "auto"),
        ("--generation-config --override-generation-config", "replacing the model's sampling defaults", "auto"),
        ("--seed --random-seed", "a seed for the whole server", ""),
        ("--config", "reading flags from a file", ""),
        ("--speculative-token-map", "a separate map of draft tokens", ""),
        (f"{SPEC}.rejection_sample_method", "vLLM's lossy acceptance", "standard block"),
    ]
    for flag in flags.split()
}

# Their names for the values of our flags.
VALUES = {
    "--dtype": _table({"half fp16": "float16", "bf16": "bfloat16", "float fp32": "float32"}),
    "--load-format": _table({"safetensors pt": "auto"}),
    "--tool-call-parser": _table({"qwen qwen25": "hermes", "llama3_json": "llama3"}),
    "--reasoning-parser": _table({"qwen3 qwen3-thinking deepseek-r1 deepseek_r1 deepseek-v3 deepseek_v3": "think"}),
}

# What a method drafts with when no drafter is named. A named drafter's kind is detected from its files.
METHODS = _table(
    {
        "ngram ngram_gpu": "ngram",
        "none": "none",
        "eagle nextn mtp deepseek_mtp": "mtp",
        "eagle3 standalone draft_model dflash dspark": "",
    }
)

_SWITCHES = {*IDLE_SWITCHES.split(), "--enable-dp-attention", "--enable-expert-parallel", "--enable-lora"}
_SWITCHES |= {flag for flag, ours in RENAMED.items() if ours.endswith(("prefix-cache", "cuda-graphs"))}
TAKES_VALUE = {flag: flag not in _SWITCHES for flag in (*RENAMED, *IDLE, *LACKING) if "." not in flag}

_MAPPINGS = (SPEC, "--config-overrides", "--draft-config-overrides")
_SIZES = ("--max-model-len", "--max-batch-tokens")
_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class Given(NamedTuple):
    flag: str  # spelled in full, with any dotted keys
    value: Any  # text; what JSON held; or True for a switch


class Line:
    """A launch line in our own flags, and notes on what did not carry over as it was."""

    def __init__(self, flags: Iterable[Given]) -> None:
        self.notes: list[str] = []
        self._settings: dict[str, Given] = {}  # by our name; each remembers the flag that set it
        self._drafts: list[str] = []
        self._idle: list[str] = []
        for given in flags:
            self._add(given)
        self._resolve_memory()
        self._resolve_draft_ranks()
        self._resolve_ceilings(self._resolve_drafter())
        if self._idle:
            self.notes.append(f"Nothing to do here for {', '.join(dict.fromkeys(self._idle))}.")

    def words(self, *, hide_key: bool = False) -> list[str]:
        words = [f"--draft={name}" for name in self._drafts]
        for name, (_, value) in self._settings.items():
            if name == "MODEL":
                words.insert(0, value)
            elif isinstance(value, bool):
                words.append(name if value else f"--no-{name[2:]}")
            else:
                words.append(f"{name}={'HIDDEN' if hide_key and name == '--api-key' else _text(value)}")
        return words

    def _add(self, given: Given) -> None:
        flag, value = given
        head, *keys = flag.split(".")
        name, *path = (RENAMED.get(flag) or ".".join([RENAMED.get(head, head), *keys])).split(".")
        if flag in IDLE or head in IDLE:
            self._idle.append(flag)
        elif flag in LACKING:
            feature, harmless = LACKING[flag]
            if _text(value).lower() not in harmless:
                raise _unsupported(given, feature)
            self._idle.append(flag)
        elif name == SPEC:
            for each in _keys_of(given, path):
                self._add(each)
        elif name in _MAPPINGS:
            value = _parsed(value) if path and not value.startswith("{") else _mapping(given)
            for key in reversed(path):
                value = {key: value}
            self._set(name, Given(flag, value))
        elif path:
            raise TreedraftError(f"{head} takes no dotted keys, as in {flag}.")
        elif name == "--draft":
            self._drafts.append(value)
        elif name.startswith("--no-"):
            self._set(f"--{name[5:]}", Given(flag, False))
        elif name in _SIZES and value in ("-1", "auto"):  # our defaults already fit the cache
            self._idle.append(f"{flag} {value}")
        elif name in _SIZES and (size := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value)):
            self._set(name, Given(flag, int(float(size[1]) * _UNITS[size[2]])))
        else:
            self._set(name, Given(flag, VALUES[name].get(value, value) if name in VALUES else value))

    def _set(self, name: str, given: Given) -> None:
        earlier = self._settings.get(name, given)
        try:
            self._settings[name] = Given(earlier.flag, _merged(earlier.value, given.value))
        except ValueError:
            raise _contradiction(earlier.flag, given.flag) from None

    def _take(self, name: str) -> Given | None:
        given = self._settings.pop(name, None)
        return given and Given(given.flag, checks.integer(given.flag, _parsed(given.value), 1))

    def _resolve_memory(self) -> None:
        if prefill := self._take("prefill"):  # SGLang obeys both this and its chunk size
            chunk = self._take("--max-batch-tokens") or prefill
            self._settings["--max-batch-tokens"] = min(chunk, prefill, key=lambda given: given.value)
        share, tokens = self._settings.get("--memory-fraction"), self._settings.get("--kv-cache-tokens")
        if share and share.flag in RENAMED and tokens and tokens.flag in RENAMED:
            del self._settings["--memory-fraction"]
            self.notes.append(f"{tokens.flag} sizes the cache, so {share.flag} is not used.")
        elif share and share.flag in RENAMED:
            self.notes.append(f"{share.flag} is a share of the memory free at start here, and includes scratch.")

    def _resolve_draft_ranks(self) -> None:
        """vLLM allows 1 or the target's number, which changes only the speed."""
        if given := self._take("draft ranks"):
            target = self._settings.get("--tensor-parallel")
            count = _parsed(target.value) if target else 1
            if given.value not in (1, count):
                raise _unsupported(given, "a drafter on other ranks than the target's")
            if given.value == count:
                self._idle.append(given.flag)
            else:
                self.notes.append(f"The drafter is spread over the target's ranks, so {given.flag} is not used.")

    def _resolve_drafter(self) -> str:
        """Returns the method, if the line names one."""
        method, drafter = self._settings.pop("method", None), self._settings.pop("drafter", None)
        if drafter:
            if not isinstance(drafter.value, str):
                checks.refuse(drafter.flag, drafter.value, "a hub name or a folder")
            name = "ngram" if drafter.value == "[ngram]" else drafter.value
            if self._drafts and name not in self._drafts:
                raise _contradiction("--draft", drafter.flag)
            self._drafts = self._drafts or [name]
        if method is None:
            return ""
        kind = _text(method.value).lower()
        if kind not in METHODS:
            raise TreedraftError(f"{method.flag} {method.value} is not supported. Use one of {', '.join(METHODS)}.")
        alone = METHODS[kind]
        if self._drafts:
            is_neural = bool(set(self._drafts) - {"ngram", "none"})
            if not (alone in self._drafts if alone in ("ngram", "none") else is_neural):
                raise _contradiction(method.flag, drafter.flag if drafter else "--draft")
        elif alone:
            self._drafts = [alone]
        else:
            raise TreedraftError(f"{method.flag} {method.value} needs a draft model. Name one with --draft.")
        return kind

    def _resolve_ceilings(self, method: str) -> None:
        steps, topk, nodes, drafts = map(self._take, ("steps", "topk", "nodes", "drafts"))
        if method in ("dflash", "dspark"):  # one pass drafts the block, and SGLang overrides both
            self._idle += [given.flag for given in (steps, topk) if given]
            steps = topk = None
        if steps and topk and topk.value == 1 and METHODS.get(method) != "ngram":
            if nodes and nodes.value != steps.value + 1:
                self.notes.append(f"With top-k 1, {nodes.flag} is {steps.flag} + 1, as in SGLang.")
            nodes = Given(steps.flag, steps.value + 1)
        ceilings = [
            ("--max-draft-depth", steps),
            ("--max-draft-depth", drafts),
            ("--max-draft-topk", topk),
            ("--max-verify-len", nodes),
            ("--max-verify-len", drafts and Given(drafts.flag, drafts.value + 1)),  # they leave out the root
        ]
        tree = self._settings.get("--tree")
        shape = parse_tree(tree.value) if tree else None
        for name, given in ceilings:
            if given and tree and shape:  # nothing is planned, so the shape has only to fit
                sizes = {"--max-draft-depth": shape.depth, "--max-draft-topk": shape.topk}
                if sizes.get(name, shape.nodes) > given.value:
                    raise _contradiction(tree.flag, given.flag)
                self._idle.append(given.flag)
            elif given:
                self._set(name, given)
        if not shape and any(given for _, given in ceilings):
            self.notes.append("Draft depth and size are ceilings: the planner chooses below them. --tree pins a shape.")


def _keys_of(given: Given, path: list[str]) -> Iterator[Given]:
    for key, value in ({".".join(path): given.value} if path else _mapping(given)).items():
        flag = f"{SPEC}.{key.replace('-', '_')}"
        if value is None:
            continue
        if flag not in RENAMED and flag not in IDLE and flag not in LACKING:
            raise TreedraftError(f"{flag} is not supported.")
        yield Given(flag, value)


def _mapping(given: Given) -> dict[str, Any]:
    mapping = _parsed(given.value)
    if not isinstance(mapping, dict):
        raise TreedraftError(
            f"{given.flag} is not a JSON object. Put keys in double quotes, and the whole in single quotes."
        )
    return mapping


def _merged(old: Any, new: Any) -> Any:
    """Raises `ValueError` where the two disagree."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key, value), value) for key, value in new.items()}
    if old is not new and _parsed(old) != _parsed(new):
        raise ValueError
    return old


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _unsupported(given: Given, feature: str) -> TreedraftError:
    asked = given.flag if given.value is True else f"{given.flag} {_text(given.value)}"
    return TreedraftError(f"{asked} cannot be used: {feature} is not supported.")


def _contradiction(first: str, second: str) -> TreedraftError:
    if first == second:
        return TreedraftError(f"{first} is given twice, with different values. Keep one.")
    return TreedraftError(f"{first} and {second} contradict each other. Keep one.")
