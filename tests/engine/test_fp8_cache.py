"""An FP8 cache changes the output a little, and then nothing else changes it."""

from dataclasses import replace

import pytest
import torch

from harness import COPYING, DIALOGUE, JSON, assert_speculated, greedy, sampled
from support import DATA, assert_same, engine_of, make_llm
from treedraft import TreedraftError

PROMPTS = [COPYING + DIALOGUE, DIALOGUE, JSON]
PARAMS = [greedy(20, logprobs=2), sampled(20, seed=1, temperature=0.7, logprobs=2), greedy(8, prompt_logprobs=0)]


@pytest.mark.parametrize(("model", "draft"), [("qwen3", DATA / "eagle3"), ("deepseek-v3", "mtp"), ("qwen3.5", "mtp")])
def test_only_the_option_changes_the_bits(model, draft):
    def start(**options):
        return make_llm(DATA / model, **{"draft": "none", "kv_cache_dtype": "fp8"} | options)

    with start(kv_cache_dtype="auto") as llm:
        [exact], wide = llm.generate([JSON], PARAMS[2]), engine_of(llm).runner.target.stack.cache
    with start(prefix_cache=False) as llm:
        alone = [llm.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
        assert engine_of(llm).runner.target.stack.cache.bytes_per_page * wide.dtype.itemsize == wide.bytes_per_page
    ours, theirs = (torch.tensor([[*one.values()] for one in each.prompt_logprobs[1:]]) for each in (alone[2], exact))
    assert 0 < (ours - theirs).abs().mean() < 0.1

    with start(draft=draft, tree="dynamic:3,3,8", max_batch_tokens=40) as llm:
        together = llm.generate(PROMPTS, PARAMS)
        again = llm.generate(PROMPTS[:1], replace(PARAMS[0], speculate=False))
    assert_same(together + again, alone + alone[:1])
    assert_speculated(together)
    assert again[0].cached_tokens >= 63


def test_another_type_is_refused():
    with pytest.raises(TreedraftError, match="kv_cache_dtype"):
        make_llm(kv_cache_dtype="fp8_e5m2")
