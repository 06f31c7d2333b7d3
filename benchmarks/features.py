"""Each feature, through each interface, on an input and on ten times as much.

    python benchmarks/features.py [functions] [llm] [command] [server] [--shape SHAPE] [--tokenizer FOLDER]

The default is two narrow random layers with SmolLM2's vocabulary and tokenizer, so that whatever is not the
layers stands out. Every time is that of a second call, after the first has compiled. The command's times
include the start of its process, and the server's the start of its clients'.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import jax
from server import RANDOM, SMOLLM2, SMOLLM2_VOCAB, compile_plain_steps, start_server, through_the_server

import jaxllm

SMALL = {
    "model_type": "llama",
    "vocab_size": SMOLLM2_VOCAB,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 40960,
}
LIMITS = {"max_len": 33000, "cache_tokens": 2**16}  # A pool that leaves the device to other processes too.
STOPS = [f"no such text {number}" for number in range(16)]
PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.5}


def ids(model, rows, length=20):
    """New ones each time, or the prefix cache would answer."""
    return RANDOM.integers(model.config.vocab_size, size=(rows, length))


# Each part yields a name, the smaller size, and a function of the size; or a name, None and a plain function.


def functions(model, tokenizer):
    key = jax.random.key(0)

    def generate(new):
        return jaxllm.generate(model, ids(model, 1), None, key, max_tokens=new)

    def by_hand(steps):
        logits, cache = jaxllm.prefill(model, jaxllm.init_cache(model, 1, 20 + steps), ids(model, 1))
        for each in jax.random.split(key, steps):
            logits, cache = jaxllm.decode(model, cache, jaxllm.sample(logits, each))
        return logits

    def prefill(length):
        return jaxllm.prefill(model, jaxllm.init_cache(model, 1, length), ids(model, 1, length))

    gradient = jax.jit(jax.grad(lambda model, tokens: jaxllm.score(model, tokens).mean()))
    yield "generate, new tokens", 100, generate
    yield "decode and sample, steps", 100, by_hand
    yield "prefill, tokens", 3277, prefill
    yield "score, tokens", 1000, lambda size: jaxllm.score(model, ids(model, 1, size))
    yield "score's gradient, tokens", 1000, lambda size: gradient(model, ids(model, 1, size))


def llm(model, tokenizer):
    engine = jaxllm.LLM(model, tokenizer=tokenizer, progress=False, **LIMITS)

    def generate(prompts, new, length=20, **options):
        return engine.generate(ids(model, prompts, length), max_tokens=new, ignore_eos=True, **options)

    def stream(new):
        return list(engine.stream(ids(model, 1)[0], max_tokens=new, ignore_eos=True))

    yield "LLM.generate, prompts", 40, lambda size: generate(size, 8)
    yield "  with top-k and top-p", 40, lambda size: generate(size, 8, top_k=50, top_p=0.9)
    yield "  with penalties", 40, lambda size: generate(size, 8, **PENALTIES)
    yield "  with top_logprobs", 40, lambda size: generate(size, 8, top_logprobs=5)
    yield "LLM.generate, n", 40, lambda size: generate(1, 8, n=size)
    yield "LLM.generate, new tokens", 100, lambda size: generate(1, size)
    yield "  with 16 stop strings", 100, lambda size: generate(1, size, stop=STOPS)
    yield "  with penalties", 100, lambda size: generate(1, size, **PENALTIES)
    yield "LLM.stream, new tokens", 100, stream
    yield "LLM.beam_search, new tokens", 30, lambda size: engine.beam_search(ids(model, 1), max_tokens=size)
    yield "LLM.generate, prompt tokens", 3277, lambda size: generate(1, 1, size)
    yield "LLM.score, tokens", 1000, lambda size: engine.score(ids(model, 1, size))


def command(model, tokenizer):
    def python(*arguments, text=None):
        subprocess.run(
            [sys.executable, *arguments], input=text, text=True, check=True, stdout=subprocess.PIPE
        )

    def generate(prompts, new):
        lines = "\n".join(json.dumps({"prompt": prompt}) for prompt in ids(model, prompts).tolist())
        options = [f"--{name.replace('_', '-')}={value}" for name, value in LIMITS.items()]
        options += [f"--model={folder}", f"--max-tokens={new}", "--ignore-eos"]
        python("-m", "jaxllm", "generate", "--input=-", *options, text=lines)

    with tempfile.TemporaryDirectory() as folder:
        jaxllm.save(model, folder, format="hf", tokenizer=tokenizer)
        yield "import jax", None, lambda: python("-c", "import jax")
        yield "import jaxllm", None, lambda: python("-c", "import jaxllm")
        yield "jaxllm --help", None, lambda: python("-m", "jaxllm", "--help")
        yield "jaxllm info", None, lambda: python("-m", "jaxllm", "info", f"--model={folder}")
        yield "jaxllm generate, 8 tokens", None, lambda: generate(1, 8)
        yield "jaxllm generate, prompts", 40, lambda size: generate(size, 8)


def server(model, tokenizer):
    engine = jaxllm.LLM(model, tokenizer=tokenizer, progress=False, **LIMITS)
    compile_plain_steps(engine)
    port = start_server(engine)

    def post(requests, new, length=20, **options):
        options = {"max_tokens": new, "ignore_eos": True, "stream": False, **options}
        result = through_the_server(engine, port, ids(model, requests, length).tolist(), options)
        assert result["tokens"] == requests * new

    yield "server, requests", 40, lambda size: post(size, 8)
    yield "  streamed", 40, lambda size: post(size, 8, stream=True)
    yield "server, new tokens", 100, lambda size: post(1, size)
    yield "  streamed", 100, lambda size: post(1, size, stream=True)
    yield "  with 16 stop strings", 100, lambda size: post(1, size, stop=STOPS)
    yield "  with penalties", 100, lambda size: post(1, size, **PENALTIES)
    yield "  with logprobs", 100, lambda size: post(1, size, logprobs=5)
    yield "server, prompt tokens", 3277, lambda size: post(1, 1, size)
    yield "server, tokens echoed, scored", 1000, lambda size: post(1, 0, size, echo=True, logprobs=1)


PARTS = {part.__name__: part for part in (functions, llm, command, server)}


def timed(action):
    started = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - started


def seconds(action):
    jax.block_until_ready(action())
    return timed(action)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--shape", default=SMALL, help="random weights of this shape")
    parser.add_argument("--tokenizer", default=SMOLLM2, help="a folder or a hub id")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The command needs the device too.
    model = jaxllm.init(args.shape, jax.random.key(0))
    for part in args.parts or PARTS:
        for name, size, action in PARTS[part](model, args.tokenizer):
            if size is None:
                print(f"{name:30}{seconds(action):14.3f} s", flush=True)
                continue
            small, large = seconds(partial(action, size)), seconds(partial(action, 10 * size))
            tenfold = f"ten times:{large:8.3f} s ({large / small:.1f})"
            print(f"{name:30}{size:6}{small:8.3f} s   {tenfold}", flush=True)


if __name__ == "__main__":
    main()
