"""SmolLM2-1.7B with the 135M as draft, beside transformers' assisted generation. Greedy, float32 arithmetic."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import DRAFT, EASY, EDITS, HARD, TARGET, conversations, greedy, start, tokens_per_round

PROMPTS = {"code": EASY[0], "arithmetic": EASY[4], "prose": HARD[0], "code edit": EDITS[0]}
NUM_TOKENS = 64


class Clock:
    """A transformers streamer that notes when each batch of tokens arrives; the first is the prompt."""

    def __init__(self):
        self.arrivals = []

    def put(self, tokens):
        self.arrivals.append((time.perf_counter(), tokens.numel()))

    def end(self):
        pass


def run_transformers():
    tokenizer = AutoTokenizer.from_pretrained(TARGET)
    target, draft = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (TARGET, DRAFT))
    results = {}
    for kind, prompt in {"warm-up": "Hi", **PROMPTS}.items():
        inputs = tokenizer.apply_chat_template(
            conversations([prompt])[0], add_generation_prompt=True, return_tensors="pt"
        )
        clock, limit = Clock(), NUM_TOKENS if kind in PROMPTS else 4
        output = target.generate(**inputs, assistant_model=draft, do_sample=False, max_new_tokens=limit, streamer=clock)
        if kind in PROMPTS:
            _, (first, _), *later = clock.arrivals
            rate = sum(count for _, count in later) / (later[-1][0] - first)
            results[kind] = rate, output[0, inputs["input_ids"].shape[1] :].tolist()
    return results


def run_ours(llm, prompt, speculate):
    with llm.stream(conversations([prompt])[0], greedy(NUM_TOKENS, speculate=speculate)) as stream:
        next(stream)
        first = time.perf_counter()
        list(stream)
        return (len(stream.completion.token_ids) - 1) / (time.perf_counter() - first), stream.completion


def main():
    theirs = run_transformers()
    print(f"{torch.get_num_threads()} threads; decoding tokens a second, {NUM_TOKENS} tokens")
    with start(draft=DRAFT) as llm:
        llm.chat(conversations([HARD[1]]), greedy(32))
        for kind, prompt in PROMPTS.items():
            (plain, _), (ours, completion) = (run_ours(llm, prompt, speculate) for speculate in (False, True))
            rate, tokens = theirs[kind]
            print(
                f"{kind:11} transformers assisted {rate:.1f}, plain {plain:.1f}, speculative {ours:.1f} "
                f"({tokens_per_round([completion]):.2f} tokens a round), same tokens: {completion.token_ids == tokens}",
                flush=True,
            )


if __name__ == "__main__":
    main()
