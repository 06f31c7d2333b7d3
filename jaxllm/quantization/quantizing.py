"""`quantize`: from a float model to one with packed integer weights."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax

from jaxllm.lora import adapters
from jaxllm.model.assembly import disassemble, place_linear, replace_parts, retyped
from jaxllm.model.parameters import Linear, LinearSpec, Model, check_whole
from jaxllm.model.placement import Placement, no_context_mesh
from jaxllm.progress import progress
from jaxllm.quantization.calibration import calibrate
from jaxllm.quantization.corpus import calibration_rows
from jaxllm.quantization.finite import check_finite
from jaxllm.quantization.rounding import ALREADY_QUANTIZED, Rounding, choose_rounding
from jaxllm.tokenizer import Prompt


@no_context_mesh()
def quantize(
    model: Model,
    to: str = "int4",
    calibration: str | Iterable[Prompt] | None = None,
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
        rows = calibration_rows(calibration, tokenizer, model.config)
        check_finite(model)  # Before the search, which can take hours.
        model = calibrate(model, rows, rounding, head)
    else:
        rounded = {
            path: _round(*parts[path], model.placement, rounding) for path in progress(floats, "Quantising")
        }
        model = replace_parts(model, rounded)
    check_finite(model)
    return retyped(model, placement)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _round(spec: LinearSpec, linear: Any, placement: Placement, rounding: Rounding) -> Linear:
    return place_linear(rounding(linear.weight), spec, placement, linear.bias).replace(lora=linear.lora)
