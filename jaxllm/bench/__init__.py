"""Named workloads, timed by the wall clock on random weights of a real shape."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import resource
import statistics
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.bench.routing import measure_routing, skewed
from jaxllm.bench.schema import endless_schema, synthetic_tokenizer
from jaxllm.checkpoint.loading import init
from jaxllm.engine.options import Sampling
from jaxllm.generation import generate
from jaxllm.llm import LLM
from jaxllm.lora import add_lora
from jaxllm.model.replay import routers
from jaxllm.model.transformer import Model

LLAMA, QWEN, QWEN_MOE, GPT_OSS = "llama-3.1-8b", "qwen3-8b", "qwen3-30b-a3b", "gpt-oss-20b"
_LONG = 65  # A completion of this many tokens has its steps launched together, as any longer one has.


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    prompts: int
    prompt_tokens: int
    new_tokens: int
    quantize: str | None = "int4"
    group_size: int | None = None
    kv_dtype: str | None = None
    n: int = 1
    top_p: float | None = None
    lora_rank: int | None = None
    adapters: int = 0  # Of rank 16. The prompts take them in turn.
    schema: bool = False  # Every completion must follow a JSON schema.
    busiest: float | None = None  # The share of a layer's choices that goes to one expert.
    shortest: int | None = None  # If given, each prompt and each completion has a random length from this up.
    repeats: int = 1  # The median is reported.
    start: Literal["warm", "cold", "cached"] = "warm"  # "cached": nothing compiled but what is on disk.
    pure: bool = False  # Through the pure `generate` inside a jit, and not through the engine.


_MIXED = Workload("qwen3-0.6b", 256, 1024, 1024, quantize=None, shortest=100)
WORKLOADS = {
    "cold-start": Workload(LLAMA, 1, 128, 8, start="cold"),
    "cached-start": Workload(LLAMA, 1, 128, 8, start="cached"),
    "single": Workload(LLAMA, 1, 128, 256, repeats=3),
    "single-pure": Workload(LLAMA, 1, 128, 256, repeats=3, pure=True),
    "rollouts": Workload(LLAMA, 32, 2048, 256, n=16, top_p=0.95),
    "single-1b": Workload("llama-3.2-1b", 1, 128, 256, repeats=3),
    "single-1b-bf16": Workload("llama-3.2-1b", 1, 128, 256, quantize=None, repeats=3),
    "single-0.6b": Workload("qwen3-0.6b", 1, 128, 256, quantize=None, repeats=3),
    "mixed-cold": dataclasses.replace(_MIXED, start="cold"),
    "mixed-cached": dataclasses.replace(_MIXED, start="cached"),
    "mixed": dataclasses.replace(_MIXED, repeats=3),
    "rollouts-1.5b": Workload("qwen2.5-1.5b", 64, 200, 512, quantize=None, n=8),
    "single-gemma": Workload("gemma-3-12b", 1, 128, 256, repeats=3),
    "single-lora": Workload(QWEN, 1, 128, 256, lora_rank=16, repeats=3),
    "batch-64-lora": Workload(QWEN, 64, 128, 1024, lora_rank=16),
    "single-bf16": Workload(LLAMA, 1, 128, 256, quantize=None, repeats=3),
    "first-token": Workload(QWEN, 1, 128, 1, repeats=21),
    "prefill": Workload(QWEN, 1, 8192, 1, repeats=5),
    **{f"batch-{size}": Workload(QWEN, size, 128, 1024) for size in (16, 64, 256)},
    # Repeated so that both last long enough for the chip to settle at its sustained clock.
    **{f"prompts-{size}": Workload(QWEN, size, 32, 16, repeats=10000 // size) for size in (1000, 10000)},
    **{f"batch-{size}-int8": Workload(QWEN, size, 128, 1024, kv_dtype="int8") for size in (64, 256)},
    "batch-64-schema": Workload(QWEN, 64, 128, 1024, schema=True),
    "batch-64-adapters": Workload(QWEN, 64, 128, 1024, adapters=8),
}
# gpt-oss is not quantised here: its configuration asks for MXFP4 experts, as published.
WORKLOADS |= {
    f"{name}-{suffix}": dataclasses.replace(WORKLOADS[name], model=shape, quantize=quantize)
    for suffix, shape, quantize in (
        ("moe", QWEN_MOE, "int4"),
        ("oss", GPT_OSS, None),
        ("27b", "qwen3.6-27b", "int4"),
        ("35b", "qwen3.6-35b-a3b", "int4"),
    )
    for name in ("single", "batch-16", "batch-64", "prefill")
}
WORKLOADS |= {  # Its experts are 704 wide.
    f"{name}-26b": dataclasses.replace(WORKLOADS[name], model="gemma-4-26b-a4b", group_size=64)
    for name in ("single", "batch-16", "batch-64", "prefill")
}
WORKLOADS |= {
    f"{name}-{quantize}": dataclasses.replace(WORKLOADS[name], model=QWEN, quantize=quantize)
    for quantize in ("fp8", "nvfp4")
    for name in ("single", "batch-16", "batch-64", "prefill")
}
WORKLOADS["batch-64-moe-skewed"] = dataclasses.replace(WORKLOADS["batch-64-moe"], busiest=0.1)


def run_workloads(
    workloads: Iterable[tuple[str, Workload]], init_options: Mapping[str, Any], llm_options: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Each workload's result, as it finishes. Neighbours share a model and an engine where they can."""
    rng = np.random.default_rng(0)
    model = llm = weights = None
    engine: tuple = ()
    for name, workload in workloads:
        if weights != (
            wanted := (workload.model, workload.quantize, workload.group_size, workload.lora_rank)
        ):
            weights, model, llm = wanted, None, None  # Frees the device first.
            options = {"quantize": workload.quantize, "group_size": workload.group_size, **init_options}
            model = init(workload.model, key := jax.random.key(0), **options)
            if workload.lora_rank:
                model = add_lora(model, key, workload.lora_rank)
            jax.block_until_ready(model)
        assert model is not None
        before, engine = engine, (workload.kv_dtype, workload.adapters, workload.schema, workload.busiest)
        if engine != before or workload.start != "warm" or workload.pure:
            llm = None
        if workload.pure:
            figures = _measure_pure(model, workload, rng)
        else:
            llm = llm or _engine(model, workload, llm_options)
            figures = _measure(llm, workload, rng)
        yield {"name": name, **dataclasses.asdict(workload), **figures, **_memory(model)}


def _engine(model: Model, workload: Workload, options: Mapping[str, Any]) -> LLM:
    return LLM(
        skewed(model, workload.busiest) if workload.busiest else model,
        tokenizer=synthetic_tokenizer(model.config) if workload.schema else None,
        kv_dtype=workload.kv_dtype,
        adapters={str(index): add_lora(model, jax.random.key(index)) for index in range(workload.adapters)},
        progress=False,
        **options,
    )


def _measure_pure(model: Model, workload: Workload, rng: np.random.Generator) -> dict[str, Any]:
    options: dict[str, Any] = {"n": workload.n, "top_p": workload.top_p, "kv_dtype": workload.kv_dtype}
    run = jax.jit(functools.partial(generate, max_tokens=workload.new_tokens, ignore_eos=True, **options))
    times = []
    for _ in range(1 + workload.repeats):
        prompts = rng.integers(model.config.vocab_size, size=(workload.prompts, workload.prompt_tokens))
        started = time.perf_counter()
        tokens = int(np.asarray(run(model, prompts, None, jax.random.key(0)).lengths).sum())
        times.append(time.perf_counter() - started)
    seconds = statistics.median(times[1:])  # The first call compiles.
    return {"seconds": seconds, "tokens_per_second": tokens / seconds, "all_seconds": times[1:]}


def _lengths(workload: Workload) -> list[list[int]]:
    """Of the prompts and of their completions. They do not depend on which workloads ran before."""
    rng = np.random.default_rng(0)
    return [
        rng.integers(min(workload.shortest or most, most), most, workload.prompts, endpoint=True).tolist()
        for most in (workload.prompt_tokens, workload.new_tokens)
    ]


def _measure(llm: LLM, workload: Workload, rng: np.random.Generator) -> dict[str, Any]:
    prompt_lengths, new_lengths = _lengths(workload)
    options: dict[str, Any] = {"n": workload.n, "top_p": workload.top_p, "ignore_eos": True}
    if workload.schema:
        options["json_schema"] = endless_schema(workload.new_tokens)
    names = itertools.cycle(llm.adapters or [None])
    each = [
        Sampling(max_tokens=length, seed=index, adapter=next(names), **options)
        for index, length in enumerate(new_lengths)
    ]
    alike = not (workload.shortest or workload.adapters)
    whole = {"max_tokens": workload.new_tokens, "seed": 0, **options} if alike else {"sampling": each}

    def fresh_prompts(count: int = workload.prompts) -> list[list[int]]:
        return [
            rng.integers(llm.model.config.vocab_size, size=size).tolist() for size in prompt_lengths[:count]
        ]

    compiled = preemptions = 0
    if workload.start == "warm":
        llm.warmup(fresh_prompts(), **whole)
        # A program's first call loads it. A run that lasts until all prompts are in calls the same ones.
        prompts = min(workload.prompts, llm.limits.max_batch)
        steps = prompts * workload.prompt_tokens // llm.limits.max_batch_tokens + 3
        short = min(max(steps, _LONG), workload.new_tokens)
        llm.generate(fresh_prompts(prompts), max_tokens=short, adapter=each[0].adapter, **options)
        compiled, preemptions = llm.stats.programs_compiled, llm.stats.preemptions
    else:
        jax.clear_caches()

    times = []
    gc.collect()  # Or the timed calls pay for what compilation left behind.
    with _without_compilation_cache() if workload.start == "cold" else contextlib.nullcontext():
        for batch in [fresh_prompts() for _ in range(workload.repeats)]:
            started = time.perf_counter()
            completions = llm.generate(batch, **whole)
            times.append(time.perf_counter() - started)
    tokens, seconds = sum(len(completion.tokens) for completion in completions), statistics.median(times)
    if tokens != workload.n * sum(new_lengths):
        raise ValueError(f"max_len is {llm.limits.max_len}, too short for this workload")
    return {
        "seconds": seconds,
        "all_seconds": times,
        "tokens_per_second": tokens / seconds,
        "programs_compiled": llm.stats.programs_compiled - compiled,
        "preemptions": llm.stats.preemptions - preemptions,
        "cache_tokens": llm.limits.cache_tokens,
        **(measure_routing(llm, completions) if routers(llm.model) else {}),
    }


@contextlib.contextmanager
def _without_compilation_cache() -> Iterator[None]:
    def enable(enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()

    before = jax.config.values["jax_enable_compilation_cache"]
    enable(False)
    try:
        yield
    finally:
        enable(before)


def _memory(model: Model) -> dict[str, Any]:
    """The device, the model's bytes on it, and the process's peaks so far."""
    device = model.mesh.local_devices[0]
    rss_unit = 1 if sys.platform == "darwin" else 1024
    return {
        "device": device.device_kind,
        "kernels": model.kernels,
        "model_bytes": sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(model)),
        "peak_device_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use"),
        "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit,
    }


def summary(result: Mapping[str, Any]) -> str:
    notes = [
        f"{result[key]} {key.replace('_', ' ')}"
        for key in ("programs_compiled", "preemptions")
        if result.get(key)
    ]
    if "experts_touched" in result:
        notes.append(
            f"{result['experts_touched']:.1f} experts a step ({result['experts_if_uniform']:.1f} if uniform)"
        )
        notes.append(f"{result['busiest_share']:.1%} of choices for the busiest")
    return (
        f"{result['name']:20}{result['tokens_per_second']:10,.1f} tok/s{result['seconds'] * 1e3:11,.1f} ms   "
        + ", ".join([f"model {result['model_bytes'] / 1e9:.2f} GB on {result['device']}", *notes])
    )
