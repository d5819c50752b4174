"""From SentencePiece's tokenizer.model to a tokenizer that gives the same ids.

transformers' conversions leave out the model's normalisation, its space before the first word, or its scores.
"""

from collections.abc import Mapping
from typing import Any

from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

ModelProto = sentencepiece_model_pb2.ModelProto

_SPACE = "▁"


def convert(saved: Any, settings: Mapping[str, Any]) -> Tokenizer:
    """From a `ModelProto`. `settings` are those of tokenizer_config.json."""
    trainer, spec, kinds = saved.trainer_spec, saved.normalizer_spec, saved.SentencePiece
    for token, added in settings.get("added_tokens_decoder", {}).items():  # fine-tunes rename spare pieces
        if int(token) < len(saved.pieces):
            saved.pieces[int(token)].piece = added["content"]
    tokenizer = Tokenizer(_model(saved))
    tokenizer.add_tokens(
        [
            AddedToken(each.piece, normalized=False, special=each.type != kinds.USER_DEFINED)
            for each in saved.pieces
            if each.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
        ]
    )
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    has_prefix = spec.add_dummy_prefix and settings.get("add_prefix_space") is not False
    if has_prefix and settings.get("legacy") is False:  # text that follows a special token then gets no space
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
    elif has_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    back = [decoders.Replace(_SPACE, " "), *[decoders.ByteFallback()] * trainer.byte_fallback, decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*back, decoders.Strip(" ", left=1)] if has_prefix else back)
    return tokenizer


def _model(saved: Any) -> Any:
    trainer = saved.trainer_spec
    if trainer.model_type == trainer.UNIGRAM:
        return models.Unigram(
            [(each.piece, each.score) for each in saved.pieces], trainer.unk_id, trainer.byte_fallback
        )
    if trainer.model_type != trainer.BPE:
        raise ValueError("its SentencePiece model is neither BPE nor unigram")
    ids = {each.piece: token for token, each in enumerate(saved.pieces)}
    # SentencePiece joins whichever two neighbours make the piece with the best score.
    pieces = [each.piece for each in sorted(saved.pieces, key=lambda each: -each.score) if each.type == each.NORMAL]
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(len(piece) - 1, 0, -1))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    unknown = saved.pieces[trainer.unk_id].piece
    return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
