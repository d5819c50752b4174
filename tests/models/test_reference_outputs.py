"""Greedy float32 output of trained models equals transformers'."""

import pytest
import torch
from transformers import AutoTokenizer

from random_models import load_oracle
from support import DATA, make_llm, reference, tokens_per_round
from treedraft import SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Repeat this twice: The quick brown fox jumps over the lazy dog.",
    "What is the capital of France?",
    "Translate « déjà vu » and 你好 🙂 into English.",
]
MAX_TOKENS = 32


@pytest.mark.parametrize("draft", ["none", "ngram"])
@pytest.mark.parametrize("name", ["qwen3", "llama-small", "deepseek-v3", "qwen3.5"])
def test_tiny_models_give_the_recorded_output(name, draft):
    expected = reference(name)
    params = SamplingParams(temperature=0, max_tokens=expected["max_new_tokens"], prompt_logprobs=0)
    with make_llm(DATA / name, draft=draft, tree="dynamic:4,2,6", dtype="float32", cuda_graphs=False) as llm:
        completions = llm.chat([case["messages"] for case in expected["cases"]], params)
    for completion, case in zip(completions, expected["cases"], strict=True):
        assert _prompt_ids(completion) == case["prompt_ids"][1:]
        assert completion.token_ids == case["output_ids"]
        assert completion.text == case["text"].removesuffix("<|im_end|>")
    assert (tokens_per_round(completions) > 1) == (draft == "ngram")


@pytest.fixture(scope="module")
def smol_cases():
    tokenizer, oracle = AutoTokenizer.from_pretrained(SMOL), load_oracle(SMOL)
    cases = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        prompt = inputs["input_ids"][0].tolist()
        with torch.inference_mode():
            output = oracle.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0, len(prompt) :].tolist()
        cases.append((messages, prompt, output, tokenizer.decode(output, skip_special_tokens=True)))
    return cases


@pytest.mark.hub
@pytest.mark.parametrize("draft", ["none", "ngram"])
def test_a_published_model_gives_transformers_output(smol_cases, draft):
    params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS, prompt_logprobs=0)
    with make_llm(
        SMOL, draft=draft, tree="dynamic:4,2,6", dtype="float32", cuda_graphs=False, kv_cache_tokens=1024
    ) as llm:
        completions = llm.chat([messages for messages, *_ in smol_cases], params)
    for completion, (_, prompt, output, text) in zip(completions, smol_cases, strict=True):
        assert _prompt_ids(completion) == prompt[1:]
        assert (completion.token_ids, completion.text) == (output, text)
    assert (sum(completion.speculation.accepted for completion in completions) >= 5) == (draft == "ngram")


def _prompt_ids(completion):
    """All but the first, which has no logprob."""
    return [next(iter(entry)) for entry in completion.prompt_logprobs[1:]]
