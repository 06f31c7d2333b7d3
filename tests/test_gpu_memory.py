"""Really running out of a GPU's memory, in a process that may use only a little of it."""

import os
import subprocess
import sys

import pytest

START = """
import jax, jax.numpy as jnp, numpy as np, jaxllm

def fill_memory():
    stats, arrays = jax.devices()[0].memory_stats, []
    while stats()["bytes_limit"] - stats()["bytes_in_use"] > 2**26:
        arrays.append(jnp.zeros(2**24, jnp.uint8).block_until_ready())
    return arrays

key, prompts = jax.random.key(0), [[1] * 8000]
shape = {"model_type": "llama", "hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 8192}
shape |= {"num_hidden_layers": 2, "vocab_size": 1024, "max_position_embeddings": 32768}
model = jaxllm.init(shape, key, quantize="int4")
llm = jaxllm.LLM(model, cache_tokens=16384, max_batch_tokens=8192, progress=False)
try:
    jax.block_until_ready([{}])
except (MemoryError, ValueError) as error:
    print(error)
full = None
llm.update(model)
print(len(llm.generate([[1]], max_tokens=3, ignore_eos=True)[0].tokens), "tokens afterwards")
"""
CASES = {
    "It would fit with": "jaxllm.init('llama-3.1-8b', key)",
    "lower batch or max_len": "jaxllm.init_cache(model, 64, 32768)",
    "lower n or max_tokens": "jaxllm.generate(model, np.ones((64, 8), int), None, key, max_tokens=30000)",
    "fewer rows": "jaxllm.score(model, np.ones((512, 512), int))",
    "room for a step": "llm.stats, full := fill_memory(), llm.generate(prompts)",
    "room for the KV cache": "llm.stats, llm.release(), full := fill_memory(), llm.update(model)",
}


@pytest.mark.gpu
@pytest.mark.parametrize("advice", CASES)
def test_the_error_says_what_to_lower_and_the_process_goes_on(advice):
    script = START.replace("[{}]", f"[{CASES[advice]}]")
    limit = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.015", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    limit["XLA_FLAGS"] = ""  # With autotuning, the default, XLA finds out about `score` before it returns.
    ran = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | limit, capture_output=True, text=True, timeout=120
    )
    assert ran.stdout.endswith("3 tokens afterwards\n"), ran.stderr[-1500:]
    assert advice in ran.stdout
