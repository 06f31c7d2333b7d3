"""`quantize`: from a float model to one with packed integer weights."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int32

from jaxllm.lora import adapters
from jaxllm.model.assembly import disassemble, place_linear, replace_parts, retyped
from jaxllm.model.config import Config
from jaxllm.model.parameters import Linear, LinearSpec, Model, check_whole
from jaxllm.model.placement import Placement, no_context_mesh
from jaxllm.progress import progress
from jaxllm.quantization.calibration import calibrate
from jaxllm.quantization.rounding import ALREADY_QUANTIZED, Rounding, choose_rounding
from jaxllm.tokenizer import Prompt, encode_prompts, load_tokenizer, own_tokenizer

ROW_TOKENS = 512
MOST_ROWS = 128
FEWEST_TOKENS = 512  # With fewer, the searches fit the text and not the model.


@no_context_mesh()
def quantize(
    model: Model,
    to: str = "int4",
    calibration: str | Sequence[Prompt] | None = None,
    *,
    group_size: int | None = None,
    head: bool = False,
    tokenizer: Any = None,
) -> Model:
    """A copy of `model` with its projections in "int4" or "int8", and its head too if `head` is set.

    Weights are rounded to nearest, or chosen by AWQ if there is `calibration`: a text, or a list of texts
    or of lists of token ids. Text is read with `tokenizer`, or else with the model's own.
    """
    check_whole(model)
    rounding = choose_rounding(to or "none", group_size)
    assert rounding is not None
    placement = model.placement
    model = retyped(model, placement.automatic)
    if head and model.head is None:
        model = model.replace(
            head=Linear(model.embedding), config=dataclasses.replace(model.config, tied_head=False)
        )
    parts = disassemble(model)
    chosen = [
        path for path, (_, part) in parts.items() if isinstance(part, Linear) and (head or path != "head")
    ]
    floats = [path for path in chosen if not parts[path][1].group_size]
    if not floats or (calibration is not None and floats != chosen):
        raise ValueError(ALREADY_QUANTIZED)
    if calibration is not None:
        if adapters(model):
            raise ValueError("calibration rescales what adapters read; merge_lora(model) first")
        return retyped(
            calibrate(model, _rows(calibration, tokenizer, model.config), rounding, head), placement
        )
    rounded = {
        path: _round(*parts[path], model.placement, rounding) for path in progress(floats, "Quantising")
    }
    return retyped(replace_parts(model, rounded), placement)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _round(spec: LinearSpec, linear: Any, placement: Placement, rounding: Rounding) -> Linear:
    return place_linear(rounding(linear.weight), spec, placement, linear.bias).replace(lora=linear.lora)


def _rows(
    calibration: str | Sequence[Prompt], tokenizer: Any, config: Config
) -> Int32[np.ndarray, "rows length"]:
    """All the text, joined and cut into equal rows, of which an even sample is kept."""
    if isinstance(calibration, os.PathLike):
        raise ValueError("calibration is the text itself, not a file: pass its read_text()")
    prompts: list[Any] = [calibration] if isinstance(calibration, str) else list(calibration)
    prompts = [prompt for prompt in prompts if not isinstance(prompt, str) or prompt]
    if any(isinstance(prompt, str) for prompt in prompts):
        tokenizer = own_tokenizer(config) if tokenizer is None else load_tokenizer(tokenizer)
    encoded = encode_prompts(tokenizer, prompts, config.vocab_size)
    tokens = np.array([token for ids in encoded for token in ids], np.int32)
    if len(tokens) < FEWEST_TOKENS:
        raise ValueError(
            f"calibration has {len(tokens)} tokens, but needs at least {FEWEST_TOKENS}: "
            "give the text itself, not a file's name"
        )
    length = min(ROW_TOKENS, config.max_len)
    rows = tokens[: len(tokens) // length * length].reshape(-1, length)
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), MOST_ROWS)).astype(int)]
