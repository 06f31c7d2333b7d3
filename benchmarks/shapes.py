"""Workloads that no tiling was tuned for, each beside an H100's limit and the nearest tuned workload.

    python benchmarks/shapes.py [NAME ...]

The limit is bytes over the memory's bandwidth, or operations over the tensor cores' burst rate where that
takes longer, for the matmuls and for attention.
"""

import argparse
import dataclasses
import math

import numpy as np

import jaxllm
from jaxllm.bench import WORKLOADS, run_workloads
from jaxllm.checkpoint.configuration import read_blueprint
from jaxllm.model.linear import LinearSpec
from jaxllm.model.placement import place
from jaxllm.model.specs import describe

BYTES_A_SECOND, OPERATIONS_A_SECOND = 3.1e12, 790e12

# A name -> the nearest tuned workload, and how it differs. Neighbours share their weights.
CASES = {
    "single": ("single", {}),
    "batch 3": ("single", {"prompts": 3}),
    "context 16,384": ("single", {"prompt_tokens": 16384, "repeats": 1}),
    "groups of 32": ("single", {"group_size": 32}),
    "Qwen2.5-7B": ("single", {"model": "qwen2.5-7b"}),
    "Qwen2.5-32B": ("single", {"model": "qwen2.5-32b", "repeats": 1}),
    "batch-16": ("batch-16", {}),
    "batch 24": ("batch-16", {"prompts": 24}),
    "batch-64": ("batch-64", {}),
    "batch 100": ("batch-64", {"prompts": 100}),
    "single-0.6b": ("single-0.6b", {}),
    "1.5B, batch 24": ("single-0.6b", {"model": "qwen2.5-1.5b", "prompts": 24}),
    "single-gemma": ("single-gemma", {}),
    "LoRA 32, batch 3": ("single-gemma", {"lora_rank": 32, "prompts": 3}),
}


def limit_seconds(workload):
    def at_best(size, operations):
        return np.maximum(size / BYTES_A_SECOND, operations / OPERATIONS_A_SECOND)

    config = jaxllm.read_config(workload.model)
    model = place(read_blueprint(config))
    specs, mixers = describe(model, model.placement), [layer.mixer for layer in model.layers]
    weights = sum(
        math.prod(s.shape) for path, s in specs.items() if isinstance(s, LinearSpec) and path != "head"
    )
    int4_bytes = 0.5 + 2.5 / (workload.group_size or 128)  # With a 16-bit scale and a zero point.
    weight_bytes = weights * {None: 2, "fp8": 1, "nvfp4": 0.5 + 1 / 16, "int4": int4_bytes}[workload.quantize]
    head = config.vocab_size * config.hidden_size
    head_bytes = (lambda dim: dim + 4) if workload.kv_dtype == "int8" else (lambda dim: 2 * dim)
    key_bytes = sum(2 * mixer.kv_heads * head_bytes(mixer.head_dim) for mixer in mixers)
    pair_operations = sum(4 * mixer.heads * mixer.head_dim for mixer in mixers)

    prompts, prompt, new = workload.prompts, workload.prompt_tokens, workload.new_tokens
    batch = prompts * workload.n
    prompt_keys, own_keys = prompts * prompt * (new - 1), batch * new * (new - 1) / 2
    return (
        at_best(weight_bytes, 2 * weights * prompts * prompt)
        + at_best(key_bytes * prompts * prompt, pair_operations * prompts * prompt**2 / 2)
        + at_best(weight_bytes, 2 * weights * batch) * (new - 1)
        + at_best(
            key_bytes * (prompt_keys + own_keys), pair_operations * (workload.n * prompt_keys + own_keys)
        )
        + at_best(2 * head, 2 * head * batch) * new
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {'; '.join(CASES)}")
    names = parser.parse_args().names or list(CASES)
    workloads = {name: dataclasses.replace(WORKLOADS[CASES[name][0]], **CASES[name][1]) for name in names}
    gaps = {}
    print(f"{'':16}{'tok/s':>9}{'limit':>9}{'time / limit':>14}{'against the tuned':>19}")
    for result in run_workloads(workloads.items(), {}, {}):
        name, speed = result["name"], result["tokens_per_second"]
        gap = gaps[name] = result["seconds"] / limit_seconds(workloads[name])
        tuned = gaps.get(CASES[name][0], math.nan)
        print(f"{name:16}{speed:9,.0f}{speed * gap:9,.0f}{gap:14.2f}{gap / tuned:19.2f}", flush=True)
