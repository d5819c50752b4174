"""Qwen3.5-0.8B's shape on a CPU, beside a Llama of its size: random weights, one request after 1,024 tokens."""

import statistics
from dataclasses import replace

import torch
from common import command_line, folder, random_prompt, sized

from treedraft import LLM, SamplingParams
from treedraft.bench import machine
from treedraft.bench.engines import Engines, Task
from treedraft.bench.figures import Phases

SIZES = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "vocab_size": 248320}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2, "tie_word_embeddings": True}
MODELS = {
    "qwen3.5-27b": {"linear_num_value_heads": 16},
    "llama-8b": {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
}


def measure(engines, bandwidth):
    """A plain step's seconds and its multiple of the floor; a round of 8 nodes, all accepted, in plain steps."""
    task = Task(random_prompt(sized(1024, 8)), SamplingParams(max_tokens=sized(49, 9), seed=0, ignore_eos=True))
    plain = engines.run(engines.plain, [task])
    tokens = plain.completions[0].token_ids
    chains = engines.run(engines.speculative, [task._replace(params=replace(task.params, prediction=tokens))])
    assert chains.completions[0].token_ids == tokens, "speculation changed the output"
    step, floor = Phases.of([plain]).round_seconds, machine.bytes_per_round(engines.plain, [plain]) / bandwidth
    full = [trace.timing.verify_seconds for trace in chains.rounds if trace.timing.num_rows >= sized(8, 1)]
    return step, step / floor, statistics.mean(full) / step


def main():
    command_line(__doc__).parse_args()
    options = {"load_format": "dummy", "device": "cpu", "draft": "none", "tree": "chain:7", "max_requests": 1}
    llms = {
        shape: LLM(folder(shape), config_overrides=sized(SIZES | more, None), **options)
        for shape, more in MODELS.items()
    }
    engines, bandwidth = list(map(Engines, llms.values())), machine.read_bandwidth(torch.device("cpu"))
    runs = [[measure(each, bandwidth) for each in engines] for _ in range(sized(3, 1))]
    for name, each in zip(("Qwen3.5", "Llama"), zip(*runs, strict=True), strict=True):
        step, floors, steps = map(statistics.median, zip(*each, strict=True))
        print(
            f"{name}: a plain step takes {step * 1e3:.1f} ms, {floors:.2f} times the floor; 8 nodes {steps:.2f} steps"
        )


if __name__ == "__main__":
    main()
