"""Tokens a second through the server, to streaming clients in another process, beside `LLM.generate`'s.

    python benchmarks/server.py                    # SmolLM2, for a CPU
    python benchmarks/server.py --shape qwen3-8b --new-tokens 1024    # random int4 weights, for a GPU
    python benchmarks/server.py --step-ms 5.6 --new-tokens 1024       # no device: steps that take this long
    python benchmarks/server.py --step-ms 0 --new-tokens 1024         # the host's own time

The two take turns on one `LLM`, with new prompts each time, and the medians are compared.
"""

import argparse
import json
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import engine_host
import jax
import numpy as np

import jaxllm
from jaxllm.engine.execution.compiler import Compiler
from jaxllm.engine.execution.packing import ForwardShape
from jaxllm.engine.options import Features
from jaxllm.server.options import ServerOptions
from jaxllm.server.running import listen, serve

SMOLLM2, SMOLLM2_VOCAB = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
RANDOM = np.random.default_rng(0)


class Drawn:
    """Random tokens that are ready at a given time, as a device's would be."""

    def __init__(self, rows, top, ready):
        self.results, self.ready = np.zeros((rows, 3 + 2 * top), np.int32), ready
        self.results[:, : 1 + top] = RANDOM.integers(SMOLLM2_VOCAB, size=(rows, 1 + top))
        self.results[:, 1 + top :] = (-RANDOM.random((rows, 2 + top), np.float32)).view(np.int32)

    def copy_to_host_async(self):
        pass

    def __array__(self, dtype=None, copy=None):
        if (early := self.ready - time.perf_counter()) > 0:
            time.sleep(early)
        return self.results


def replace_the_device(step_seconds):
    busy_until = 0

    def program(compiler, shape):
        def sample(weights, history, *inputs):
            nonlocal busy_until
            busy_until = max(busy_until, time.perf_counter()) + step_seconds
            return history, None, Drawn(shape.rows, shape.top, busy_until)

        if isinstance(shape, str):  # It changes the pages or the history.
            return lambda state, *inputs: state

        return engine_host.idle_program(compiler, shape) if isinstance(shape, ForwardShape) else sample

    mock.patch.multiple(Compiler, __getitem__=program, __contains__=lambda *_: True).start()


def open_llm(args):
    source, tokenizer = SMOLLM2, None
    if args.shape:
        source = jaxllm.init(args.shape, jax.random.key(0), quantize="int4")
    elif args.step_ms is not None:
        replace_the_device(args.step_ms / 1e3)
        source = jaxllm.init({**engine_host.CONFIG, "vocab_size": SMOLLM2_VOCAB}, jax.random.key(0))
        tokenizer = SMOLLM2
    length = args.prompt_tokens + args.new_tokens
    # These limits keep the sizes of step few.
    llm = jaxllm.LLM(
        source,
        tokenizer=tokenizer,
        max_len=length,
        max_batch=args.clients,
        max_batch_tokens=args.max_batch_tokens,
        cache_tokens=args.clients * (length + 128),
        progress=False,
    )
    compile_plain_steps(llm)
    return llm


def compile_plain_steps(llm):
    """Clients come and go one by one, so every size of step occurs."""
    runner = llm._engine._started().runner
    programs = runner.shapes.generating([Features.PLAIN])
    unused = [each for each in programs if isinstance(each, str) or getattr(each, "shares_pages", False)]
    runner.compiler.compile([each for each in programs if each not in unused])


def start_server(llm):
    """On loopback, for as long as this process lasts. Gives the port."""
    settings = ServerOptions(served_model_name="benchmark", port=0)
    listener = listen(settings)
    threading.Thread(target=serve, args=(llm, settings, listener), daemon=True).start()
    return listener.getsockname()[1]


def directly(llm, port, prompts, options):
    started = time.perf_counter()
    completions = llm.generate(prompts, **options)
    return {"seconds": time.perf_counter() - started, "tokens": sum(len(each.tokens) for each in completions)}


def through_the_server(llm, port, prompts, options):
    options = {"stream": True, "stream_options": {"include_usage": True}, **options}
    bodies = "\n".join(json.dumps({"prompt": prompt, **options}) for prompt in prompts)
    command = [sys.executable, Path(__file__).with_name("server_clients.py"), str(port)]
    return json.loads(subprocess.check_output(command, input=bodies, text=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", help="random int4 weights of this shape, with no tokenizer")
    parser.add_argument("--step-ms", type=float, help="no device: each step is this long a wait")
    defaults = {"clients": 64, "prompt-tokens": 32, "new-tokens": 64, "max-batch-tokens": 512, "repeats": 3}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()

    llm = open_llm(args)
    port = start_server(llm)

    def run(way, new_tokens):
        prompts = RANDOM.integers(llm.model.config.vocab_size, size=(args.clients, args.prompt_tokens))
        options, cpu = {"max_tokens": new_tokens, "ignore_eos": True}, time.process_time()
        result = way(llm, port, prompts.tolist(), options)
        assert result["tokens"] == args.clients * new_tokens
        return {**result, "host": time.process_time() - cpu}

    runs = {directly: [], through_the_server: []}
    for way in runs:
        run(way, min(8, args.new_tokens))
    compiled = llm.stats.programs_compiled
    for way in [*runs] * args.repeats:
        runs[way].append(run(way, args.new_tokens))

    tokens = args.clients * args.new_tokens
    direct, served = (
        {key: statistics.median(run[key] for run in own) for key in own[0]} for own in runs.values()
    )
    for name, median, own in zip(("LLM.generate", "server"), (direct, served), runs.values(), strict=True):
        each = ", ".join(f"{tokens / run['seconds']:,.0f}" for run in own)
        cost = f"{median['host'] / tokens * 1e6:,.1f} us of this process's CPU time a token"
        print(f"{name:13}{tokens / median['seconds']:10,.1f} tok/s ({each}); {cost}")
    print(
        f"ratio {direct['seconds'] / served['seconds']:.3f}; "
        f"{tokens / served['events']:.1f} tokens an event; "
        f"the clients used {served['cpu'] / served['seconds']:.0%} of a core; "
        f"{llm.stats.programs_compiled - compiled} programs compiled while timed"
    )


if __name__ == "__main__":
    main()
