"""Times the selection of drafts on a GPU, in microseconds under CUDA graph replay."""

import timeit
from functools import partial

import torch
from common import DEVICE, command_line, require_gpu

from treedraft import kernels
from treedraft.bench.machine import describe
from treedraft.kernels.tables import BudgetRule, Candidates, Trees
from treedraft.runner.slots import Slots
from treedraft.tree import schedule_verify_lens

SIZES = [(1, 7), (256, 7), (256, 64), (1024, 16)]  # requests and candidates
TOPK, DEPTH, NODES, VOCAB = 10, 7, 64, 128256


def chain_steps(confidence):
    """The kernel alone, and the whole public function. A third of the drafts win."""
    (num_requests, depth), device = confidence.shape, confidence.device
    trees = Trees.roots(num_requests, depth + 1, device)
    trees.survivals[:, 1:] = confidence.cumprod(1)
    trees.depths[:] = torch.arange(depth + 1)
    max_nodes, budget = trees.depths.new_full((num_requests,), depth + 1), confidence.numel() // 3
    return (
        partial(kernels.split_budget, trees, max_nodes, max_nodes.new_tensor([budget]), BudgetRule(min_survival=1e-6)),
        partial(schedule_verify_lens, confidence, budget),
    )


def tree_step(device):
    """From one request's candidates, as a dynamic tree drafts them, to the rows to verify."""
    parents, level = [-1] * TOPK, range(TOPK)
    for _ in range(DEPTH - 1):
        first = len(parents)
        parents += [parent for parent in level[:TOPK] for _ in range(TOPK)]
        level = range(first, len(parents))
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    chances = torch.rand(1, len(parents), device=device)
    candidates = Candidates((chances * VOCAB).int(), ints([parents]), chances)
    trees, sequences = Trees.roots(1, NODES, device), Slots(1, 1024, VOCAB, device).sequences
    slots, max_nodes, budget = ints([1]), ints([NODES]), ints([NODES - 1])

    def select():
        kernels.rank_candidates(candidates, trees, DEPTH, NODES, VOCAB)
        starts = kernels.split_budget(trees, max_nodes, budget, BudgetRule())
        return kernels.flatten_trees(trees, starts, slots, sequences, NODES)

    return select


def microseconds(step):
    if DEVICE.type == "cpu":
        return 1e6 * timeit.timeit(step, number=1)
    from triton.testing import do_bench_cudagraph  # a CPU installation has no Triton

    return 1000 * do_bench_cudagraph(step, rep=5, return_mode="median")


def report(device):
    torch.manual_seed(0)
    print("| Requests x candidates | Confidences | split_budget, us | schedule_verify_lens, us |\n|---|---|---|---|")
    for size in SIZES:
        # High enough that most survivals pass the threshold and compete. Ones make all of them tie.
        for name, confidence in ("random", 0.7 + 0.3 * torch.rand(size)), ("all equal", torch.ones(size)):
            kernel, whole = map(microseconds, chain_steps(confidence.to(device)))
            print(f"| {size[0]} x {size[1]} | {name} | {kernel:.1f} | {whole:.1f} |", flush=True)
    print(
        f"\nrank_candidates + split_budget + flatten_trees, one request, top-k {TOPK}, depth {DEPTH}, {NODES} nodes: "
        f"{microseconds(tree_step(device)):.1f} us"
    )


def main():
    command_line(__doc__).parse_args()
    require_gpu()
    print(describe(DEVICE), end="\n\n")
    report(DEVICE)


if __name__ == "__main__":
    main()
