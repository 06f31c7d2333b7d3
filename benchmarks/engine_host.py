"""The engine's own time and memory on the host, with every device program replaced by one that does nothing.

python benchmarks/engine_host.py
"""

import gc
import time
import tracemalloc
from unittest import mock

import jax
import numpy as np

import jaxllm
from jaxllm.engine.execution.compiler import Compiler
from jaxllm.engine.execution.packing import ForwardShape

VOCAB = 256
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 131072,  # Llama 3.1's, which sets the width of the page table.
}


class Results(np.ndarray):
    def copy_to_host_async(self):
        pass


def idle_program(compiler, shape):
    if isinstance(shape, ForwardShape):
        return lambda weights, pages, hidden, *inputs: (pages, hidden)
    return lambda weights, history, *inputs: (
        history,
        None,
        np.zeros((shape.rows, 3), np.int32).view(Results),
    )


def measure(model, count, prompt_tokens, new_tokens, trace_memory=False):
    """Seconds, steps, and the peak of what the call allocates."""
    llm = jaxllm.LLM(model, max_batch=512, max_batch_tokens=8192, cache_tokens=320_000, progress=False)
    prompts = np.random.default_rng(0).integers(VOCAB, size=(count, prompt_tokens)).tolist()
    llm.generate(prompts[:1], max_tokens=1)
    gc.collect()  # Or this call pays for the objects that earlier ones left.
    if trace_memory:
        tracemalloc.start()
    started = time.perf_counter()
    llm.generate(prompts, max_tokens=new_tokens, ignore_eos=True)
    seconds, (_, peak) = time.perf_counter() - started, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, llm.stats.steps, peak


def main():
    model = jaxllm.init(CONFIG, jax.random.key(0))
    with mock.patch.multiple(Compiler, __getitem__=idle_program, __contains__=lambda *_: True):
        for count in (1, 16, 256, 512):
            seconds, steps, _ = min(measure(model, count, 128, 384) for _ in range(3))
            print(f"{count:6} sequences: {seconds / steps * 1e3:6.3f} ms a step")
        for count in (1000, 10000):
            seconds, _, _ = min(measure(model, count, 32, 16) for _ in range(3))
            _, _, peak = measure(model, count, 32, 16, trace_memory=True)
            print(f"{count:6} prompts:   {seconds:6.3f} s, {peak / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
