"""Layers with a window give back the pages behind it, and the prefix cache still hits."""

import math
import random
from dataclasses import replace

import pytest
import torch
from test_mixed_passes import RecordedGraphs
from test_scheduler import make_request

from harness import assert_idle, assert_speculated, greedy, plain, prompt_of, sampled
from random_models import GEMMA_SMALL, GPT_OSS, SCORED, load_oracle, logprob_error, save_random_model
from support import ON_GPU, assert_same, engine_of, make_llm, tokens_per_round
from treedraft import TreedraftError
from treedraft.common.constants import PAGE_SIZE
from treedraft.engine.scheduler import Scheduler
from treedraft.options import Options
from treedraft.runner.memory import MemoryUse, size_cache

LONG = {"max_position_embeddings": 1024, "sliding_window": 32}
MODELS = {
    "gemma": GEMMA_SMALL,  # its last layers read others' keys
    "gpt-oss": GPT_OSS,
    "mistral": LONG | {"family": "Mistral", "sliding_window": 64},  # no layer keeps all
    "qwen": LONG | {"family": "Qwen2", "num_hidden_layers": 3, "use_sliding_window": True, "max_window_layers": 1},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    return {name: save_random_model(folder(name), stored=torch.bfloat16, **each) for name, each in MODELS.items()}


def poisoning(llm):
    """From now on a page of the windows is full of NaN once it is blank or has changed hands."""
    pool, cache = engine_of(llm).scheduler.windows.pool, engine_of(llm).runner.target.stack.cache
    allocate, release = pool.allocate, pool.release

    @torch.inference_mode()
    def poisoned(page):
        for tensor, is_windowed in zip(cache.tensors, cache.are_windowed, strict=True):
            cells = tensor[:, :, page * PAGE_SIZE : (page + 1) * PAGE_SIZE * is_windowed]
            cells.fill_(math.nan) if cells.itemsize > 1 else cells.view(torch.uint8).fill_(0x7F)
        return page

    def release_and_poison(pages, **settings):
        release(pages, **settings)
        for page in set(pages) & set(pool._blank):
            poisoned(page)

    pool.allocate, pool.release = lambda: poisoned(allocate()), release_and_poison
    return llm


def unfreed(model, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr("treedraft.engine.startup._windows", lambda config, max_len: [None] * config.num_layers)
        llm = make_llm(model, draft="none", prefix_cache=False, max_requests=1, cuda_graphs=False, **options)
    assert engine_of(llm).scheduler.windows is None
    return llm


@pytest.mark.parametrize(
    ("name", "is_padded", "chunk", "options"),
    [
        ("gemma", True, 128, {}),
        ("gpt-oss", False, 256, {"prefix_cache": False}),
        ("mistral", True, 256, {"kv_cache_dtype": "fp8"}),
        ("qwen", False, 23, {}),
    ],
)
def test_any_arrivals_chunks_hits_and_preemptions_change_nothing(models, name, is_padded, chunk, options, monkeypatch):
    rng, texts, prompts, params, expected = random.Random(chunk), [prompt_of(400)], [], [], []
    with unfreed(models[name], monkeypatch, kv_cache_dtype=options.get("kv_cache_dtype", "auto")) as llm:
        for index in range(10):
            prompts.append(rng.choice(texts)[: rng.choice([2, 127, 256, 257, 400, 400])] + [index] * rng.randrange(3))
            one = sampled(rng.choice([1, 9, 70]), index, logprobs=1, prompt_logprobs=1 if index == 5 else None)
            expected += llm.generate(prompts[-1:], one)
            texts.append(prompts[-1] + expected[-1].token_ids)
            guess = [token ^ (place % 11 == 10) for place, token in enumerate(expected[-1].token_ids)]
            params.append(replace(one, prediction=guess))

    with monkeypatch.context() as patch:
        patch.setattr("treedraft.engine.startup.size_cache", lambda *_: (24, 9, 1024))
        if is_padded and not ON_GPU:
            patch.setattr("treedraft.engine.startup._is_padded", lambda device: True)
            patch.setattr("treedraft.runner.warm_up.Graphs", RecordedGraphs)
        monkeypatch.setattr("treedraft.runner.mixed.LONG_CONTEXT", 300)
        sizes = {"max_requests": 4, "max_batch_tokens": chunk, "max_model_len": 1024}
        llm = make_llm(models[name], draft=models[name], tree="dynamic:3,2,6", **sizes | options)
    with poisoning(llm):
        streams, scheduler = [], engine_of(llm).scheduler
        for index, (prompt, one) in enumerate(zip(prompts, params, strict=True)):
            streams.append(llm.stream(prompt, one))
            for _ in range(rng.randrange(6)):
                engine_of(llm).step()
            if index % 3 == 2 and scheduler.running:
                scheduler.preempt(rng.choice(scheduler.running).request)
        for stream in streams:
            list(stream)
        assert_idle(llm)
    completions = [stream.completion for stream in streams]
    assert_same(completions, expected)
    assert scheduler.num_preemptions > 0
    assert any(each.cached_tokens > 128 for each in completions) == options.get("prefix_cache", True)
    assert tokens_per_round(completions) > 2


@pytest.mark.parametrize("name", MODELS)
def test_a_text_far_longer_than_its_pages_has_transformers_logprobs(models, name):
    sizes = {"max_requests": 1, "max_batch_tokens": 64, "kv_cache_tokens": 1024, "prefix_cache": False}
    with poisoning(make_llm(models[name], draft="none", dtype="float32", cuda_graphs=False, **sizes)) as llm:
        assert engine_of(llm).scheduler.windows.pool.size <= 6
        [completion] = llm.generate([prompt := prompt_of(701)], SCORED)
    assert logprob_error(load_oracle(models[name]), prompt, completion) < 2e-3


@pytest.mark.parametrize("overlap", [False, True])
def test_chats_and_samples_hit_before_and_after_sleep(models, overlap):
    model, prompt, params = models["gemma"], prompt_of(330), greedy(130, logprobs=1)
    params = replace(params, prediction=plain([prompt], [params], model)[0].token_ids)
    with make_llm(model, draft="ngram", tree="chain:2", max_requests=2, max_batch_tokens=128) as llm:
        engine_of(llm).overlap, cache = overlap, engine_of(llm).runner.target.stack.cache
        size = cache.nbytes
        llm.sleep()
        assert cache.nbytes == 0
        llm.wake_up()
        assert cache.nbytes == size < cache.num_pages * (cache.bytes_per_page + cache.bytes_per_window_page)
        [first] = poisoning(llm).generate([prompt], params)
        turns, short = [[*prompt, *first.token_ids, 5], prompt[:-3] + [7] * 40], greedy(4, logprobs=1)
        later = llm.generate(turns, short)
        samples = llm.generate([other := prompt_of(256, variant=1)], sampled(4, seed=1, n=3, logprobs=1))
        assert_idle(llm)
    second = 192 if overlap else 256  # a page that ends in the root is published only once its step has been read
    assert [each.cached_tokens for each in (first, *later, *samples)] == [0, 448, 320, 0, second, 256]
    assert_same([first, *later], plain([prompt, *turns], [replace(params, prediction=None), short, short], model))
    assert_speculated([first])
    assert_same(samples, plain([other] * 3, [sampled(4, each.seed, logprobs=1) for each in samples], model))


def served(scheduler, prompt, num_output=1, chunk=4096):
    """The prompt's cached tokens, once it has had a reply of zeros. Token 9 ends a message."""
    request = make_request(prompt, num_output)
    request.stop_ids = frozenset([9])
    scheduler.add(request)
    while request.num_output < num_output:
        decodes = scheduler.schedule_decodes()
        chunks = scheduler.schedule_prefill(lambda position: chunk)
        for each in decodes + [each.scheduled for each in chunks if each.is_last]:
            request.tokens.append(0)
            each.allocation.length += 1
            scheduler.publish(each)
    scheduler.remove(request)
    return request.cached_tokens


SYSTEM = [1] * 3000 + [9]
PROMPT = SYSTEM + [2] * 9000


@pytest.mark.parametrize(
    ("following", "cached"),
    [
        pytest.param(PROMPT + [0] * 6000 + [3] * 50, 17984, id="the reply is kept"),
        pytest.param(PROMPT + [3] * 50, 11968, id="its reasoning is dropped"),
        pytest.param(PROMPT[:-40] + [3] * 50, 11904, id="and its opening"),
        pytest.param(PROMPT[:-200] + [3] * 50, 11776, id="another question"),
        pytest.param(SYSTEM + [3] * 50, 2944, id="another chat"),
    ],
)
def test_likely_windows_outlast_a_long_prompt_and_a_long_reply(following, cached):
    scheduler = Scheduler(1000, 1, True, num_window_pages=90, window=1024)
    served(scheduler, PROMPT, 6000)
    assert served(scheduler, following) == cached


def test_a_prefix_whose_window_was_lost_hits_once_it_has_been_seen_to_be_shared():
    scheduler = Scheduler(1000, 1, True, num_window_pages=60, window=1024)
    assert [served(scheduler, [1] * 6400 + [tail] * 6000) // 6400 for tail in (2, 3, 4)] == [0, 0, 1]


def test_usage_is_that_of_the_fuller_pool():
    scheduler = Scheduler(100, 1, True, num_window_pages=10, window=32)
    scheduler.add(make_request([1] * 300))
    scheduler.schedule_prefill(lambda position: 512)
    assert scheduler.num_held_pages == 50


MIB, SMALLEST = 2**20, {"max_requests": 1, "max_batch_tokens": 512}
FULL, WINDOWED = 10 * 4 * 1024 * 128, 50 * 16 * 512 * 128  # bytes of Gemma 4 31B's pages


def sized(free, max_requests=256, max_batch_tokens=4096, page_bytes=FULL, **settings):
    """The tokens of each kind of page, the longest request, and the bytes of all."""
    options, use = Options(**settings), MemoryUse(free, 0, page_bytes, WINDOWED, 1024)
    longest = options.max_model_len or 262144
    pages, windows, longest = size_cache(options, torch.device("cuda"), use, max_requests, longest, max_batch_tokens)
    return pages * 64, windows * 64, longest, (1 + pages) * page_bytes + (1 + windows) * WINDOWED


@pytest.mark.parametrize(
    ("free", "settings"),
    [
        (4096 * MIB, {"max_model_len": 32768, "memory_fraction": 1.0}),
        (80000 * MIB, {"max_model_len": 32768, **SMALLEST, "prefix_cache": False}),
        (80000 * MIB, {"kv_cache_tokens": 32768, **SMALLEST, "prefix_cache": False}),
    ],
)
def test_gemma_31b_holds_32768_tokens_in_4_gib(free, settings):
    _, _, longest, size = sized(free, **settings)
    assert longest == 32768
    assert size <= 4096 * MIB


def test_the_default_fraction_gives_way_to_max_model_len():
    """With gpt-oss-120b's pages and EAGLE-3's, on an H100."""

    def pages(taken, **settings):
        use, options = MemoryUse(84.4e9, taken, 38 * 2**16, 36 * 2**16, 128), Options(max_model_len=32768, **settings)
        return size_cache(options, torch.device("cuda"), use, 256, 32768, 4096)

    assert pages(75e9) == pages(78.5e9) == (512, 7 + 4096 // PAGE_SIZE, 32768)
    assert pages(70e9) == pages(70e9, memory_fraction=0.9)
    for taken, settings in (75e9, {"memory_fraction": 0.9}), (79e9, {}):
        with pytest.raises(TreedraftError, match="Too little memory"):
            pages(taken, **settings)


@pytest.mark.parametrize("window", [128, 1024, 2048])
def test_a_lone_chat_hits_where_its_template_drops_a_long_replys_reasoning(window):
    use = MemoryUse(80000 * MIB, 0, FULL, WINDOWED, window)
    pages, windows, _ = size_cache(Options(max_model_len=32768), torch.device("cuda"), use, 1, 32768, 512)
    scheduler, prompt = Scheduler(pages, 1, True, 0, windows, window), SYSTEM + [2] * 700
    for turn in range(3):
        assert served(scheduler, prompt, 3000, 512) >= (len(prompt) - 900 - 2 * PAGE_SIZE) * (turn > 0)
        prompt = prompt[:-5] + [3 + turn] * 905


@pytest.mark.parametrize("page_bytes", [0, FULL, WINDOWED])
@pytest.mark.parametrize("free", [400 * MIB, 2000 * MIB, 9000 * MIB, 60000 * MIB])
def test_the_split_suits_short_requests_and_long_ones(free, page_bytes):
    tokens, of_windows, longest, size = sized(free, page_bytes=page_bytes, memory_fraction=1.0)
    assert free - 2 * (page_bytes + WINDOWED) < size <= free
    assert tokens >= of_windows >= 0.45 * 64 * (free / (page_bytes + WINDOWED) - 1)
    assert of_windows >= min(longest, 1024 + 3 * 64)
    assert longest >= min(0.45 * 64 * (free - 22 * WINDOWED) / max(page_bytes, 1), 262144)


def test_kv_cache_tokens_fit_however_the_requests_divide_them():
    assert sized(80000 * MIB, kv_cache_tokens=32768)[:2] == (32768, 32768)
    tokens, of_windows, _, size = sized(9000 * MIB, kv_cache_tokens=32768)
    assert tokens == 32768 > of_windows
    assert 8000 * MIB < size < 8200 * MIB
    with pytest.raises(TreedraftError, match=r"32,768 tokens needs 3\.79 GB"):
        sized(3000 * MIB, kv_cache_tokens=32768)
