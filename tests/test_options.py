from typing import get_args, get_type_hints

from treedraft import LLM
from treedraft.drafters.registry import pin_drafters
from treedraft.options import Options


def test_the_keywords_of_llm_are_the_options():
    [keywords] = get_args(get_type_hints(LLM.__init__)["options"])
    assert get_type_hints(keywords) == get_type_hints(Options)
    assert not keywords.__required_keys__


def test_the_built_in_drafters_are_not_looked_for_on_the_hub():
    for options in Options(), Options(draft="none"), Options(draft=["mtp", "ngram"]):
        assert pin_drafters(options) == options
