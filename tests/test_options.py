from typing import get_args, get_type_hints

from treedraft import LLM
from treedraft.options import Options


def test_the_keywords_of_llm_are_the_options():
    [keywords] = get_args(get_type_hints(LLM.__init__)["options"])
    assert get_type_hints(keywords) == get_type_hints(Options)
    assert not keywords.__required_keys__
