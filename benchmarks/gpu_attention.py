"""One layer's attention over a prompt, beside PyTorch's quickest SDPA, which has no pages and promises no equal bits.

For latent attention SDPA gets the expanded form, without the time to expand it. The inputs are random.
"""

import contextlib
import warnings

import torch
from common import DEVICE, command_line, require_gpu, sized
from torch.nn.attention import SDPBackend, sdpa_kernel
from tune_linear import DTYPE, microseconds

from treedraft import kernels
from treedraft.kernels.rows import Segment, segment_rows
from treedraft.kernels.tables import AttentionSpec
from treedraft.runner.slots import Slots

LLAMA, LATENT = AttentionSpec(8, 4, 128, 128, 128, 128**-0.5), AttentionSpec(1, 128, 576, 512, 0, 192**-0.5)
# Tokens; our geometry; and SDPA's KV heads, key size and value size.
CASES = {
    "Llama-3.1-8B": (4096, LLAMA, (8, 128, 128)),
    "The same": (32768, LLAMA, (8, 128, 128)),
    "DeepSeek-V3": (4096, LATENT, (128, 192, 128)),
}


def noise(*shape):
    return torch.randn(shape, dtype=DTYPE, device=DEVICE)


def ours(length, spec):
    sequences = Slots(1, length, 1, DEVICE).sequences
    sequences.pages[1] = torch.arange(sequences.pages.shape[1])
    rows, cache = segment_rows(sequences, [Segment(1, 0, length)]), noise(spec.kv_heads, sequences.width, spec.width)
    queries = noise(length, spec.kv_heads * spec.group, spec.key_size)
    return microseconds(lambda: kernels.prepare_attention(rows, sequences.pages, spec)(queries, cache))[0]


def theirs(length, heads, kv_heads, key_size, value_size):
    inputs = noise(1, heads, length, key_size), *(noise(1, kv_heads, length, size) for size in (key_size, value_size))

    def attend():
        return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=heads > kv_heads)

    times = {}
    for backend in sized((SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION), (SDPBackend.MATH,)):
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
            times[backend.name] = microseconds(attend)[0]  # not every one takes every shape
    return min(times.items(), key=lambda item: item[1])


def main():
    command_line(__doc__).parse_args()
    require_gpu()
    for name, (length, spec, sizes) in CASES.items():
        length = sized(length, 4)
        time, (backend, other) = ours(length, spec), theirs(length, spec.kv_heads * spec.group, *sizes)
        print(f"{name}, {length:,} tokens: {time:,.0f} us, {time / other:.2f} times the {other:,.0f} of {backend}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
