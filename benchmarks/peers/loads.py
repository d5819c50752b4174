"""What is timed. Each load knows what it needs of an engine, how to warm one up, and how to take a sample."""

import functools
import random
import time
from dataclasses import dataclass

PRECISION = 0.01
_SPARE_TOKENS = 4096  # in a cache, since no engine fills its last pages
_ROUNDING = 128  # tokens by which a request may hold more than its text: a page, and its drafts


@functools.cache
def text(length, seed, vocab_size):
    return random.Random(f"{length} {seed}").choices(range(vocab_size), k=length)


def seconds(engine, prompts, lengths, temperature=0.0):
    began = time.perf_counter()
    replies = engine.generate(prompts, lengths, temperature)
    taken = time.perf_counter() - began
    assert list(map(len, replies)) == lengths, "a reply has another length than was asked for"
    return taken


def is_settled(samples):
    """Whether the median has another sample within `PRECISION` of it."""
    ordered, count = sorted(samples), len(samples)
    pairs = [ordered[stop - 1 : stop + 1] for stop in {count // 2, (count + 1) // 2} if 0 < stop < count]
    return any(high - low <= PRECISION * low for low, high in pairs)


def measure(load, engine):
    least, most = load.repeats
    load.prime(engine)
    samples = []
    while len(samples) < least or (len(samples) < most and not is_settled(samples)):
        samples.append(load.sample(engine))
    return samples


@dataclass(frozen=True)
class Step:
    """Milliseconds a step or round: the time of long replies less that of short ones, to prompts that are cached.

    The short ones last until all requests run. A random drafter is hardly ever right, so a round gives one token.
    """

    requests: int
    length: int
    short: int
    long: int
    prefix: int = 0  # further tokens, which all share
    repeats: tuple[int, int] = (2, 5)  # the fewest samples, and the most

    @property
    def max_len(self):
        return self.prefix + self.length + self.long

    @property
    def cache_tokens(self):
        return self.prefix + self.requests * (self.length + self.long + _ROUNDING) + _SPARE_TOKENS

    def prompts(self, engine):
        prefix = text(self.prefix, "shared", engine.vocab_size)
        return [prefix + text(self.length, index, engine.vocab_size) for index in range(self.requests)]

    def prime(self, engine):
        prompts = self.prompts(engine)
        if self.prefix:  # alone, so that the others find it whole
            seconds(engine, prompts[:1], [1])
        seconds(engine, prompts, [4] * self.requests)

    warm_up = prime

    def sample(self, engine):
        prompts = self.prompts(engine)
        short, long = (seconds(engine, prompts, [each] * self.requests) for each in (self.short, self.long))
        return 1e3 * (long - short) / (self.long - self.short)

    def run_once(self, engine):
        seconds(engine, self.prompts(engine), [self.short] * self.requests)


@dataclass(frozen=True)
class FirstToken:
    """Milliseconds of a call that asks for one token after a new prompt."""

    length: int
    repeats: tuple[int, int]
    requests = 1

    @property
    def max_len(self):
        return self.length + 1

    @property
    def cache_tokens(self):
        return self.length + _SPARE_TOKENS

    def prime(self, engine):
        pass

    def sample(self, engine):
        time.sleep(0.02)  # an engine that launches ahead may still be running a step for the call before
        return 1e3 * seconds(engine, [text(self.length, next(engine.seeds), engine.vocab_size)], [1])

    warm_up = run_once = sample


@dataclass(frozen=True)
class Offline:
    """Output tokens/s of one call at temperature 0.6. Prompts and replies have lengths spread evenly over a range."""

    requests: int
    shortest: int
    longest: int
    repeats = 1, 1

    @property
    def max_len(self):
        return 2 * self.longest

    @functools.cached_property
    def cache_tokens(self):
        """The peak if all start at once."""
        pairs = list(zip(self.lengths("prompts"), self.lengths("replies"), strict=True))
        return _SPARE_TOKENS + max(
            sum(prompt + step + _ROUNDING // 2 for prompt, reply in pairs if reply >= step) for _, step in pairs
        )

    def lengths(self, seed):
        span = self.longest - self.shortest
        lengths = [self.shortest + span * index // (self.requests - 1) for index in range(self.requests)]
        return random.Random(seed).sample(lengths, len(lengths))

    def prime(self, engine):
        pass

    def warm_up(self, engine):
        self.sample(engine, divisor=24)

    def sample(self, engine, divisor=1):
        prompts, replies = ([-(-each // divisor) for each in self.lengths(seed)] for seed in ("prompts", "replies"))
        prompts = [text(length, next(engine.seeds), engine.vocab_size) for length in prompts]
        return sum(replies) / seconds(engine, prompts, replies, temperature=0.6)

    run_once = sample
