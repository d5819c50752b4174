"""What rounding the inputs of products costs on a CPU, here and in llama.cpp, for the same GGUF file.

llama.cpp samples some replies. At each of their positions, each engine is compared with transformers on the file's
exact weights in float32. The KL divergence is over the engine's 20 likeliest tokens, and the rest as one.
"""

from pathlib import Path

import torch
from common import command_line

from treedraft import LLM, SamplingParams
from treedraft.bench.llama_cpp import PLAIN, LlamaCpp, find_program
from treedraft.bench.peer import load_model
from treedraft.bench.prompts import MIXED
from treedraft.common.constants import MAX_LOGPROBS
from treedraft.options import Options
from treedraft.text.processor import open_model

PROMPTS, CPU = MIXED[:6], torch.device("cpu")


def divergence(exact, likeliest):
    """From all the exact logprobs, and some of an engine's by token."""
    tokens = sorted(likeliest, key=likeliest.get, reverse=True)[:MAX_LOGPROBS]
    both = torch.stack([exact[tokens], exact.new_tensor([likeliest[token] for token in tokens])]).exp()
    p, q = torch.cat([both, 1 - both.sum(1, keepdim=True)], 1).clamp(min=1e-6)  # above float32's noise in the rest
    return float((p * (p / q).log() - p + q).sum())


def compare(path, program, max_tokens):
    files = open_model(path, Options())
    peer, texts = LlamaCpp(program, files, None, CPU), []
    with LLM(path, draft="none", device="cpu") as llm, peer.serving(PLAIN, 1, 128 + max_tokens) as server:
        for prompt in PROMPTS:
            tokens = llm._encoder.conversation([{"role": "user", "content": prompt}], None, None)
            body = {"prompt": tokens, "n_predict": max_tokens, "temperature": 1, "seed": 0, "n_probs": MAX_LOGPROBS}
            answer = server.ask("/completion", body | {"return_tokens": True})
            entries = answer["completion_probabilities"]
            if len(entries) != len(answer["tokens"]):  # it leaves out those that end within a character
                continue
            theirs = [{each["id"]: each["logprob"] for each in entry["top_logprobs"]} for entry in entries]
            params = SamplingParams(max_tokens=1, prompt_logprobs=MAX_LOGPROBS)
            [ours] = llm.generate([text := tokens + answer["tokens"]], params)
            texts.append((text, {"treedraft": ours.prompt_logprobs[len(tokens) :], "llama.cpp": theirs}))

    model, found = load_model(files, CPU, torch.float32), {"treedraft": [], "llama.cpp": []}
    for text, engines in texts:
        with torch.inference_mode():
            exact = model(torch.tensor([text[:-1]])).logits[0].double().log_softmax(1)
        for name, entries in engines.items():
            found[name] += map(divergence, exact[-len(entries) :], entries)
    for name, values in found.items():
        print(
            f"{path.name} in {name}: mean KL {sum(values) / len(values):.2e} over {len(values)} positions", flush=True
        )


def main():
    parser = command_line(__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="GGUF models")
    parser.add_argument("--llama-server", help="the program; by default the one on PATH")
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()
    for path in arguments.files:
        compare(path, find_program(arguments.llama_server), arguments.max_tokens)


if __name__ == "__main__":
    main()
