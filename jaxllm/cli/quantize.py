"""`jaxllm quantize`."""

from typing import Any, BinaryIO

import click

from jaxllm.checkpoint.loading import load
from jaxllm.checkpoint.saving import FORMATS, check_target, save
from jaxllm.cli.options import load_options, source_options
from jaxllm.cli.text import read_lines
from jaxllm.quantization import quantizing
from jaxllm.quantization.corpus import excerpts
from jaxllm.quantization.rounding import PER_CHANNEL


@click.command()
@click.argument("folder")
@source_options
@load_options
@click.option("--calibration", type=click.File("rb"), help="A text file, for AWQ.")
@click.option("--head", is_flag=True, help="Quantise the head too.")
@click.option("--format", type=click.Choice(FORMATS), default=FORMATS[0], show_default=True)
@click.option("--overwrite", is_flag=True, help="Replace a checkpoint in FOLDER.")
def quantize(
    folder: str,
    model: str,
    tokenizer: str | None,
    calibration: BinaryIO | None,
    head: bool,
    format: str,
    overwrite: bool,
    **options: Any,
) -> None:
    """Save the model to FOLDER in int4, or as --quantize says."""
    to, group_size = options.pop("quantize") or "int4", options.pop("group_size")
    check_target(folder, overwrite, format)  # Before the work, which can take hours.
    if format == "hf" and (to not in ("int4", "fp8") or head):
        raise ValueError("--format=hf holds only int4 or fp8, and no quantised head; use --format=orbax")
    if format == "hf" and to == "fp8" and group_size not in (None, PER_CHANNEL):
        raise ValueError("--format=hf holds fp8 only with one scale a row; drop --group-size")
    text = excerpts((0, line) for line in read_lines(calibration)) if calibration else None
    if text is None:  # The float model is then never held.
        options |= {"quantize": to, "group_size": group_size}
    weights = load(model, **options)
    if text is not None or head:
        weights = quantizing.quantize(
            weights, to, text, group_size=group_size, head=head, tokenizer=tokenizer
        )
    save(weights, folder, format=format, tokenizer=tokenizer, overwrite=overwrite)
