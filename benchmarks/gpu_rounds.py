"""The time of a speculative round beside a plain step: one request, a 1,024-token prompt, random weights.

Random drafters are hardly ever accepted, so this measures what a round costs and says nothing of what it gains.
"""

import argparse
import statistics
import time

import torch

from treedraft import LLM, SamplingParams
from treedraft.bench.shapes import folder, random_prompt

CASES = [
    ("llama-8b", "none", "auto"),
    ("llama-8b", "llama-8b-eagle3", "dynamic:6,8,32"),
    ("qwen-8b", "none", "auto"),
    ("qwen-8b", "qwen-8b-dspark", "dynamic:7,8,32"),
]
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.5, "repetition_penalty": 1.1, "seed": 0}


def round_seconds(llm, settings):
    """The median over three runs of 128 tokens, less the time of their prefill."""

    def run(max_tokens):
        start = time.perf_counter()
        [completion] = llm.generate([random_prompt(1024)], SamplingParams(max_tokens=max_tokens, **settings))
        torch.cuda.synchronize()
        return time.perf_counter() - start, len(completion.speculation.accepted_per_round)

    run(8)
    prefill = min(run(1)[0] for _ in range(3))
    return statistics.median((seconds - prefill) / rounds for seconds, rounds in (run(128) for _ in range(3)))


def print_profile(llm):
    llm.generate([random_prompt(1024)], SamplingParams(max_tokens=1))
    stream = SamplingParams(max_tokens=101, **SAMPLED)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        llm.generate([random_prompt(1024)], stream)
    for kernel in sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)[:10]:
        print(f"    {kernel.device_time_total / 100:8.1f} us a round, {kernel.count / 100:6.1f} x {kernel.key[:70]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16, random weights")
    plain = {}
    for model, draft, tree in CASES:
        drafter = draft if draft == "none" else folder(draft)
        with LLM(folder(model), draft=drafter, tree=tree, load_format="dummy", max_requests=1) as llm:
            greedy, sampled = round_seconds(llm, {"temperature": 0}), round_seconds(llm, SAMPLED)
            plain.setdefault(model, greedy)
            print(
                f"{model}, draft {draft}, tree {tree}: {greedy * 1e3:.3f} ms a round, {1 / greedy:.1f} a second, "
                f"{greedy / plain[model]:.3f} plain steps; with top-p and penalties {sampled / greedy:.3f} of that",
                flush=True,
            )
            if arguments.profile:
                print_profile(llm)


if __name__ == "__main__":
    main()
