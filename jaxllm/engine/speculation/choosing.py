"""From the `speculate` option to what the engine drafts with."""

import os
from typing import Any, cast

from jaxllm.checkpoint.loading import load
from jaxllm.engine.limits import Speculate
from jaxllm.errors import InputError, attributed_to
from jaxllm.hub.download import locate
from jaxllm.model.transformer import Model
from jaxllm.tokenizer import own_tokenizer

_SAMPLE = "Do two tokenizers agree?\n    print(1234.5)  # Très bien, 谢谢"


def check_draft_exists(speculate: str | os.PathLike | Model | None) -> None:
    if isinstance(speculate, Model | None) or speculate == "ngram":
        return
    with attributed_to("speculate"):
        try:
            locate(speculate, None)
        except (ValueError, FileNotFoundError) as error:
            raise type(error)(f'speculate must be "ngram" or a draft model: {error}') from error


def choose_drafter(
    speculate: str | os.PathLike | Model | None, model: Model, tokenizer: Any | None
) -> Speculate:
    if speculate is None or speculate == "ngram":
        return cast(Speculate, speculate)
    if not isinstance(speculate, Model):
        speculate = load(speculate, mesh=model.mesh, dtype=model.dtype, kernels=model.kernels)
    if tokenizer is not None and (own := own_tokenizer(speculate.config)) is not None:
        ours, theirs = (each.encode(_SAMPLE, add_special_tokens=False) for each in (tokenizer, own))
        if ours != theirs:
            raise InputError("the draft model in speculate has another tokenizer than the model", "speculate")
    return speculate
