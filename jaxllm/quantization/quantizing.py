"""`quantize`: from a float model to one with packed weights."""

import functools
from collections.abc import Iterable
from typing import Any

import jax

from jaxllm.errors import InputError
from jaxllm.families.settings import head_spec
from jaxllm.lora import adapters
from jaxllm.model.assembly import place_linear, placed
from jaxllm.model.heads import check_predicts_tokens
from jaxllm.model.linear import Linear
from jaxllm.model.sharding import Placement, no_context_mesh
from jaxllm.model.specs import weights, with_weights
from jaxllm.model.transformer import Model, check_whole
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
    """A copy of `model` with its projections in "int4", "int8", "fp8" or "nvfp4"; with `head`, that too.

    Weights are rounded to nearest, or integers are chosen by AWQ if there is `calibration`: a text, or a list
    of texts or of lists of token ids. Text is read with `tokenizer`, or else with the model's own.
    Experts are always rounded to nearest, and those that are quantised already stay as they are.
    """
    check_whole(model)
    rounding = choose_rounding(to or "none", group_size)
    assert rounding is not None
    if calibration is not None and rounding.encoding != "int":
        raise InputError.of_option("calibration", f"is for int4 and int8; {to} is rounded to nearest")
    placement = model.placement
    model = placed(model, placement.automatic)
    if head:
        check_predicts_tokens(model.head)
    if head and model.head is None:
        model = model.replace(head=head_spec(model.config).linear(model.embedding))
    chosen = _chosen(model, head)
    done = [linear for linear in chosen.values() if linear.group_size]
    if len(done) == len(chosen) or (calibration is not None and not all(each.experts for each in done)):
        raise ValueError(ALREADY_QUANTIZED)
    if calibration is not None:
        if adapters(model):
            raise ValueError("calibration rescales what adapters read; merge_lora(model) first")
        rows = calibration_rows(calibration, tokenizer, model.config)
        check_finite(model)  # Before the search, which can take hours.
        model = calibrate(model, rows, rounding, head)
    left = {path: linear for path, linear in _chosen(model, head).items() if not linear.group_size}
    rounded = {path: _round(left[path], model.placement, rounding) for path in progress(left, "Quantising")}
    check_finite(model := with_weights(model, rounded))
    return placed(model, placement)


def _chosen(model: Model, head: bool) -> dict[str, Linear]:
    linears = {path: weight for path, weight in weights(model).items() if isinstance(weight, Linear)}
    return {
        path: linear
        for path, linear in linears.items()
        if (head if path.split(".")[0] == "head" else not linear.exact)
    }


@functools.partial(jax.jit, static_argnums=(1, 2))
def _round(linear: Any, placement: Placement, rounding: Rounding) -> Linear:
    spec = linear.spec(placement)
    return place_linear(rounding(linear.weight), spec, placement, linear.bias).replace(
        order=linear.order, lora=linear.lora
    )
