"""Models and timing for the CPU benchmarks."""

import copy
import time
from unittest import mock

from common import DATA, engine_of, prompts_first, sized

from treedraft import LLM, SamplingParams
from treedraft.layers.stack import Stack
from treedraft.models.decoder import Decoder

TARGET = sized("HuggingFaceTB/SmolLM2-1.7B-Instruct", str(DATA / "qwen3"))
DRAFT = sized("HuggingFaceTB/SmolLM2-135M-Instruct", str(DATA / "llama-small"))


def conversations(prompts):
    return [[{"role": "system", "content": "Be helpful."}, {"role": "user", "content": prompt}] for prompt in prompts]


_loaded = {}


def start(**options):
    """An engine for the target on the CPU. All of them share one copy of each model's weights."""

    def shared(checkpoint, config, page_table):
        if (key := (checkpoint.name, options.get("quantization"))) not in _loaded:
            _loaded[key] = Decoder(checkpoint, config, page_table)
        model = copy.copy(_loaded[key])
        model.stack = Stack(model.stack.layers, page_table, checkpoint.dtype)
        return model

    with (
        mock.patch("treedraft.engine.startup.Decoder", shared),
        mock.patch("treedraft.drafters.registry.Decoder", shared),
    ):
        return prompts_first(LLM(TARGET, device="cpu", max_batch_tokens=2048, prefix_cache=False, **options))


def race(llms, prompts, params, is_one_call=False):
    """Decodes one batch on each engine. Returns, by name, the seconds after prefill and the completions.

    The engine with the fewest tokens takes the next step, so a machine that speeds up or slows down does so for all.
    """
    jobs = {}
    for name, llm in llms.items():
        chats = [llm._encoder.conversation(each, None, {}) for each in conversations(prompts)]
        calls = [chats] if is_one_call else [[chat] for chat in chats]
        jobs[name] = [job for call in calls for job in llm._jobs(call, [params] * len(call))]
        llm._submit(jobs[name])
    requests = {name: [job.request for job in jobs[name]] for name in llms}
    seconds = dict.fromkeys(llms, 0.0)
    while running := [name for name in llms if not all(request.finish_reason for request in requests[name])]:
        name = min(running, key=lambda name: sum(request.num_output for request in requests[name]))
        is_decoding, began = all(request.num_output for request in requests[name]), time.perf_counter()
        engine_of(llms[name]).step()
        seconds[name] += is_decoding * (time.perf_counter() - began)
    return {name: (seconds[name], [job.completion() for job in jobs[name]]) for name in llms}


def greedy(max_tokens, **settings):
    return SamplingParams(temperature=0, max_tokens=sized(max_tokens, 4), **settings)
