"""Start-up with default options at the 8B shape with EAGLE-3, and the GPU's memory after 256 requests at once.

The time includes drawing the weights, but not importing PyTorch. `gpu_rounds.py` runs it with and without a cache.
"""

import gc
import time

import torch
from common import DEVICE, command_line, engine_of, folder, require_gpu, sized

from treedraft import LLM, SamplingParams
from treedraft.kernels.tables import Weight


def main():
    command_line(__doc__).parse_args()
    require_gpu()
    began = time.perf_counter()
    with LLM(folder("llama-8b"), draft=folder("llama-8b-eagle3"), load_format="dummy") as llm:
        seconds, runner = time.perf_counter() - began, engine_of(llm).runner
        llm.generate([[index] * 1024 for index in range(sized(256, 2))], SamplingParams(max_tokens=8, logprobs=5))
        print(f"start-up: {seconds:.1f} s")
        if DEVICE.type == "cuda":
            matrices = {each.matrix for each in gc.get_objects() if type(each) is Weight} | {runner.target.embed.table}
            known = sum(each.nbytes for each in [*matrices, *(stack.cache for stack in runner.stacks)])
            free, total = torch.cuda.mem_get_info()
            print(f"  {(total - free - known) / 1e9:.2f} GB beyond weights and pages")


if __name__ == "__main__":
    main()
