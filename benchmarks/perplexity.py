"""How much each quantiser raises a model's perplexity.

By default the text is the Python language reference that ships with the interpreter: AWQ is calibrated on
its first half, and perplexity is measured on what its second half does not repeat.

    python benchmarks/perplexity.py [--model ID] [--calibration FILE --text FILE]
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np

import jaxllm
from jaxllm.tokenizer import own_tokenizer

ROW_TOKENS = 512


def python_reference():
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    middle = len(paragraphs) // 2
    return "\n\n".join(paragraphs[:middle]), "\n\n".join(paragraphs[middle:])


def spread_rows(tokenizer, text, count):
    tokens = np.array(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // ROW_TOKENS * ROW_TOKENS].reshape(-1, ROW_TOKENS)
    return rows[:: max(len(rows) // count, 1)][:count]


def perplexity(model, rows):
    return float(np.exp(-np.mean([jaxllm.score(model, row[None]) for row in rows])))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", type=Path, help="a text file to calibrate AWQ on")
    parser.add_argument("--text", type=Path, help="a text file to measure on")
    parser.add_argument("--rows", type=int, default=16, help="rows of 512 tokens taken from each text")
    parser.add_argument("--group-size", type=int, default=128, help="of integers")
    options = parser.parse_args()

    model = jaxllm.load(options.model)
    tokenizer = own_tokenizer(model.config)
    calibration, held_out = (
        spread_rows(tokenizer, file.read_text(encoding="utf-8") if file else default, options.rows)
        for file, default in zip((options.calibration, options.text), python_reference(), strict=True)
    )
    base = perplexity(model, held_out)
    print(f"{model.dtype.name:14}{base:8.3f}  on {held_out.size} tokens", flush=True)
    rises = {}
    for name, to, text in (
        ("int8", "int8", None),
        ("fp8", "fp8", None),
        ("nvfp4", "nvfp4", None),
        ("int4", "int4", None),
        ("int4, AWQ", "int4", calibration),
    ):
        start = time.perf_counter()
        group_size = options.group_size if to.startswith("int") else None
        quantized = jax.block_until_ready(jaxllm.quantize(model, to, text, group_size=group_size))
        seconds = time.perf_counter() - start
        rises[name] = perplexity(quantized, held_out) - base
        print(
            f"{name:14}{base + rises[name]:8.3f}  {rises[name]:+.3f}  quantised in {seconds:.0f} s",
            flush=True,
        )
    print(f"AWQ's rise is {rises['int4, AWQ'] / rises['int4']:.2f} of round-to-nearest's")


if __name__ == "__main__":
    main()
