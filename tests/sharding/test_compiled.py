"""What the compiled programs communicate, and what they take on GPUs that are only described."""

import functools
import math
import re

import described_gpus
import jax
import numpy as np
import pytest
from checkpoints import CHECKPOINTS
from jax.sharding import Mesh, NamedSharding

import jaxllm
from jaxllm.cache.groups import one_layer_a_pool
from jaxllm.cache.pages import allocate_pages, by_layer, pages_spec
from jaxllm.checkpoint.footprint import weight_bytes
from jaxllm.engine.execution.compiler import Compiler
from jaxllm.engine.execution.packing import ForwardShape
from jaxllm.engine.execution.penalties import empty_history
from jaxllm.engine.execution.shapes import SampleShape, ScoreShape
from jaxllm.engine.limits import EngineOptions, Limits
from jaxllm.engine.options import Features
from jaxllm.model.specs import partition_specs
from jaxllm.quantization.rounding import Rounding

LLAMA_2_7B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 8192,  # Twice its own, to leave room for a completion.
}
T4_BYTES = int(0.75 * 15e9)  # JAX takes three quarters by default.


def collectives(compiled):
    """The kind of each, and the elements of its result."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf"= \(*\w+\[([\d,]*)\][^=\n]* ({kinds})(?:-start)?\(", compiled.as_text())
    return sorted((kind, math.prod(map(int, re.findall(r"\d+", shape)))) for shape, kind in found)


def described_model(config, devices, adapted=False):
    mesh = Mesh(np.array([devices]), ("data", "model"))
    model = jax.eval_shape(lambda: jaxllm.init(config, jax.random.key(0), mesh=mesh, quantize="int4"))
    if adapted:
        model = jax.eval_shape(lambda model: jaxllm.add_lora(model, jax.random.key(0)), model)
    return jax.tree.map(
        lambda array, spec: sharded(array, mesh, spec), model, partition_specs(model, model.placement)
    )


def sharded(array, mesh, spec):
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))


def compiler_for(model, limits):
    owners = one_layer_a_pool(model, limits.groups)
    counts = by_layer(owners, limits.pool_size, limits.state_slots)
    pages = allocate_pages.eval_shape(owners, counts, limits.page_size)
    pages = jax.tree.map(lambda pool: sharded(pool, model.mesh, pages_spec(model.placement)), pages)
    return Compiler(model, pages, limits, model.config.vocab_size), pages


def bytes_per_device(tree):
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_decode_step_has_two_all_reduces_a_layer_and_gathers_only_the_logits():
    model = jaxllm.load(CHECKPOINTS / "awq-gemm-g128", mesh=jaxllm.make_mesh(2, 2), dtype="float32")
    config, rows = model.config, 3
    sums = [("all-reduce", rows * config.hidden_size)] * (
        2 * len(model.layers) + 1
    )  # One is the embedding's.

    cache = jaxllm.init_cache(model, 2 * rows, 64)
    decode = jax.jit(jaxllm.decode).lower(model, cache, np.zeros(2 * rows, np.int32)).compile()
    assert collectives(decode) == [("all-gather", rows * config.vocab_size), *sums]
    loop = jaxllm.LLM(model, max_len=64, max_batch=rows)._engine._started()
    assert collectives(loop.runner.compiler[ForwardShape.of(loop.limits, rows, decode=True)]) == sums


@pytest.mark.cuda_compiler
def test_llama_70b_compiles_for_eight_h100s():
    devices = described_gpus.devices(90, 8)
    model = described_model("llama-3.1-70b", devices)
    limits = Limits(max_len=4096, max_batch=8, max_batch_tokens=64, pages=512, page_size=64)
    compiler, pages = compiler_for(model, limits)
    with jax.default_device(devices[0]):
        step = compiler[ForwardShape.of(limits, 8, decode=True)]
    memory, weights = step.memory_analysis(), bytes_per_device(model)
    print(f"weights {weights / 1e9:.2f} GB, temporaries {memory.temp_size_in_bytes / 1e9:.3f} GB")
    assert weights == weight_bytes(model, Rounding(4, 128)) < 6.5e9
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes - bytes_per_device(pages) < 6.5e9
    assert model.kernels == "hopper" and step.as_text().count('custom_call_target="mosaic_gpu') == 4 * 80
    assert collectives(step) == [("all-reduce", 8 * model.config.hidden_size)] * (2 * 80 + 1)


@pytest.mark.cuda_compiler
@pytest.mark.parametrize("config", ["llama-3.2-1b", "qwen3-8b", "qwen2.5-32b"])
def test_a_decoding_layer_is_two_kernels_on_an_h100(config):
    (device,) = described_gpus.devices(90)
    model = described_model(config, [device])
    limits = Limits(max_len=4096, max_batch=8, max_batch_tokens=64, pages=64, page_size=64)
    compiler, _ = compiler_for(model, limits)
    with jax.default_device(device):
        text = compiler[ForwardShape.of(limits, 1, decode=True)].as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 1 + 2 * len(model.layers)
    assert len(re.findall(r" (?:fusion|copy)\(", text.split("ENTRY")[1])) < 12


@pytest.mark.cuda_compiler
@pytest.mark.parametrize(("tokens", "decode"), [(8, True), (256, False)])
def test_layers_that_share_a_pool_write_it_in_place_on_an_h100(tokens, decode):
    (device,) = described_gpus.devices(90)
    model = described_model("gemma-3-12b", [device])
    model = model.replace(layers=model.layers[:6])
    limits = Limits(max_len=32768, max_batch=8, max_batch_tokens=256, pages=4096, page_size=64).for_model(
        model
    )
    compiler, (pool,) = compiler_for(model, limits)
    with jax.default_device(device):
        memory = compiler[ForwardShape.of(limits, tokens, decode)].memory_analysis()
    assert memory.temp_size_in_bytes < 0.5e9 and memory.alias_size_in_bytes >= bytes_per_device(pool) > 12e9


@pytest.mark.cuda_compiler
@pytest.mark.parametrize(
    ("config", "changes"),
    [
        ("qwen3.6-27b", {"layer_types": ["linear_attention", "full_attention"]}),
        ("qwen3.6-35b-a3b", {"layer_types": ["linear_attention", "full_attention"]}),
        ("gemma-4-26b-a4b", {"layer_types": ["sliding_attention", "full_attention"]}),
        (
            "gemma-4-e4b",
            {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_states_and_shared_pages_stay_in_place_on_an_h100(config, changes):
    (device,) = described_gpus.devices(90)
    settings = {
        **jaxllm.read_config(config).origin.settings,
        "num_hidden_layers": len(changes["layer_types"]),
    }
    model = described_model(settings | changes, [device])
    limits = Limits(
        max_len=32768, max_batch=64, max_batch_tokens=512, pages=16384, page_size=64, state_slots=512
    )
    compiler, pages = compiler_for(model, limits := limits.for_model(model))
    for program in (ForwardShape.of(limits, 64, decode=True), ForwardShape.of(limits, 512), "copy"):
        with jax.default_device(device):
            memory = compiler[program].memory_analysis()
        assert memory.temp_size_in_bytes < 0.5e9 and memory.alias_size_in_bytes >= bytes_per_device(pages)


@pytest.mark.cuda_compiler
@pytest.mark.parametrize("features", Features)
def test_a_draw_can_leave_its_results_on_the_host(features):
    (device,) = described_gpus.devices(90)
    limits = Limits(max_len=4096, max_batch=8, max_batch_tokens=64, pages=64, page_size=64)
    compiler, _ = compiler_for(described_model({**LLAMA_2_7B, "num_hidden_layers": 1}, [device]), limits)
    with jax.default_device(device):
        text = compiler[SampleShape(8, features, 0, 32000, 8, to_host=True)].as_text()
    assert text.splitlines()[0].count("S(5)") == 1  # XLA's number for the host's memory.


@pytest.mark.cuda_compiler
def test_generation_copies_no_counter_for_each_layer_even_in_a_program_with_64_bit_types():
    (device,) = described_gpus.devices(90)
    generate = jax.jit(functools.partial(jaxllm.generate, max_tokens=4, n=4))
    model, key = described_model({**LLAMA_2_7B, "num_hidden_layers": 6}, [device]), jax.random.key(0)
    with jax.enable_x64(), jax.default_device(device):
        compiled = generate.lower(model, np.zeros((2, 300), int), None, key).compile()
    assert (
        "matmul_chain" in compiled.as_text()
        and len(re.findall(r"s32\[1\]\S* copy\(", compiled.as_text())) < 4
    )


@pytest.mark.cuda_compiler
@pytest.mark.parametrize("config", ["qwen2.5-7b", LLAMA_2_7B], ids=["qwen2.5-7b", "llama-2-7b"])
def test_a_7b_int4_model_with_a_long_prompt_fits_a_t4(config):
    (device,) = described_gpus.devices(75)
    model = described_model(config, [device])
    assert (model.dtype, model.kernels) == ("float16", "xla")
    weights, vocab = bytes_per_device(model), model.config.vocab_size
    limits = Limits.choose(model, EngineOptions(), (T4_BYTES, T4_BYTES - weights))
    limits.check_prompt(0, 4096, 256)

    compiler, pages = compiler_for(model, limits)
    tokens, batch = limits.max_batch_tokens, limits.max_batch
    largest = [ForwardShape.of(limits, tokens), ForwardShape.of(limits, batch, decode=True)]
    largest += [SampleShape(batch, Features.ALL, 20, vocab, batch), ScoreShape(tokens)]
    with jax.default_device(device):
        compiler.compile(largest)
    analyses = [compiler[program].memory_analysis() for program in largest]
    steps = [m.temp_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes for m in analyses]
    history = sum(table.nbytes for table in empty_history(batch, vocab))
    hidden = sum(compiler.hidden(lambda shape, dtype: np.prod(shape) * np.dtype(dtype).itemsize))
    # Two steps are in flight, and a forward pass's buffers may still be held while its draw's are made.
    peak = weights + bytes_per_device(pages) + history + hidden + max(steps[:2]) + max(steps[2:])
    print(f"{limits}: weights {weights:,}, pages {bytes_per_device(pages):,}, steps {steps}, peak {peak:,}")
    assert peak < T4_BYTES


@pytest.mark.cuda_compiler
def test_a_gradient_through_an_int4_8b_model_holds_one_layer_at_a_time():
    (device,) = described_gpus.devices(90)
    model = described_model("llama-3.1-8b", [device], adapted=True)
    gradient = jax.grad(
        lambda ours, frozen, tokens: jaxllm.score(jaxllm.combine(ours, frozen), tokens).mean()
    )
    with jax.default_device(device):
        compiled = jax.jit(gradient).lower(*jaxllm.split(model), np.zeros((1, 16384), np.int32)).compile()
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    print(f"temporaries {temporaries / 1e9:.2f} GB")
    assert temporaries < 14e9  # The unpacked weights alone would be 14 GB, and one layer's scores 34.
