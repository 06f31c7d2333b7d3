"""The TPU kernels at real shapes: they lower to Mosaic, and their buffers fit the chip.

Lowering checks block shapes but neither memory nor layouts, so those are checked on the jaxpr.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import jaxprs_in_params
from kernel_cases import by_table, every_operation
from tpus import CHIPS, export_for

import jaxllm
from jaxllm.quantization.rounding import Rounding
from pallas_kernels.attention import RaggedBatch, Scoring, empty_pages, paged_attention
from pallas_kernels.experts import ExpertWeights, Glu, Projection, Routes, routed_experts
from pallas_kernels.matmul import Codes, matmul, pack
from pallas_kernels.tpu import SMEM_BUDGET, VMEM_BUDGET, vmem_bytes

pytestmark = pytest.mark.tpu
Shape = jax.ShapeDtypeStruct


@dataclasses.dataclass
class Layer:
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    dim: int
    group: int = 128
    window: int | None = None
    soft_cap: float | None = None
    mask: object = None
    has_sinks: bool = False

    def products(self, tokens, bits):
        """The MLP, whose matrices are the widest and the deepest, and the narrow K projection."""

        def weight(outputs, inputs):
            groups = (outputs, -(-inputs // self.group))
            shapes = Shape((outputs, inputs), "uint8"), Shape(groups, "float16"), Shape(groups, "uint8")
            return jax.eval_shape(lambda *arrays: pack(Codes(*arrays, bits, self.group), "tpu"), *shapes)

        def run(x, up, down, k):
            (hidden,) = matmul(x, [up, up], backend="tpu", gate=jax.nn.silu)
            return matmul(hidden, [down], backend="tpu", residual=x), matmul(x, [k], backend="tpu")

        sizes = (self.mlp, self.hidden), (self.hidden, self.mlp), (self.kv_heads * self.dim, self.hidden)
        return run, Shape((tokens, self.hidden), "bfloat16"), *(weight(*size) for size in sizes)

    def attention(self, tokens, max_new, kv_dtype, page_size=64, table=(512, 2048)):
        pages = jax.eval_shape(lambda: empty_pages(4096, self.kv_heads, page_size, self.dim, kv_dtype, "tpu"))
        batch = RaggedBatch(Shape(table, "int32"), *[Shape(table[:1], "int32")] * 3, max_new)
        scoring = Scoring(self.dim**-0.5, self.window, self.soft_cap, self.mask)
        q = Shape((tokens, self.heads, self.dim), "bfloat16")
        sinks = jnp.arange(self.heads, dtype=jnp.float32) if self.has_sinks else None
        return (
            lambda *operands: paged_attention(*operands, scoring, backend="tpu", sinks=sinks),
            q,
            pages,
            batch,
        )


EXPORTED = {
    "Llama-3.1-8B": Layer(4096, 14336, 32, 8, 128),
    "Qwen2.5-7B": Layer(3584, 18944, 28, 4, 128),
    "SmolLM2-135M": Layer(576, 1536, 9, 3, 64, group=64),
    "Gemma-2-9B": Layer(3584, 14336, 16, 8, 256, window=4096, soft_cap=50.0),
    "gpt-oss, with sinks": Layer(2880, 2880, 64, 8, 64, group=32, window=128, has_sinks=True),
}
LAYERS = EXPORTED | {
    "Qwen2.5-72B": Layer(8192, 29568, 64, 8, 128, group=16),
    "Llama-3.1-405B": Layer(16384, 53248, 128, 8, 128),
    "Phi-3-mini": Layer(3072, 8192, 32, 32, 96, group=32),
    "Gemma-7B": Layer(3072, 24576, 16, 16, 256),
}
# Experts, those that a token takes, and their hidden size and width.
MIXTURES = {
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "gpt-oss-20b": (32, 4, 2880, 2880),
    "Mixtral-8x22B": (8, 2, 6144, 16384),
    "Qwen1.5-MoE, split in two": (60, 4, 2048, 704),
}
ENCODINGS = {"float": None, "int4": (4, 64, "int"), "int8": (8, 128, "int"), "fp8": (8, 128, "fp8")}
ENCODINGS |= {"mxfp4": (4, 32, "mxfp4"), "nvfp4": (4, 16, "nvfp4")}
# What moves bits about. A v5e can do nothing else to a vector of fewer than 32 bits, bar multiply matrices.
MOVES = {"get", "swap", "slice", "reshape", "concatenate", "bitcast", "convert_element_type", "dot_general"}


def mixture(name, tokens, encoding):
    experts, top_k, hidden, width = MIXTURES[name]

    def projection(*shape):
        if encoding == "float":
            return Projection(Shape((experts, *shape), "bfloat16"))
        rounding, floats = Rounding(*ENCODINGS[encoding]), Shape((experts, *shape), "float32")
        return Projection(jax.eval_shape(lambda floats: pack(rounding(floats), "tpu"), floats))

    up, down = projection(width, hidden), projection(hidden, width)
    routes = Routes(Shape((tokens, top_k), "int32"), Shape((tokens, top_k), "float32"))
    operands = Shape((tokens, hidden), "bfloat16"), routes, ExpertWeights(up, up, down, Glu(jax.nn.silu))
    return lambda *operands: routed_experts(*operands, backend="tpu"), *operands


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def launches(function, *arguments):
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    return [equation.params for equation in equations(jaxpr) if equation.primitive.name == "pallas_call"]


def assert_suits_the_chip(launch, whole_rows=()):
    """A block may have `whole_rows` of an array, however long they are."""
    kernel, grid = launch["jaxpr"], launch["grid_mapping"]
    vmem = smem = 0
    for i, ref in enumerate(variable.aval for variable in kernel.invars):
        is_pipelined = grid.num_index_operands <= i < len(kernel.invars) - grid.num_scratch_operands
        space = str(ref.memory_space)
        if space == "smem":
            smem += (1 + is_pipelined) * math.prod(ref.shape) * ref.dtype.itemsize
        elif space != "semaphore_mem":
            assert ref.shape[-1] % 128 == 0 or ref.shape[-1] in whole_rows
            vmem += (space != "any") * (1 + is_pipelined) * vmem_bytes(ref.shape, ref.dtype)
    assert 0 < vmem <= VMEM_BUDGET
    assert smem <= SMEM_BUDGET
    for equation in equations(kernel):
        results = [v.aval for v in equation.outvars if isinstance(v.aval, jax.core.ShapedArray)]
        if any(result.dtype in (jnp.bfloat16, jnp.int8) for result in results):
            assert equation.primitive.name in MOVES


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("tokens", "bits"), [(1, 4), (2048, 4), (40, 8)])
@pytest.mark.parametrize("name", EXPORTED)
def test_matmul_exports(name, tokens, bits, chip):
    assert export_for(chip, *LAYERS[name].products(tokens, bits)).count("@tpu_custom_call") == 3


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("chip", "tokens"), [("v5e", 1), ("v6e", 8192)])
@pytest.mark.parametrize("name", MIXTURES)
def test_experts_export_and_suit_the_chip(name, chip, tokens, encoding):
    call = mixture(name, tokens, encoding)
    assert f'kernel_name = "{encoding}_grouped_matmul"' in export_for(chip, *call)
    found = launches(*call)
    assert len(found) == 3
    for launch in found:
        assert_suits_the_chip(launch, whole_rows=MIXTURES[name][2:] if encoding == "float" else ())


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("kv_dtype", [jnp.bfloat16, jnp.int8])
@pytest.mark.parametrize("name", EXPORTED)
def test_attention_exports(name, kv_dtype, chip):
    decode, mixed = (LAYERS[name].attention(*sizes, kv_dtype) for sizes in [(512, 1), (2048, 2048)])
    assert export_for(chip, *decode).count("@tpu_custom_call") == 1
    assert export_for(chip, *mixed).count("@tpu_custom_call") == 2


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(("mask", "kernels"), [(every_operation, 1), (by_table, 0)])
def test_a_mask_exports_in_the_kernel_or_in_xla(mask, kernels, chip):
    layer = dataclasses.replace(LAYERS["SmolLM2-135M"], mask=mask)
    assert export_for(chip, *layer.attention(8, 1, jnp.int8)).count("@tpu_custom_call") == kernels


@pytest.mark.parametrize("name", LAYERS)
def test_the_largest_blocks_suit_the_chip(name):
    layer = LAYERS[name]
    found = [
        *launches(*layer.products(1, bits=4)),
        *launches(*layer.products(8192, bits=8)),
        *launches(*layer.attention(8192, 8192, jnp.bfloat16, page_size=256)),
        *launches(*layer.attention(8192, 8192, jnp.int8, page_size=32)),
    ]
    assert len(found) == 4 + 4 + 2 + 2
    for launch in found:
        assert_suits_the_chip(launch)


def test_what_cannot_fit_is_refused():
    layer = LAYERS["Llama-3.1-8B"]
    with pytest.raises(ValueError, match="page_size of 8192 is too large"):
        launches(*layer.attention(1, 1, jnp.bfloat16, page_size=8192))
    with pytest.raises(ValueError, match=r"65536 pages a sequence .* scalar memory"):
        launches(*layer.attention(1, 1, jnp.bfloat16, table=(1, 65536)))


@pytest.mark.parametrize(("chip", "shards", "length"), [("v5e", 4, 1), ("v6e", 1, 1024)])
def test_a_whole_step_of_llama_exports(chip, shards, length, tpu_kernels_anywhere):
    mesh = jaxllm.make_mesh(model=shards)
    options = {"mesh": mesh, "dtype": "bfloat16", "quantize": "int4", "kernels": "tpu"}
    model = jax.eval_shape(lambda key: jaxllm.init("llama-3.1-8b", key, **options), jax.random.key(0))

    def step(model, tokens):
        return jaxllm.prefill(model, jaxllm.init_cache(model, 4, 4096), tokens)

    module = export_for(chip, step, model, Shape((4, length), "int32"), mesh=mesh)
    assert 'kernel_name = "int4_matmul"' in module
    assert 'kernel_name = "paged_attention"' in module
