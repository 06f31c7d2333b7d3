"""SentencePiece's tokenizer.model to a tokenizer that gives the same ids."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from jaxllm.tokenizer.merges import merges_of


def convert_sentencepiece(path: Path, settings: Mapping[str, Any]) -> tuple[Tokenizer, dict[str, Any]]:
    """The tokenizer, and defaults for `settings`, which are those of tokenizer_config.json."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto, kinds = ModelProto(), ModelProto.SentencePiece
    try:
        proto.ParseFromString(path.read_bytes())
    except DecodeError:
        proto.Clear()
    if not proto.pieces:
        raise ValueError(f"{path.name} is not a SentencePiece model; use a folder with a tokenizer.json")
    # A chat model often gives its markup the ids of unused pieces.
    renamed = {int(n): token["content"] for n, token in settings.get("added_tokens_decoder", {}).items()}
    pieces = [renamed.get(n, piece.piece) for n, piece in enumerate(proto.pieces)]
    tokenizer = Tokenizer(_model(proto, pieces))
    _set_pipeline(tokenizer, proto, settings)
    tokenizer.add_tokens(
        [
            AddedToken(text, normalized=False, special=piece.type != kinds.USER_DEFINED)
            for text, piece in zip(pieces, proto.pieces, strict=True)
            if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
        ]
    )
    ids = {name: getattr(proto.trainer_spec, f"{name}_id") for name in ("bos", "eos", "unk")}
    defaults: dict[str, Any] = {f"{name}_token": pieces[n] for name, n in ids.items() if n >= 0}
    return tokenizer, defaults | {"add_bos_token": True}


def _model(proto: Any, pieces: list[str]) -> models.Model:
    spec = proto.trainer_spec
    scored = [(text, piece.score) for text, piece in zip(pieces, proto.pieces, strict=True)]
    if spec.model_type not in (spec.BPE, spec.UNIGRAM) or spec.treat_whitespace_as_suffix:
        raise ValueError("tokenizer.model must be a BPE or unigram model whose pieces start with their space")
    if spec.model_type == spec.UNIGRAM:
        return models.Unigram(scored, spec.unk_id, spec.byte_fallback)
    ranks = {
        text: -score
        for (text, score), piece in zip(scored, proto.pieces, strict=True)
        if piece.type == piece.NORMAL
    }
    vocab = {text: n for n, text in enumerate(pieces)}
    return models.BPE(
        vocab,
        merges_of(ranks),
        unk_token=pieces[spec.unk_id],
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
    )


def _set_pipeline(tokenizer: Tokenizer, proto: Any, settings: Mapping[str, Any]) -> None:
    spec = proto.normalizer_spec
    prefix = (
        spec.add_dummy_prefix if settings.get("add_prefix_space") is None else settings["add_prefix_space"]
    )
    steps: list[Any] = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    # `legacy` is transformers' word for a prefix space after each special token too.
    if prefix and not settings.get("legacy", True):
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif prefix:
        steps.append(normalizers.Prepend("▁"))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    strip = [decoders.Strip(" ", 1, 0)] if prefix else []
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
