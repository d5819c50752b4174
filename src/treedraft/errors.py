class TreedraftError(ValueError):
    """A model, option or request that cannot be used. The message gives the cause and the remedy."""


class ContextLengthError(TreedraftError):
    """A text that is too long for the model's context."""


class RankError(TreedraftError):
    """One rank of tensor parallelism has failed or died, which ends them all."""
