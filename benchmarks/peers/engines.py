"""Each library behind its public offline interface, with the settings that suit the job's loads.

Whatever is not named keeps its default: all three launch steps ahead, cache prefixes and replay graphs, and on Hopper
the peers use FlashAttention 3. Graphs of sizes that no load would time are left out, to start sooner.
"""

import contextlib
import copy
import functools
import itertools
import os

from peers.job import START
from peers.loads import FirstToken, Offline

_DEPTH, _TOPK = 6, 8  # of a tree


def powers_of_two(most):
    return sorted({most, *(2**power for power in range(most.bit_length()))})


class Engine:
    """A subclass imports its library, and waits at the gate `START` before it takes any of the GPU's memory."""

    version: str

    def __init__(self, job, settings):
        self.vocab_size, self.seeds = job.vocab_size, itertools.count(10**6)  # of prompts that no cache has seen
        self.settings = {"load_format": job.load_format} | settings | job.settings
        self.traces = job.gates / f"{job.name}.traces"


class Treedraft(Engine):
    def __init__(self, job):
        from treedraft import LLM, SamplingParams, __version__

        settings = {"draft": "none", "kv_cache_tokens": job.cache_tokens, "max_model_len": job.max_len}
        if job.nodes > 1:
            tree = f"chain:{job.nodes - 1}" if "chain" in job.words else f"dynamic:{_DEPTH},{_TOPK},{job.nodes}"
            settings |= {"draft": str(job.drafter), "tree": tree}
        if not job.has(Offline):
            settings["max_requests"] = job.requests
        super().__init__(job, settings)
        self.version, self._params, self._drafts = __version__, SamplingParams, job.nodes > 1
        job.wait_at(START)
        self._llm = LLM(job.target, **self.settings)

    def generate(self, prompts, lengths, temperature):
        params = [self._params(max_tokens=length, temperature=temperature, ignore_eos=True) for length in lengths]
        replies = self._llm.generate(prompts, params, use_tqdm=False)
        if self._drafts and lengths[0] > 4:
            assert all(reply.speculation.drafted for reply in replies), "a request had no drafts"
        return [reply.token_ids for reply in replies]

    @contextlib.contextmanager
    def tracing(self):
        from torch import cuda, profiler

        activity = profiler.ProfilerActivity.CUDA if cuda.is_available() else profiler.ProfilerActivity.CPU
        with profiler.profile(activities=[activity]) as profile:
            yield
        profile.export_chrome_trace(str(self.traces / "trace.json"))


class Vllm(Engine):
    def __init__(self, job):
        settings = {
            "skip_tokenizer_init": True,
            "max_model_len": job.max_len,
            "max_num_seqs": job.requests,
            "kv_cache_memory_bytes": job.cache_tokens * job.token_bytes,
            "gpu_memory_utilization": 0.05,  # beside that size, only a check of what is free
        }
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # slow to compile, and only for top-k and top-p
        if not job.has(Offline):
            rows = max(job.requests * job.nodes, 512 * job.has(FirstToken))
            settings["compilation_config"] = {"cudagraph_capture_sizes": powers_of_two(rows)}
        if "chain" in job.words:
            drafts = {"method": "eagle3", "model": str(job.drafter), "num_speculative_tokens": job.nodes - 1}
            settings["speculative_config"] = drafts
        if "cascade" in job.words:  # reads a shared prefix once, but only the older runner has it
            os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"
            settings["disable_cascade_attn"] = False
        if "deterministic" in job.words:
            os.environ["VLLM_BATCH_INVARIANT"] = "1"
            settings["attention_backend"] = "FLASH_ATTN"
        super().__init__(job, settings)
        if job.traced:
            self.settings["profiler_config"] = {
                "profiler": "torch",
                "torch_profiler_dir": str(self.traces),
                "torch_profiler_with_stack": False,
                "torch_profiler_dump_cuda_time_total": False,
                "ignore_frontend": True,
            }
        from vllm import LLM, SamplingParams, __version__

        self.version, self._params = __version__, functools.partial(SamplingParams, ignore_eos=True, detokenize=False)
        job.wait_at(START)
        self._llm = LLM(str(job.target), **copy.deepcopy(self.settings))

    def generate(self, prompts, lengths, temperature):
        params = [self._params(max_tokens=length, temperature=temperature) for length in lengths]
        replies = self._llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [reply.outputs[0].token_ids for reply in replies]

    @contextlib.contextmanager
    def tracing(self):
        self._llm.start_profile()
        yield
        self._llm.stop_profile()


class Sglang(Engine):
    def __init__(self, job):
        settings = {
            "skip_tokenizer_init": True,
            "grammar_backend": "none",
            "context_length": job.max_len,
            "max_running_requests": job.requests,
            "max_total_tokens": job.cache_tokens,
            "mem_fraction_static": 0.98,  # so that the line above decides
            "schedule_conservativeness": 0.3,  # the cache holds every request, and the default would hold some back
            "log_level": "info",
            "decode_log_interval": 500,
            "watchdog_timeout": 3600,  # it is stopped while others are measured
            "nccl_port": 20000 + os.getpid() % 10000,  # a port that the system picks could be taken in the meantime
        }
        if job.has(Offline):
            settings["cuda_graph_max_bs_decode"] = job.requests
        else:
            settings["cuda_graph_bs_decode"] = powers_of_two(job.requests)
        if job.has(Offline) or job.has(FirstToken):
            settings["cuda_graph_bs_prefill"] = [*powers_of_two(512)[4:], *range(1024, 8193, 1024)]
        else:
            settings["disable_prefill_cuda_graph"] = True
        if job.nodes > 1:
            steps, topk = (job.nodes - 1, 1) if "chain" in job.words else (_DEPTH, _TOPK)
            settings |= {
                "speculative_algorithm": "EAGLE3",
                "speculative_draft_model_path": str(job.drafter),
                "speculative_draft_load_format": job.load_format,
                "speculative_num_steps": steps,
                "speculative_eagle_topk": topk,
                "speculative_num_draft_tokens": job.nodes,
            }
        if "fa3" in job.words:  # for trees, the default is FlashInfer
            settings["attention_backend"] = "fa3"
        elif "tree" in job.words:  # the ragged kernels are slow to compile, and only for prompts
            os.environ["SGLANG_FLASHINFER_USE_PAGED"] = "1"
        if "deterministic" in job.words:
            settings["enable_deterministic_inference"] = True
        super().__init__(job, settings)
        from sglang import __version__
        from sglang.srt.entrypoints import engine

        class Gated(engine.Engine):
            run_scheduler_process_func = staticmethod(functools.partial(_run_scheduler, job))

        self.version, self._llm = __version__, Gated(model_path=str(job.target), **self.settings)
        held = self._llm.get_server_info()["max_total_num_tokens"]
        assert held >= self.settings["max_total_tokens"], f"there was memory for a cache of only {held} tokens"

    def generate(self, prompts, lengths, temperature):
        params = [{"max_new_tokens": length, "temperature": temperature, "ignore_eos": True} for length in lengths]
        return [reply["output_ids"] for reply in self._llm.generate(input_ids=prompts, sampling_params=params)]

    @contextlib.contextmanager
    def tracing(self):
        self._llm.start_profile(output_dir=str(self.traces), activities=["GPU"], with_stack=False, record_shapes=False)
        yield
        self._llm.stop_profile()


def _run_scheduler(job, *arguments, **keywords):
    """SGLang holds the GPU in a new process, which has to import everything again. So that is the one that waits."""
    from sglang.srt.entrypoints.engine import run_scheduler_process

    job.wait_at(START)
    run_scheduler_process(*arguments, **keywords)


LIBRARIES = {"vllm": Vllm, "sglang": Sglang, "treedraft": Treedraft}
