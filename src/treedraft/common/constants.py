"""Sizes that the kernels are built around."""

PAGE_SIZE = 64  # tokens in a KV page, and keys in one block of attention

MAX_PATH = 32  # nodes from a root to a leaf
MAX_DEPTH = MAX_PATH - 1
MAX_NODES = 256  # in one request's tree, with its root
MAX_CHILDREN = 16  # of one node
MAX_CANDIDATES = 4095  # drafts scored for one request, of which the best become its tree
MAX_SOURCES = 4  # of drafts in one tree; predictions are always one of them

MAX_ROUND_ROWS = 1024  # in any pass of a round; bounds the scratch for logits and attention
MAX_LOGPROBS = 20
SAMPLE = 32  # most requests of a round whose drafts the planner hears about

SCALE_GRAIN = 16  # the inputs that share a scale are a multiple of this

CONV_TAPS = 4  # of a recurrent layer's convolution
SNAPSHOT_AT = PAGE_SIZE - 2  # the last place in a page that a snapshot has read, since a hit runs the next one again

SUFFIX_CONTEXT = 13  # tokens kept before each remembered one, which with it and its scope fill 64 bytes
SUFFIX_ORDERS = (1, 2, 3, 4, 6, 10)  # the lengths of context by which they are found again
SUFFIX_WAYS = 8  # of the latest that are found by each length
SUFFIX_OWN = 8  # places in a request's own text that vote beside them
SUFFIX_OWN_WEIGHT = 3  # remembered tokens that each of those counts for
SUFFIX_DOUBT = 16  # one of k matches of n tokens is right with odds of about 2 k n to this + k - n
SUFFIX_EXPANSIONS = 32  # most nodes of a tree that get children
SUFFIX_LEAST_SURVIVAL = 1 / 32  # of those nodes

# Raw chances become calibrated ones by a curve in log-odds: three slopes, which meet at 0 and at KNEE, and a shift for
# each depth. The third slope lets the curve level off for a source that is never as right as it is sure.
KNEE = 2.0
CURVE_SLOPES = 3
CURVE_DEPTHS = 4  # deeper nodes share the last shift
CURVE_SIZE = CURVE_SLOPES + CURVE_DEPTHS
SUREST = 1e-4  # raw chances are read as no closer to 0 or 1 than this

# Padding rows and discarded writes land here; no request is given either.
SCRATCH_SLOT = 0
SCRATCH_PAGE = 0


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def pages_behind(window: int) -> int:
    """Whole pages before a request's last that a window needs. A cache hit starts up to two tokens before a page."""
    return pages_for(window + 1)


def window_pages(window: int) -> int:
    """The most that a request needs at once to decode: those, its last, and one that a step in flight may reach."""
    return pages_behind(window) + 2
