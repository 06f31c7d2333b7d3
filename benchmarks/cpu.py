"""Speed on CPU, beside transformers on the same cores. Needs PyTorch.

    python benchmarks/cpu.py [--model HuggingFaceTB/SmolLM2-135M-Instruct]
    python benchmarks/cpu.py --model ibm-granite/granite-3.1-1b-a400m-instruct  # A mixture of experts.

A step's time is the difference between a long and a short generation. The rest of the short one is the
prompts'. On a busy machine, pin the process to one core with `taskset` and pass `--cpu-time`.
"""

import argparse
import functools
import gc
import time

import numpy as np
import torch
import transformers

import jaxllm

BATCHES, PROMPT_TOKENS, SHORT, LONG = (1, 8), 64, 4, 36


def milliseconds(generate, batch, clock=time.perf_counter):
    """Of a step, and of the prompts."""
    random = np.random.default_rng(0)

    def seconds(new_tokens):
        prompts = random.integers(100, 1000, (batch, PROMPT_TOKENS))
        start = clock()
        generate(prompts, new_tokens)
        return clock() - start

    seconds(SHORT)
    short, long = np.min([(seconds(SHORT), seconds(LONG)) for _ in range(3)], axis=0)
    step = (long - short) / (LONG - SHORT)
    return 1e3 * step, 1e3 * (short - (SHORT - 1) * step)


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
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES)
    parser.add_argument("--cpu-time", action="store_true", help="count the process's time on a core")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    columns = [f"{kind} at batch {batch}" for batch in arguments.batches for kind in ("step", "prompts")]
    print(f"{'ms':24}", *(f"{column:>20}" for column in columns))
    for label in arguments.engines:
        generate = ENGINES[label](arguments.model)
        times = [each for batch in arguments.batches for each in milliseconds(generate, batch, clock)]
        print(f"{label:24}", *(f"{each:20.1f}" for each in times), flush=True)
        del generate  # Two models may not fit.
        gc.collect()
