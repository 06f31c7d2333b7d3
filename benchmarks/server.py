"""Tokens a second through `LLM.stream` and the server, beside `LLM.generate`'s.

    python benchmarks/server.py                    # SmolLM2, for a CPU
    python benchmarks/server.py --shape qwen3-0.6b --new-tokens 1024    # random weights, for a GPU
    python benchmarks/server.py --step-ms 5.6 --new-tokens 1024       # no device: steps that take this long
    python benchmarks/server.py --step-ms 0 --new-tokens 1024         # the host's own time

Each client has a stream: in a thread of its own, or from the server to another process. The three ways take
turns on one `LLM`, with new prompts each time, and the medians are compared.
"""

import argparse
import json
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import engine_host
import jax
import numpy as np

import jaxllm
from jaxllm.engine.execution.compiler import Compiler
from jaxllm.engine.execution.packing import ForwardShape
from jaxllm.engine.execution.shapes import MultiStepShape, SampleShape
from jaxllm.engine.options import Features
from jaxllm.engine.scheduling.costs import Costs
from jaxllm.server.options import ServerOptions
from jaxllm.server.running import listen, serve

SMOLLM2, SMOLLM2_VOCAB = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
RANDOM = np.random.default_rng(0)


class Drawn:
    """Random tokens that are ready at a given time, as a device's would be."""

    def __init__(self, rows, ready):
        self.results, self.ready = np.zeros((*rows, 3), np.int32), ready
        self.results[..., 0] = RANDOM.integers(SMOLLM2_VOCAB, size=rows)
        self.results[..., 1:] = (-RANDOM.random((*rows, 2), np.float32)).view(np.int32)

    def copy_to_host_async(self):
        pass

    def __array__(self, dtype=None, copy=None):
        if (early := self.ready - time.perf_counter()) > 0:
            time.sleep(early)
        return self.results


def replace_the_device(step_seconds):
    busy_until = 0

    def drawn(steps, *rows):
        nonlocal busy_until
        busy_until = max(busy_until, time.perf_counter()) + steps * step_seconds
        return Drawn(rows, busy_until)

    def program(compiler, shape):
        def loop(weights, pages, history, previous, packed, draws):
            steps = shape.forward.unpack(packed[0])[1][2].max()
            return pages, history, None, drawn(steps, steps, len(draws))

        if isinstance(shape, str):  # It changes the pages or the history.
            return lambda state, *inputs: state
        if isinstance(shape, SampleShape):
            return lambda weights, history, *inputs: (history, None, drawn(1, shape.rows))
        return loop if isinstance(shape, MultiStepShape) else engine_host.idle_program(compiler, shape)

    mock.patch.multiple(
        Compiler, __getitem__=program, __contains__=lambda *_: True, compile=lambda *_: None
    ).start()
    mock.patch("jaxllm.engine.loop.gains_from_multi_step", lambda model: True).start()
    mock.patch.object(Costs, "step", lambda *_: max(step_seconds, 1e-6)).start()


def open_llm(args):
    source = SMOLLM2
    if args.shape:
        source = jaxllm.init(args.shape, jax.random.key(0), quantize=args.quantize)
    elif args.step_ms is not None:
        replace_the_device(args.step_ms / 1e3)
        source = jaxllm.init({**engine_host.CONFIG, "vocab_size": SMOLLM2_VOCAB}, jax.random.key(0))
    length, clients = args.prompt_tokens + args.new_tokens, max(args.clients)
    # These limits keep the sizes of step few.
    llm = jaxllm.LLM(
        source,
        tokenizer=args.tokenizer,
        max_len=length,
        max_batch=clients,
        max_batch_tokens=args.max_batch_tokens,
        cache_tokens=clients * (length + 128),
        progress=False,
    )
    compile_plain_steps(llm)
    return llm


def compile_plain_steps(llm):
    """Clients come and go one by one, so every size of step occurs."""
    runner = llm._engine._started().runner
    runner.compiler.compile(filter(is_plain, runner.shapes.all()))


def is_plain(program):
    if isinstance(program, MultiStepShape):
        return all(map(is_plain, program))
    if isinstance(program, SampleShape):
        return program.features == Features.PLAIN and not program.masked
    return isinstance(program, ForwardShape) and not program.shares_pages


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


def in_streams(llm, port, prompts, options):
    def read(prompt):
        return sum(len(piece.tokens) for piece in llm.stream(prompt, **options))

    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as threads:
        return {"tokens": sum(threads.map(read, prompts)), "seconds": time.perf_counter() - started}


def compare(llm, port, clients, args):
    def run(way, new_tokens):
        prompts = RANDOM.integers(SMOLLM2_VOCAB, size=(clients, args.prompt_tokens))
        options, cpu = {"max_tokens": new_tokens, "ignore_eos": True}, time.process_time()
        result = way(llm, port, prompts.tolist(), options)
        assert result["tokens"] == clients * new_tokens
        return {**result, "host": time.process_time() - cpu}

    runs = {directly: [], in_streams: [], through_the_server: []}
    for way in runs:
        run(way, min(8, args.new_tokens))
    compiled, tokens = llm.stats.programs_compiled, clients * args.new_tokens
    for way in [*runs] * args.repeats:
        runs[way].append(run(way, args.new_tokens))

    medians = [{key: statistics.median(run[key] for run in own) for key in own[0]} for own in runs.values()]
    for name, median, own in zip(("generate", "stream", "server"), medians, runs.values(), strict=True):
        each = ", ".join(f"{tokens / run['seconds']:,.0f}" for run in own)
        print(
            f"{clients:4} clients, {name:9}{tokens / median['seconds']:10,.1f} tok/s ({each}), "
            f"{medians[0]['seconds'] / median['seconds']:.1%}; "
            f"{median['host'] / tokens * 1e6:,.1f} us of this process's CPU time a token"
        )
    served = medians[-1]
    print(
        f"{tokens / served['events']:.1f} tokens an event; "
        f"the clients used {served['cpu'] / served['seconds']:.0%} of a core; "
        f"{llm.stats.programs_compiled - compiled} programs compiled while timed",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", help="random weights of this shape")
    parser.add_argument("--quantize", help="for those weights")
    parser.add_argument("--tokenizer", default=SMOLLM2, help="default: SmolLM2's")
    parser.add_argument("--step-ms", type=float, help="no device: each step is this long a wait")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 64], help="default: 1 64")
    defaults = {"prompt-tokens": 32, "new-tokens": 64, "max-batch-tokens": 512, "repeats": 3}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()

    llm = open_llm(args)
    port = start_server(llm)
    for clients in args.clients:
        compare(llm, port, clients, args)


if __name__ == "__main__":
    main()
