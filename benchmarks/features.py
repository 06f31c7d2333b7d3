"""Each feature on an input and on ten times as much, and the start-up of a process.

    python benchmarks/features.py [--shape SHAPE]

The default is two narrow random layers with SmolLM2's vocabulary and tokenizer, so that whatever is not the
layers stands out. Every time is that of a second call, after the first has compiled.
"""

import argparse
import subprocess
import sys
import time

import jax
import numpy as np

import jaxllm

SMOLLM2, VOCAB, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152, jax.random.key(0)
SMALL = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 40960,
}
RANDOM = np.random.default_rng(0)
STOPS = [f"no such text {number}" for number in range(16)]
PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.5}
PROCESSES = {
    "import jax": ["-c", "import jax"],
    "import jaxllm": ["-c", "import jaxllm"],
    "jaxllm --help": ["-m", "jaxllm", "--help"],
    "jaxllm info": ["-m", "jaxllm", "info"],
    "jaxllm generate, 8 tokens": ["-m", "jaxllm", "generate", "Hello", "--max-tokens=8"],
}


def ids(*shape):
    return RANDOM.integers(VOCAB, size=shape)


def features(model):
    """A name, the smaller size, and a function of the size."""
    llm = jaxllm.LLM(model, tokenizer=SMOLLM2, max_len=33000, progress=False)

    def generate(prompts, new, **options):
        return llm.generate(ids(prompts, 20).tolist(), max_tokens=new, ignore_eos=True, **options)

    def by_hand(steps):
        logits, cache = jaxllm.prefill(model, jaxllm.init_cache(model, 1, 20 + steps), ids(1, 20))
        for key in jax.random.split(KEY, steps):
            logits, cache = jaxllm.decode(model, cache, jaxllm.sample(logits, key))
        return logits

    def prefill(length):
        return jaxllm.prefill(model, jaxllm.init_cache(model, 1, length), ids(1, length))

    gradient = jax.jit(jax.grad(lambda model, tokens: jaxllm.score(model, tokens).mean()))
    yield "LLM.generate, prompts", 40, lambda size: generate(size, 8)
    yield "  with top-k and top-p", 40, lambda size: generate(size, 8, top_k=50, top_p=0.9)
    yield "  with penalties", 40, lambda size: generate(size, 8, **PENALTIES)
    yield "  with top_logprobs", 40, lambda size: generate(size, 8, top_logprobs=5)
    yield "LLM.generate, n", 40, lambda size: generate(1, 8, n=size)
    yield "LLM.generate, new tokens", 100, lambda size: generate(1, size)
    yield "  with 16 stop strings", 100, lambda size: generate(1, size, stop=STOPS)
    yield "  with penalties", 100, lambda size: generate(1, size, **PENALTIES)
    yield "LLM.stream, new tokens", 100, lambda size: list(llm.stream("Hi", max_tokens=size, ignore_eos=True))
    yield "LLM.beam_search, new tokens", 30, lambda size: llm.beam_search("Hi", max_tokens=size)
    yield "LLM.generate, prompt tokens", 3277, lambda size: llm.generate(ids(1, size).tolist(), max_tokens=1)
    yield "LLM.score, tokens", 1000, lambda size: llm.score(ids(1, size).tolist())
    yield (
        "generate, new tokens",
        100,
        lambda size: jaxllm.generate(model, ids(1, 20), None, KEY, max_tokens=size),
    )
    yield "decode and sample, steps", 100, by_hand
    yield "prefill, tokens", 3277, prefill
    yield "score, tokens", 1000, lambda size: jaxllm.score(model, ids(1, size))
    yield "score's gradient, tokens", 1000, lambda size: gradient(model, ids(1, size))


def seconds(action, *arguments, **options):
    for _ in range(2):
        started = time.perf_counter()
        jax.block_until_ready(action(*arguments, **options))
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", help="random weights of this shape")
    shape = parser.parse_args().shape or SMALL
    for name, arguments in PROCESSES.items():
        took = seconds(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        print(f"{name:30}{took:14.2f} s", flush=True)
    for name, size, action in features(jaxllm.init(shape, KEY)):
        small, large = seconds(action, size), seconds(action, 10 * size)
        print(f"{name:30}{size:6}{small:8.2f} s   ten times:{large:7.2f} s ({large / small:.1f})", flush=True)
