"""A damaged checkpoint does not start, and a sound one does, whatever zeros it holds."""

import math
import random

import pytest
import torch

from random_models import EMBEDDING, HYBRID, QWEN_MOE, complete, copy_model, eager_llm, edit_tensors, quantise
from random_models import save_random_model as save
from treedraft import TreedraftError

EXPERT = "model.layers.1.mlp.experts.7.down_proj.weight"
DOWN, UP = (f"model.layers.1.mlp.{kind}_proj.weight" for kind in ("down", "up"))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save(tmp_path_factory.mktemp("mixture"), **QWEN_MOE)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", [EMBEDDING, EXPERT])
def test_one_weight_that_is_not_finite(mixture, tmp_path, name, value):
    edit_tensors(copy_model(tmp_path, mixture), lambda tensors: tensors[name][-1, 3].fill_(value))
    with pytest.raises(TreedraftError, match=f"{name} .* NaN or infinity"):
        eager_llm(tmp_path)


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_nan_in_fp8(tmp_path, byte):
    quantise(folder := save(tmp_path / "model"), [128, 128])
    edit_tensors(folder, lambda tensors: tensors[UP].view(torch.uint8)[5, 5].fill_(byte))
    with pytest.raises(TreedraftError, match=f"{UP} .* NaN"):
        eager_llm(folder)


@pytest.mark.parametrize("seed", range(6))
def test_a_download_that_stopped_early(tmp_path, seed):
    path = copy_model(tmp_path) / "model.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[: int(random.Random(seed).uniform(0.1, 1) * len(content))].ljust(len(content), b"\0"))
    with pytest.raises(TreedraftError, match=r"zeros.*download it again"):
        eager_llm(tmp_path)


def test_a_hole_among_the_experts(mixture, tmp_path):
    edit_tensors(copy_model(tmp_path, mixture), lambda tensors: tensors[EXPERT].view(-1)[1004:3000].zero_())
    with pytest.raises(TreedraftError, match=f"{EXPERT} .* breaks off into zeros"):
        eager_llm(tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [("lm_head.weight", 0, "all equal"), ("lm_head.weight", 1, "all equal"), ("model.norm.weight", 3e38, "not finite")],
)
def test_useless_logits(mixture, tmp_path, name, value, cause):
    edit_tensors(copy_model(tmp_path, mixture), lambda tensors: tensors[name].fill_(value))
    with pytest.raises(TreedraftError, match=f"logits of .* are {cause}"):
        eager_llm(tmp_path)


def test_a_norm_of_zeros_is_sound_only_where_one_is_added(tmp_path):
    edit_tensors(save(tmp_path, **HYBRID), lambda tensors: tensors["model.norm.weight"].zero_())
    assert complete(tmp_path, [[1, 2]])[0].token_ids
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.linear_attn.norm.weight"].zero_())
    with pytest.raises(TreedraftError, match=r"linear_attn\.norm\.weight .* is all zeros"):
        eager_llm(tmp_path)


def pad(tensors):
    tensors[UP][150:], tensors[UP][:, 40:], tensors[EMBEDDING][0], tensors[EMBEDDING][508:] = 0, 0, 0, 0


def prune(tensors):
    for matrix in (each for each in tensors.values() if each.ndim == 2):
        matrix *= torch.rand(matrix.shape, generator=torch.Generator().manual_seed(0)) < 0.4
        matrix[3::4] = 0


@pytest.mark.parametrize("change", [pad, prune, lambda tensors: tensors[DOWN].zero_()])
def test_zeros_that_are_meant(tmp_path, change):
    edit_tensors(copy_model(tmp_path), change)
    assert complete(tmp_path, [[1, 2]])[0].token_ids
