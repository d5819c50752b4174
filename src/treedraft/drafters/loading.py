from collections.abc import Callable

from treedraft import checks
from treedraft.drafters.base import Context, Drafter
from treedraft.drafters.draft_model import DraftModel
from treedraft.drafters.eagle import Eagle3, Eagle3Config
from treedraft.drafters.ngram import Ngram
from treedraft.drafters.vocabulary import check_same_tokenizer
from treedraft.errors import TreedraftError
from treedraft.models.config import parse_layers
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.models.source import Source
from treedraft.options import Options


def open_drafter(options: Options, target: ModelFiles) -> Callable[[Context], Drafter] | None:
    """Checks the drafter against the target before any weights are read, and returns the function that loads it."""
    if options.draft == "none":
        return None
    if options.draft == "ngram":
        return Ngram
    files = ModelFiles.open(Source(options.draft), None, "draft_config_overrides", target.random_weights)
    if "draft_vocab_size" not in files.raw:
        check_same_tokenizer(files, target)
        return lambda context: DraftModel(
            context,
            Decoder(
                files.checkpoint(context.device, context.dtype, files.config.stored_dtype),
                files.config,
                context.sequences.pages,
            ),
        )
    layers, depth = parse_layers(files.raw, "llama", files.name), target.config.num_layers
    if layers.vocab_size != target.config.vocab_size or layers.hidden_size != target.config.hidden_size:
        raise TreedraftError(f"{files.name} was trained for another model than {target.name}.")
    config = Eagle3Config(
        layers, (2, depth // 2, depth - 3), checks.integer("draft_vocab_size", files.raw["draft_vocab_size"], 1)
    )
    return lambda context: Eagle3(context, files.checkpoint(context.device, context.dtype, layers.stored_dtype), config)
