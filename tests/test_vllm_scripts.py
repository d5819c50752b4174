"""The calls that scripts for vLLM make."""

import io
import sys

import pytest
from transformers import AutoTokenizer

from harness import SMALL, greedy
from support import assert_same, make_llm
from treedraft import TreedraftError
from treedraft.options import Options

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm():
    with make_llm(SMALL, draft="none", enforce_eager=True, trust_remote_code=True) as loaded:
        yield loaded


def test_options_are_taken_or_all_answered():
    theirs = {"tensor_parallel_size": 2, "max_num_seqs": 3, "enable_prefix_caching": None, "speculative_config": None}
    assert Options.from_keywords(theirs | {"enforce_eager": False}) == Options(tensor_parallel=2, max_requests=3)
    assert Options.from_keywords({"enforce_eager": True, "pipeline_parallel_size": 1}) == Options(cuda_graphs=False)
    with pytest.raises(TypeError, match=r"'speculative_config'.* draft.*'pipeline_parallel_size'.*tensor_parallel"):
        Options.from_keywords({"speculative_config": {}, "pipeline_parallel_size": 2})
    with pytest.raises(TypeError, match="both are given"):
        Options.from_keywords({"max_requests": 2, "max_num_seqs": 3})


def test_every_spelling_of_a_prompt(llm):
    ids, params = llm.tokenizer.encode("The cat"), greedy(4)
    assert ids == AutoTokenizer.from_pretrained(SMALL).encode("The cat") == llm.get_tokenizer().encode("The cat")
    for prompts in ids, [ids], {"prompt_token_ids": ids}, [{"prompt": "The cat"}]:
        assert_same(llm.generate(prompts, sampling_params=params, lora_request=None), llm.generate("The cat", params))
    with pytest.raises(TreedraftError, match="use chat"):
        llm.generate(HI)
    with pytest.raises(TypeError, match=r"'lora_request'.*lora="):
        llm.generate(ids, lora_request=object())


def test_the_keywords_of_chat_reach_the_template(llm):
    begun, params = [*HI, {"role": "assistant", "content": "The"}], greedy(4, prompt_logprobs=0)
    for messages, keywords in (
        (begun, {"continue_final_message": True, "add_generation_prompt": False}),
        (HI, {"chat_template": "Say {{ messages[0].content }}"}),
    ):
        ids = llm.tokenizer.apply_chat_template(messages, return_dict=False, **keywords)
        assert_same(llm.chat(messages, sampling_params=params, **keywords), llm.generate(ids, params))


@pytest.mark.parametrize(("is_terminal", "use_tqdm"), [(True, True), (True, False), (False, True)])
def test_a_long_call_shows_a_bar_on_a_terminal(llm, is_terminal, use_tqdm, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr("treedraft.common.progress_bar._PATIENCE", 1e-9)
    monkeypatch.setattr("treedraft.common.progress_bar._REDRAW", 0)
    llm.generate(["Hi", "The"], [greedy(2), greedy(6)], use_tqdm=use_tqdm)
    shown = screen.getvalue()
    assert ("1/2" in shown and "8 tokens" in shown) if is_terminal and use_tqdm else not shown
