"""GGUF files of the test models. The files in tests/data/gguf show that llama.cpp's converter writes them alike."""

import torch

from support import DATA

CONVERTED = DATA / "gguf"
PROMPT = [(7 * place * place + 3 * place) % 61 for place in range(40)]


def checksum(tensor):
    """It changes when values trade places."""
    return float(tensor.flatten().double() @ torch.arange(tensor.numel()).double().square().sin())
