"""What fewer bits cost: KL divergence from the 16-bit model, over the whole vocabulary, and perplexity.

The text is the start of "Special method names" in Python's language reference, as this Python ships it. It is scored in
passages of 512 tokens, through the engine's own kernels.
"""

import gc
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
from common import command_line, engine_of, sized
from workloads import TARGET

from treedraft import LLM, SamplingParams, kernels
from treedraft.weights.repo import ModelRepo

PASSAGE = sized(512, 32)


def score(model, passages, **options):
    """The logprobs [tokens, vocabulary] before each token but a passage's first, and the bytes that a step reads."""
    seen, top_logprobs = [], kernels.top_logprobs

    def spy(logits, tokens, wanted):
        seen.append(logits[wanted >= 0].log_softmax(1).cpu())
        return top_logprobs(logits, tokens, wanted)

    options |= {"draft": "none", "max_requests": 1, "max_model_len": PASSAGE + 1, "cuda_graphs": False}
    with LLM(model, **options) as llm, mock.patch("treedraft.kernels.top_logprobs", spy):
        llm.generate(passages, SamplingParams(max_tokens=1, prompt_logprobs=0))
        size = engine_of(llm).runner.target.footprint.bytes_per_step()
    gc.collect()
    return torch.cat(seen), size


def row(name, scored, exact, passages):
    logprobs, size = scored
    tokens = torch.tensor([token for passage in passages for token in passage[1:]])
    assert len(logprobs) == len(tokens)
    divergence = (exact.exp() * (exact - logprobs)).sum(1).mean()
    same = (logprobs.argmax(1) == exact.argmax(1)).float().mean()
    perplexity = logprobs[range(len(tokens)), tokens].mean().neg().exp()
    print(f"| {name} | {size / 1e9:.2f} | {divergence:.4f} | {same:.1%} | {perplexity:.2f} |", flush=True)


def passages_of(model, text, count):
    tokens = ModelRepo(model).load_tokenizer().encode(text, add_special_tokens=False, verbose=False)
    return [tokens[start : start + PASSAGE] for start in range(0, min(count, len(tokens) - 1), PASSAGE)]


def main():
    parser = command_line(__doc__)
    parser.add_argument("copies", nargs="*", help="quantised copies of the model, such as GGUF files")
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--text", type=Path, help="a file to score instead")
    parser.add_argument("--tokens", type=int, default=sized(2048, 64))
    given = parser.parse_args()
    passages = passages_of(given.model, given.text.read_text() if given.text else topics["specialnames"], given.tokens)
    print("| Weights | GB read in a step | KL divergence | Same top token | Perplexity |")
    exact = score(given.model, passages)
    row("16 bits", exact, exact[0], passages)
    for method in "int8", "fp8", "int4":
        row(method, score(given.model, passages, quantization=method), exact[0], passages)
    for copy in given.copies:
        row(Path(copy).name, score(copy, passages), exact[0], passages)


if __name__ == "__main__":
    main()
