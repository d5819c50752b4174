import torch
from torch import Tensor

from treedraft.kernels.dispatch import operation
from treedraft.kernels.tables import Candidates, Sequences

LONGEST_MATCH = 16
# A match of n tokens goes on for one more with odds of about n (n + 1) to DOUBT.
DOUBT = 8


@operation
def match_ngrams(slots: Tensor, sequences: Sequences, depth: int, num_matches: int) -> Candidates:
    """Continues each slot's text as it went on at the places that end most like it, the latest among equals.

    Candidate `level * num_matches + m` is match m's token at that level. Matches share a node for as long as they
    agree, and vote with a weight that doubles with each matched token.
    """
    cells = [
        _trie(
            _continuations(sequences.tokens[slot, : int(sequences.lengths[slot]) + 1], depth, num_matches),
            depth,
            num_matches,
        )
        for slot in slots.tolist()
    ]
    tokens, parents, chances = torch.tensor(cells, dtype=torch.float64, device=slots.device).unbind(2)
    return Candidates(tokens.int(), parents.int(), chances.float())


def _continuations(text: Tensor, depth: int, count: int) -> list[tuple[int, list[int]]]:
    """The best matches' lengths, and the `depth` tokens that follow each."""
    root = len(text) - 1
    ends = (text[:root] == text[root]).nonzero()
    back = torch.arange(min(LONGEST_MATCH, root), device=text.device)
    lengths = ((ends >= back) & (text[(ends - back).clamp(min=0)] == text[root - back])).cumprod(1).sum(1)
    best = sorted(zip(lengths.tolist(), ends[:, 0].tolist(), strict=True), reverse=True)[:count]
    # A continuation that reaches the root starts over: the text is then taken to repeat.
    return [(length, text[end + 1 + torch.arange(depth) % (root - end)].tolist()) for length, end in best]


def _trie(matches: list[tuple[int, list[int]]], depth: int, width: int) -> list[tuple[int, int, float]]:
    """Token, parent and chance of each candidate. A node belongs to the best match that passes through it."""
    cells = [(-1, -1, 0.0)] * (depth * width)
    for index, (length, tokens) in enumerate(matches):
        voters = list(range(len(matches)))
        for level, token in enumerate(tokens):
            agreeing = [voter for voter in voters if matches[voter][1][level] == token]
            if agreeing[0] == index:
                share = sum(2 ** matches[m][0] for m in agreeing) / sum(2 ** matches[m][0] for m in voters)
                odds = (length + level) * (length + level + 1)
                parent = (level - 1) * width + voters[0] if level else -1
                cells[level * width + index] = token, parent, share * odds / (odds + DOUBT)
            voters = agreeing
    return cells
