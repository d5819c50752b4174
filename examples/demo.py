"""Answers one prompt twice with the same model, plainly and by speculation, and compares the speed and the tokens."""

import argparse
import re
import sys
import time
from dataclasses import dataclass, replace

from rich.console import Console
from rich.table import Table
from rich.text import Text

import treedraft
from treedraft import Completion, SamplingParams, TreedraftError

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPT = "Write a Python function that returns the n-th Fibonacci number, with a docstring."

console = Console(highlight=False)


@dataclass
class Run:
    completion: Completion
    decode_seconds: float

    @property
    def tokens_per_second(self) -> float:
        """The first token comes from prefill, which is the same work both ways."""
        return (len(self.completion.token_ids) - 1) / self.decode_seconds


def harmless(text: str) -> str:
    """Without the control characters by which a model could command the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def answer(llm: "treedraft.LLM", prompt: str, params: SamplingParams) -> Run:
    with llm.stream([{"role": "user", "content": prompt}], params) as stream:
        console.out(harmless(next(stream, "")), end="")
        start = time.perf_counter()
        for piece in stream:
            console.out(harmless(piece), end="")
        seconds = time.perf_counter() - start
    console.out()
    if len(stream.completion.token_ids) < 2:
        raise TreedraftError("The reply has one token, so there is no decoding to compare. Ask for a longer one.")
    return Run(stream.completion, seconds)


def compare(plain: Run, speculative: Run) -> bool:
    """Prints the two runs side by side, and returns whether their tokens are the same."""
    runs = (plain, speculative)
    table = Table("", "Plain", "Speculative", show_lines=True)
    table.add_row("Text", *(Text(harmless(run.completion.text), overflow="fold") for run in runs))
    table.add_row("Tokens", *(str(len(run.completion.token_ids)) for run in runs))
    table.add_row("Tokens/s", *(f"{run.tokens_per_second:.1f}" for run in runs))
    table.add_row("Tokens per round", *(f"{run.completion.speculation.tokens_per_round:.2f}" for run in runs))
    console.print("", table)
    is_same = plain.completion.token_ids == speculative.completion.token_ids
    console.out(f"Speed-up in decoding: {speculative.tokens_per_second / plain.tokens_per_second:.2f}x")
    console.out(f"Token ids: {'identical' if is_same else 'DIFFERENT'}")
    return is_same


def demonstrate(arguments: argparse.Namespace) -> bool:
    speculative = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
    modes = {"Plain": replace(speculative, speculate=False), "Speculative": speculative}
    quantization = arguments.quantization or ("none" if arguments.model else "int4")
    model, rounding = arguments.model or MODEL, {} if quantization == "none" else {"quantization": quantization}
    note = f", rounded to {quantization}, which costs some quality" if rounding else ""
    console.out(f"Model: {model}{note}\nDraft: {arguments.draft}\nPrompt: {arguments.prompt}")
    print("Loading and warming up, which can take a minute.", file=sys.stderr)
    # Without the prefix cache, the second run gains nothing from the first.
    with treedraft.LLM(model, draft=arguments.draft, tree=arguments.tree, prefix_cache=False, **rounding) as llm:
        for params in modes.values():
            llm.generate("def main():", replace(params, max_tokens=8, ignore_eos=True))
        runs = []
        for name, params in modes.items():
            console.out(f"\n--- {name} ---")
            runs.append(answer(llm, arguments.prompt, params))
    return compare(*runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", help=f"a hub name, a folder or a GGUF file, instead of {MODEL} in int4")
    parser.add_argument("--quantization", help="none, int4, int8 or fp8")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="ngram, a hub name or a folder")
    parser.add_argument("--tree", default="auto", help="auto, chain:K or dynamic:DEPTH,TOPK,NODES")
    parser.add_argument("--prompt", default=PROMPT, help="the user's message")
    parser.add_argument("--max-tokens", type=int, default=128, help="most tokens in each reply")
    sys.stdout.reconfigure(errors="replace")  # for text that the terminal's encoding lacks
    try:
        return 0 if demonstrate(parser.parse_args()) else 1
    except TreedraftError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
