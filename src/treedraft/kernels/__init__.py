"""Every operation on tensors that a round needs, for either device."""

from treedraft.kernels.reference.attention import prepare_attention
from treedraft.kernels.reference.budget import split_budget
from treedraft.kernels.reference.commit import accept, commit, compact_kv
from treedraft.kernels.reference.drafting import add_children, next_frontier
from treedraft.kernels.reference.experts import mix_experts
from treedraft.kernels.reference.gate import gate, soft_cap
from treedraft.kernels.reference.gated_delta import commit_states, prepare_gated_delta
from treedraft.kernels.reference.linear import linear, linear_by_head, look_up, pack_grouped
from treedraft.kernels.reference.logprobs import process_logits, top_logprobs
from treedraft.kernels.reference.lossy import lossy_accept
from treedraft.kernels.reference.merging import merge_trees
from treedraft.kernels.reference.ngram import match_ngrams
from treedraft.kernels.reference.norm import rms_norm
from treedraft.kernels.reference.parts import add_parts
from treedraft.kernels.reference.rope import prepare_latent_rope, prepare_rope
from treedraft.kernels.reference.rows import chain_rows, join_columns, take_rows
from treedraft.kernels.reference.sampling import sample
from treedraft.kernels.reference.selection import flatten_trees, rank_candidates
from treedraft.kernels.reference.suffix import match_suffixes, remember_suffixes

__all__ = [
    "accept",
    "add_children",
    "add_parts",
    "chain_rows",
    "commit",
    "commit_states",
    "compact_kv",
    "flatten_trees",
    "gate",
    "join_columns",
    "linear",
    "linear_by_head",
    "look_up",
    "lossy_accept",
    "match_ngrams",
    "match_suffixes",
    "merge_trees",
    "mix_experts",
    "next_frontier",
    "pack_grouped",
    "prepare_attention",
    "prepare_gated_delta",
    "prepare_latent_rope",
    "prepare_rope",
    "process_logits",
    "rank_candidates",
    "remember_suffixes",
    "rms_norm",
    "sample",
    "soft_cap",
    "split_budget",
    "take_rows",
    "top_logprobs",
]
