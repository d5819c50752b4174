"""An architecture whose layers differ needs nothing but its own class."""

from dataclasses import replace

from random_models import (
    SCORED,
    complete,
    copy_model,
    eager_llm,
    edit_tensors,
    load_oracle,
    logprob_error,
    random_prompt,
    save_random_model,
)
from support import assert_same, engine_of, tokens_per_round
from treedraft.models.llama import Llama
from treedraft.models.registry import ARCHITECTURES

MIDDLE = {"num_key_value_heads": 4, "rope_parameters": {"rope_theta": 50.0}}


class Uneven(Llama):
    """The middle one of its three layers has more KV heads, and a RoPE of its own."""

    def parse(self, raw):
        config, other = super().parse(raw), super().parse({**raw, **MIDDLE})
        return replace(config, specs=(config.specs[0], other.specs[1], config.specs[2]))


def repeat_kv_heads(tensors):
    for name in ("model.layers.1.self_attn.k_proj.weight", "model.layers.1.self_attn.v_proj.weight"):
        tensors[name] = tensors[name].unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)


def test_layers_have_their_own_rope_and_cache(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "Uneven", Uneven())
    even = save_random_model(tmp_path / "even", num_hidden_layers=3)
    folder = copy_model(tmp_path / "uneven", even, architectures=["Uneven"])
    edit_tensors(folder, repeat_kv_heads)
    oracle = load_oracle(even)
    turns = load_oracle(copy_model(tmp_path / "turned", even, rope_theta=50.0)).model.rotary_emb
    oracle.model.layers[1].register_forward_pre_hook(
        lambda _, args, named: (args, named | {"position_embeddings": turns(args[0], named["position_ids"])}),
        with_kwargs=True,
    )

    prompts, params = [random_prompt(length) for length in (3, 61)], replace(SCORED, max_tokens=16)
    with eager_llm(folder, draft=folder, tree="dynamic:3,3,12") as llm:
        cache = engine_of(llm).runner.target.stack.cache
        assert [tensor.shape[:2] for tensor in cache.tensors] == [(2, 2), (1, 4)]
        assert cache.nbytes == sum(tensor.nbytes for tensor in cache.tensors)
        drafted = llm.generate(prompts, params)
    assert tokens_per_round(drafted) > 2
    assert_same(drafted, complete(folder, prompts, params))
    for prompt, completion in zip(prompts, drafted, strict=True):
        assert logprob_error(oracle, prompt, completion) < 1e-3
