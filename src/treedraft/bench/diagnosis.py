"""What limits the speed-up: the obstacle whose removal would raise it most, by this run's figures."""

from dataclasses import dataclass
from typing import NamedTuple

from treedraft.bench.figures import Phases
from treedraft.bench.story import Story
from treedraft.bench.units import figure, seconds


class Obstacle(NamedTuple):
    name: str
    evidence: str
    without: str  # completes "With ..., the speed-up would be"
    speed_up: float
    remedy: str


@dataclass(frozen=True)
class Diagnosis:
    tokens_per_round: float
    round_cost: float  # in plain steps
    obstacles: list[Obstacle]  # the worst first

    @property
    def speed_up(self) -> float:
        return self.tokens_per_round / self.round_cost

    @property
    def was_disturbed(self) -> bool:
        """A round does all of a plain step's work, so it is clearly cheaper only if the machine's pace changed."""
        return self.round_cost < 0.9


def diagnose(story: Story, plain: Phases, speculative: Phases) -> Diagnosis:
    rounds, step, whole = story.rounds, plain.round_seconds, speculative.round_seconds
    gain, cost = sum(each.count for each in rounds) / len(rounds), whole / step
    drafting = speculative.catch_up_seconds + speculative.draft_seconds
    drafted = [each for each in rounds if each.depth]
    if not drafted:
        evidence = f"None of the {len(rounds)} rounds verified a draft, so each gained one token."
        remedy = "Add a drafter or a prediction that suits this text, or pin --tree to see what is proposed."
        return Diagnosis(gain, cost, [Obstacle("a lack of drafts", evidence, "", gain / cost, remedy)])

    def saving(time: float) -> float:
        return gain * step / (whole - max(time, 0))

    # The last round could have gained no more than the reply had left.
    possible = sum(len(each.accepted) if each.is_last else each.depth for each in rounds)
    accepted = sum(len(each.accepted) for each in rounds)
    drafted_gain = sum(each.count for each in drafted) / len(drafted)
    drafted_time = sum(each.timing.draft_seconds + each.timing.verify_seconds for each in drafted) / len(drafted)
    obstacles = [
        Obstacle(
            "acceptance",
            f"The trees were deep enough for {possible} drafts to be accepted, and {accepted} were.",
            "every tree accepted to its full depth",
            (gain + (possible - accepted) / len(rounds)) / cost,
            "A drafter that is closer to this model, or a prediction, would help.",
        ),
        Obstacle(
            "the time spent drafting",
            f"Drafting took {seconds(drafting)} of a round's {seconds(whole)}.",
            "free drafts",
            saving(drafting),
            "A smaller drafter would help, or ngram where the reply copies text.",
        ),
        Obstacle(
            "the cost of verifying",
            f"Verifying {figure(speculative.rows)} rows took {seconds(speculative.verify_seconds)}, "
            f"and plain decoding's one row {seconds(plain.verify_seconds)}.",
            "a tree as cheap as one row",
            saving(speculative.verify_seconds - plain.verify_seconds),
            "Smaller trees would help, or a device with more arithmetic to spare.",
        ),
        Obstacle(
            "the time between rounds",
            f"{seconds(speculative.other_seconds)} of a round's {seconds(whole)} was neither drafting nor verifying.",
            "no time between rounds",
            saving(speculative.other_seconds),
            "The model is so quick that the host's own work shows.",
        ),
    ]
    if len(drafted) < len(rounds):
        obstacles.append(
            Obstacle(
                "a lack of drafts",
                f"{len(rounds) - len(drafted)} of {len(rounds)} rounds verified no draft: none was found, "
                "or none was worth its cost.",
                "every round like those that had drafts",
                drafted_gain * step / (drafted_time + speculative.catch_up_seconds + speculative.other_seconds),
                "Another drafter, or a prediction, would fill those rounds.",
            )
        )
    return Diagnosis(gain, cost, sorted(obstacles, key=lambda each: -each.speed_up))
