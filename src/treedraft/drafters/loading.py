"""From the `draft` option to drafters."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from treedraft.drafters.base import Context, Drafter
from treedraft.drafters.block import BlockConfig, BlockDrafter
from treedraft.drafters.draft_model import DraftModel
from treedraft.drafters.eagle import Eagle1, Eagle3
from treedraft.drafters.formats import block, detection, eagle
from treedraft.drafters.mtp import Mtp, mtp_config, mtp_name
from treedraft.drafters.ngram import Ngram
from treedraft.drafters.shape import Shape
from treedraft.errors import TreedraftError
from treedraft.limits import MAX_DEPTH
from treedraft.models.checkpoint import Checkpoint
from treedraft.models.config import check_not_next_n, with_overrides
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.models.geometry import ModelConfig
from treedraft.models.source import Source
from treedraft.options import Options

_SPARE = ("verifier_norm.weight", "verifier_lm_head.weight")  # speculators keeps these for training


class Opened(NamedTuple):
    """A drafter that has passed its checks, and whose weights have not been loaded."""

    load: Callable[[Context], Drafter]
    max_depth: int = MAX_DEPTH
    model: ModelFiles | None = None  # if it is a whole language model


def open_drafters(options: Options, target: ModelFiles, shape: Shape | None) -> list[Opened]:
    """Checks the drafters against the target and the tree, before any weights are loaded."""
    names = options.drafters
    if options.draft_config_overrides is not None and "mtp" in names and set(names) <= {"mtp", "ngram"}:
        raise TreedraftError("An MTP layer has its model's config. Use config_overrides, not draft_config_overrides.")
    if all(name == "ngram" for name in names):
        for option in ("draft_window", "draft_config_overrides"):
            if getattr(options, option) is not None:
                raise TreedraftError(f"{option} needs a neural drafter, and draft is {options.draft!r}. Leave it out.")
        if shape and shape.paths:
            raise TreedraftError(
                f"A static tree needs a neural drafter, and draft is {options.draft!r}. Use a dynamic tree."
            )
    opened = [Opened(Ngram) if name == "ngram" else _open(name, options, target) for name in names]
    if shape and opened and shape.depth > (deepest := max(each.max_depth for each in opened)):
        raise TreedraftError(
            f"The tree has depth {shape.depth}, and the drafter's block holds {deepest} drafts. Lower the depth."
        )
    return opened


def _open(name: str | os.PathLike[str], options: Options, target: ModelFiles) -> Opened:
    if name == "mtp":
        return _own_layer(target, options.draft_window)
    source = Source(name)
    try:
        saved = ModelFiles(source, source.read_config(), target.random_weights)
    except TreedraftError as error:
        raise TreedraftError(f"{error} A drafter is ngram, mtp, none, a hub name or a folder.") from error
    check_not_next_n(saved.raw, saved.name)
    tensors = saved.tensor_names()
    try:
        raw = with_overrides(
            detection.flattened(saved.raw),
            options.draft_config_overrides,
            "draft_config_overrides",
            detection.OPTIONAL_KEYS,
        )
        files, family = replace(saved, raw=raw), detection.detect(raw, tensors)
        if family == "eagle1":
            return _trained_on_features(Eagle1, eagle.eagle1(raw, target.config), files, options.draft_window)
        if family == "eagle3":
            return _trained_on_features(Eagle3, eagle.eagle3(raw, target.config, tensors), files, options.draft_window)
        if family == "block":
            return _trained_on_features(BlockDrafter, block.block(raw, target.config), files, options.draft_window)
    except TreedraftError as error:
        raise TreedraftError(f"{source.name} cannot draft for {target.name}: {error}") from None
    return _draft_model(files, options.draft_window)


def _own_layer(target: ModelFiles, window: int | None) -> Opened:
    prefix = f"{mtp_name(target.config)}."
    return _trained_on_features(Mtp, mtp_config(target), target, window, lambda name: not name.startswith(prefix))


def _trained_on_features(
    family: Callable[..., Drafter],
    config: Any,
    files: ModelFiles,
    window: int | None,
    is_spare: Callable[[str], bool] = _SPARE.__contains__,
) -> Opened:
    def load(context: Context) -> Drafter:
        checkpoint = _checkpoint(files, context, config.layers, is_rounded=True)
        drafter = family(context, checkpoint, replace(config, layers=config.layers.with_window(window)))
        checkpoint.finish(is_spare)
        return drafter

    return Opened(load, config.max_depth if isinstance(config, BlockConfig) else MAX_DEPTH)


def _draft_model(files: ModelFiles, window: int | None) -> Opened:
    config = files.config.with_window(window)

    def load(context: Context) -> Drafter:
        # FP8 is coarser than the CPU's int8, and its errors would add up over this many layers.
        checkpoint = _checkpoint(files, context, config, is_rounded=context.device.type == "cpu")
        return DraftModel(context, Decoder(checkpoint, config, context.sequences.pages))

    return Opened(load, model=files)


def _checkpoint(files: ModelFiles, context: Context, layers: ModelConfig, *, is_rounded: bool) -> Checkpoint:
    try:
        layers.check_divides(context.target.ranks.count)
    except TreedraftError as error:
        raise TreedraftError(f"In the drafter {files.name}, {error}") from None
    checkpoint = files.checkpoint(context.device, context.dtype, layers.stored_dtype, context.target.ranks)
    checkpoint.is_rounded = is_rounded
    return checkpoint
