"""Decoding speed on CPU, beside transformers on the same cores. Needs PyTorch.

    python benchmarks/cpu.py [--model HuggingFaceTB/SmolLM2-135M-Instruct]

A step's time is the difference between a long and a short generation, so the prompt is left out.
"""

import argparse
import functools
import time

import numpy as np
import torch
import transformers

import jaxllm

BATCHES, PROMPT_TOKENS, SHORT, LONG = (1, 8), 64, 4, 36


def milliseconds_a_step(generate, batch):
    random = np.random.default_rng(0)

    def seconds(new_tokens):
        prompts = random.integers(100, 1000, (batch, PROMPT_TOKENS))
        start = time.perf_counter()
        generate(prompts, new_tokens)
        return time.perf_counter() - start

    seconds(SHORT)
    short, long = np.min([(seconds(SHORT), seconds(LONG)) for _ in range(3)], axis=0)
    return 1e3 * (long - short) / (LONG - SHORT)


def with_jaxllm(name, **options):
    llm = jaxllm.LLM(name, progress=False, **options)
    return lambda prompts, count: llm.generate(
        prompts.tolist(), max_tokens=count, temperature=0, ignore_eos=True
    )


def with_transformers(name, dtype):
    return on_transformers(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype))


def on_transformers(model):
    def generate(prompts, count):
        ids = torch.from_numpy(prompts).to(model.device)
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
        )

    return generate


ENGINES = {
    "jaxllm float32": with_jaxllm,
    "jaxllm bfloat16": functools.partial(with_jaxllm, dtype="bfloat16"),
    "jaxllm int4": functools.partial(with_jaxllm, quantize="int4"),
    "transformers float32": functools.partial(with_transformers, dtype=torch.float32),
    "transformers bfloat16": functools.partial(with_transformers, dtype=torch.bfloat16),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    arguments = parser.parse_args()
    print(f"{'ms a step, at batch':24}", *(f"{batch:7}" for batch in BATCHES))
    for label in arguments.engines:
        generate = ENGINES[label](arguments.model)
        print(
            f"{label:24}", *(f"{milliseconds_a_step(generate, batch):7.1f}" for batch in BATCHES), flush=True
        )
