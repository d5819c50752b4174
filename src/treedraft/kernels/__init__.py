"""Every operation on tensors that a round needs, for either device."""

from treedraft.kernels.plain.attention import prepare_attention
from treedraft.kernels.plain.budget import allot_nodes
from treedraft.kernels.plain.commit import accept, commit, move_keys
from treedraft.kernels.plain.drafting import add_children, next_frontier
from treedraft.kernels.plain.experts import mix_experts
from treedraft.kernels.plain.linear import linear, linear_by_head
from treedraft.kernels.plain.logprobs import top_logprobs
from treedraft.kernels.plain.lossy import relax_draws
from treedraft.kernels.plain.merging import merge_trees
from treedraft.kernels.plain.ngram import match_ngrams
from treedraft.kernels.plain.norm import rms_norm
from treedraft.kernels.plain.parts import add_parts
from treedraft.kernels.plain.rope import prepare_latent_rope, prepare_rope
from treedraft.kernels.plain.sampling import sample
from treedraft.kernels.plain.selection import lay_out, rank_candidates

__all__ = [
    "accept",
    "add_children",
    "add_parts",
    "allot_nodes",
    "commit",
    "lay_out",
    "linear",
    "linear_by_head",
    "match_ngrams",
    "merge_trees",
    "mix_experts",
    "move_keys",
    "next_frontier",
    "prepare_attention",
    "prepare_latent_rope",
    "prepare_rope",
    "rank_candidates",
    "relax_draws",
    "rms_norm",
    "sample",
    "top_logprobs",
]
