"""The kernels and a whole decoding step beside PyTorch's, in one run. Needs a GPU and PyTorch built for CUDA.

    python benchmarks/peers.py [matmul] [attention] [step]

Both sides replay a CUDA graph of many launches over different memory, so that neither the host nor L2 counts.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs its share.

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from cpu import milliseconds, on_transformers, with_jaxllm
from torch.nn.attention import SDPBackend, sdpa_kernel

import jaxllm
from pallas_kernels.attention import KVPages, RaggedBatch, Scoring, paged_attention
from pallas_kernels.matmul.chain import chain
from pallas_kernels.matmul.links import Link

SHAPE, GROUP = "llama-3.1-8b", 128
TOKENS = (1, 8, 16, 32, 64, 128, 256, 2048)
MOST_INT4_TOKENS = 64  # PyTorch's int4 kernel takes time in proportion to the tokens.
HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 64
ATTENTION = (
    (1, 1024, 1),
    (1, 32768, 1),
    (32, 1024, 1),
    (64, 4096, 1),
    (1, 8192, 8192),
)  # Sequences, keys, new.


def seconds(launch, wait):
    def once(count):
        start = time.perf_counter()
        for _ in range(count):
            launch()
        wait()
        return (time.perf_counter() - start) / count

    once(2)
    count = max(1, min(int(0.03 / once(1)), 20))
    return statistics.median(once(count) for _ in range(3))


def jax_seconds(compiled, x, *arguments):
    """The result is donated back, since a new address would make XLA update its graph."""
    state = [x]
    return seconds(
        lambda: state.append(compiled(state.pop(), *arguments)), lambda: state[0].block_until_ready()
    )


def torch_seconds(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return seconds(graph.replay, torch.cuda.synchronize)


def compile_all(function, argument_lists):
    with ThreadPoolExecutor() as threads:
        jitted = jax.jit(function, donate_argnums=0)
        jobs = [threads.submit(jitted.lower(*arguments).compile) for arguments in argument_lists]
    return [job.result() for job in jobs]


def jax_normal(*shape, seed=0):
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def torch_normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def torch_int4(outputs, inputs):
    values = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
    return torch._convert_weight_to_int4pack(values, 8), GROUP, torch_normal(inputs // GROUP, outputs, 2)


def time_matmuls(model):
    def through(x, layers):
        zero = None
        # Every matmul reads the one before, which keeps them in order.
        for (_, o, mlp, down), (qkv, next_o, *_) in zip(layers, layers[1:] + layers[:1], strict=True):
            links = [Link(o), Link(mlp, jax.nn.silu), Link(down), Link(qkv)]
            _, (x, _, _), zero = chain(x, links, backend=model.kernels, upcoming=next_o, zero=zero)
        return x

    layers = [
        [
            tuple(linear.weight for linear in group)
            for group in ((a.q, a.k, a.v), (a.o,), (m.gate, m.up), (m.down,))
        ]
        for a, m in ((layer.mixer, layer.ffn) for layer in model.layers)
    ]
    inputs = [(jax_normal(max(tokens, 8), model.config.hidden_size), layers) for tokens in TOKENS]
    shapes = [(sum(w.shape[0] for w in group), group[0].shape[1]) for layer in layers for group in layer]
    floats, int4s = [torch_normal(*shape) for shape in shapes], [torch_int4(*shape) for shape in shapes]

    print(f"\nThe {len(shapes)} matmuls of {SHAPE}, ms")
    print(f"{'tokens':>8}{'jaxllm':>12}{'torch int4':>12}{'torch bf16':>12}")
    for tokens, compiled, arguments in zip(TOKENS, compile_all(through, inputs), inputs, strict=True):
        x = {depth: torch_normal(tokens, depth) for _, depth in shapes[:4]}

        def in_int4(x=x):
            for (_, depth), weight in zip(shapes, int4s, strict=True):
                torch._weight_int4pack_mm(x[depth], *weight)

        def in_bf16(x=x):
            for weight in floats:
                torch.nn.functional.linear(x[weight.shape[1]], weight)

        int4 = torch_seconds(in_int4) if tokens <= MOST_INT4_TOKENS else np.nan
        times = jax_seconds(compiled, *arguments), int4, torch_seconds(in_bf16)
        print(f"{tokens:8}", *(f"{1e3 * each:11.2f}" for each in times), flush=True)


def time_attention(model):
    def through(q, pools, batch):
        for pages in pools:
            q = paged_attention(q, pages, batch, Scoring(DIM**-0.5), backend=model.kernels)
        return q

    def arguments(sequences, keys, new):
        pages, each = sequences * keys // PAGE, np.ones(sequences, np.int32)
        launches = 32 if sequences * keys < 2**17 and new == 1 else 8
        pools = [KVPages(jax_normal(pages, KV_HEADS, 2, PAGE, DIM, seed=seed)) for seed in range(launches)]
        table = np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(sequences, -1)
        starts = np.arange(sequences, dtype=np.int32) * new
        batch = jax.device_put(RaggedBatch(table, starts, (keys - new) * each, new * each, new))
        return jax_normal(sequences * new, HEADS, DIM), pools, batch

    inputs = [arguments(*case) for case in ATTENTION]
    print(f"\nAttention, us a layer\n{'sequences x keys':>20}{'new':>6}{'jaxllm':>10}{'cuDNN':>10}")
    for (sequences, keys, new), compiled, ours in zip(
        ATTENTION, compile_all(through, inputs), inputs, strict=True
    ):
        q = torch_normal(sequences, HEADS, new, DIM)
        caches = [torch_normal(2, sequences, KV_HEADS, keys, DIM) for _ in ours[1]]

        def with_cudnn(q=q, caches=caches, causal=new > 1):
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                for k, v in caches:
                    torch.nn.functional.scaled_dot_product_attention(
                        q, k, v, is_causal=causal, enable_gqa=True
                    )

        times = jax_seconds(compiled, *ours), torch_seconds(with_cudnn)
        label = f"{sequences} x {keys}"
        print(f"{label:>20}{new:6}", *(f"{1e6 * each / len(caches):9.1f}" for each in times), flush=True)


def time_step(model):
    config = transformers.AutoConfig.for_model(**model.config.origin.settings)
    with torch.device("cuda"):
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    engines = {
        "jaxllm int4": with_jaxllm(model, cache_tokens=4096),
        "transformers bf16": on_transformers(theirs),
    }
    print("\nA decoding step at batch 1, ms")
    for label, generate in engines.items():
        print(f"{label:>20}{milliseconds(generate, 1)[0]:10.2f}", flush=True)


PARTS = {"matmul": time_matmuls, "attention": time_attention, "step": time_step}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    model = jaxllm.init(SHAPE, jax.random.key(0), quantize="int4", group_size=GROUP)
    for part in parser.parse_args().parts or PARTS:
        PARTS[part](model)
        torch.cuda.empty_cache()
