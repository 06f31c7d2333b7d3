"""Every kernel case goes down to machine code, on a machine that need not have a GPU.

Mosaic compiles for one architecture a process, so COMPUTE_CAPABILITY chooses it: 80, 89, 90, 100 or 120.
"""

import dataclasses
import os

import jax
import jax.numpy as jnp
import pytest
from described_gpus import compile_for
from expert_cases import CHAINED_MIXTURES, FOR_MMA, MIXTURES, packed_experts
from kernel_cases import APPENDS, CHAINS, NORMED, PRODUCTS, SEQUENCES, WHOLE_SEQUENCES, by_table

from pallas_kernels.attention import (
    Preparation,
    append_and_attend,
    causal_attention,
    paged_attention,
)
from pallas_kernels.experts import routed_experts
from pallas_kernels.matmul import Codes, add_and_normalize, matmul, pack
from pallas_kernels.matmul.chain import chain

CAPABILITY = int(os.environ.get("COMPUTE_CAPABILITY", 90))
BACKENDS = ["hopper", "mma"] if CAPABILITY == 90 else ["mma"]
pytestmark = [pytest.mark.cuda_compiler, pytest.mark.parametrize("backend", BACKENDS)]


def kernels_in(function, *arguments):
    return compile_for(CAPABILITY, function, *arguments).as_text().count('custom_call_target="mosaic_gpu')


def shapes_of(weights, backend):
    return [jax.eval_shape(lambda w: pack(w, backend), w) if isinstance(w, Codes) else w for w in weights]


@pytest.mark.parametrize("name", PRODUCTS)
def test_matmul_compiles(name, backend):
    case = PRODUCTS[name]
    x, weights, residual = case.arguments()
    weights = shapes_of(weights, backend)

    def run(x, weights, residual):
        return matmul(x, weights, backend=backend, residual=residual, **case.options)

    left_to_xla = name in ("groups too small for the kernel", "float that fills no tile")
    left_to_xla |= backend == "mma" and (case.bits == 16 or case.tokens > 256)
    if left_to_xla:
        assert "mpmd_map" not in str(jax.make_jaxpr(run)(x, weights, residual))
    else:
        assert kernels_in(run, x, weights, residual) == 1


@pytest.mark.parametrize("name", NORMED)
def test_hopper_needs_no_launch_for_a_norm_of_a_few_tokens(name, backend):
    first, second = NORMED[name]
    (x, down, residual), (_, ups, _) = first.arguments(), second.arguments()

    def run(x, residual, scale, down, *ups):
        normed = add_and_normalize(x, down, residual, scale, 1e-6, backend=backend, upcoming=ups)
        return matmul(normed, ups, backend=backend, upcoming=[down], **second.options)

    arguments = x, residual, jnp.ones(residual.shape[1]), *shapes_of(down + ups, backend)
    norm_in_xla = " rsqrt(" in compile_for(CAPABILITY, run, *arguments).as_text()
    assert norm_in_xla == (backend == "mma" or len(x) > 64)


def test_a_norm_is_applied_once_whatever_its_dtype_and_its_reader(backend):
    first, second = NORMED["gated"]
    (x, down, residual), (_, ups, _) = first.arguments(), second.arguments()

    def run(x, residual, scale, down, *ups):
        normed = add_and_normalize(x, down, residual, scale, 1e-6, backend=BACKENDS[0])
        return matmul(normed, ups, backend=backend, **second.options)

    arguments = x, residual, jnp.ones(residual.shape[1], jnp.bfloat16), *shapes_of(down + ups, backend)
    norm_in_xla = " rsqrt(" in compile_for(CAPABILITY, run, *arguments).as_text()
    assert norm_in_xla == (backend == "mma")


def test_large_float_weights_of_one_input_are_not_copied_together(backend):
    x, weight = (jax.ShapeDtypeStruct((rows, 2048), jnp.bfloat16) for rows in (512, 4096))
    compiled = compile_for(
        CAPABILITY, lambda x, *weights: matmul(x, weights, backend=backend), x, weight, weight
    )
    assert "[8192,2048]" not in compiled.as_text() and " concatenate(" not in compiled.as_text()


@pytest.mark.parametrize("name", CHAINS)
def test_hopper_needs_one_launch_for_a_chain(name, backend):
    x, residual, links = CHAINS[name].arguments()
    links = [dataclasses.replace(link, weights=tuple(shapes_of(link.weights, backend))) for link in links]
    kernels = kernels_in(lambda x, links, r: chain(x, links, backend=backend, residual=r), x, links, residual)
    assert kernels == (
        1 if backend == "hopper" else sum(bits < 16 for bits in CHAINS[name].bits[-len(links) :])
    )


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_compile(name, backend):
    if backend == "mma" and name not in FOR_MMA:
        pytest.skip("its kernels are Hopper's, over other copies and products")
    x, routes, experts = MIXTURES[name].arguments()
    experts = jax.eval_shape(lambda experts: packed_experts(experts, backend), experts)
    kernels = kernels_in(lambda *operands: routed_experts(*operands, backend=backend), x, routes, experts)
    assert bool(kernels) == (name != "groups too small for the kernel")


@pytest.mark.parametrize("name", CHAINED_MIXTURES)
def test_hopper_needs_one_launch_for_a_mixture_in_a_chain(name, backend):
    if backend == "mma":
        pytest.skip("only Hopper has chains")
    case = CHAINED_MIXTURES[name]
    operands = jax.eval_shape(lambda operands: packed_experts(operands, backend), case.arguments())
    assert kernels_in(lambda *operands: case.run(*operands, backend=backend), *operands) == 1


@pytest.mark.parametrize("name", SEQUENCES)
def test_attention_compiles(name, backend):
    case = SEQUENCES[name]
    pages, batch, tokens = case.layout(backend)
    q = jax.ShapeDtypeStruct((tokens, case.heads, case.dim), jnp.bfloat16)
    left_to_xla = (backend == "mma" and name == "a very large group") or case.mask is by_table
    kernels = kernels_in(
        lambda *a: paged_attention(*a, case.scoring, backend=backend, sinks=case.sinks), q, pages, batch
    )
    assert kernels == (not left_to_xla)


@pytest.mark.parametrize("name", WHOLE_SEQUENCES)
def test_whole_sequences_and_their_gradient_compile(name, backend):
    case = WHOLE_SEQUENCES[name]
    ((_, length),) = case.lengths

    def run(q, k, sinks):
        out = causal_attention(q, k, k, case.scoring, backend=backend, sinks=sinks)
        return out.astype(jnp.float32).sum()

    arrays = [jnp.zeros((2, length, heads, case.dim), jnp.bfloat16) for heads in (case.heads, case.kv_heads)]
    arrays.append(case.sinks)
    if case.mask is by_table:
        assert kernels_in(jax.grad(run, (0, 1, 2)), *arrays) == 0
    elif case.dim <= 128:
        assert kernels_in(jax.grad(run, (0, 1, 2)), *arrays) == 3
    else:
        assert kernels_in(run, *arrays) == 1
        assert "mpmd_map" not in str(jax.make_jaxpr(jax.grad(run))(*arrays))


@pytest.mark.parametrize("name", APPENDS)
def test_appending_compiles(name, backend):
    case = APPENDS[name]
    pages, batch, tokens = case.layout(backend)
    q, k = (jnp.zeros((tokens, heads, case.dim), jnp.bfloat16) for heads in (case.heads, case.kv_heads))
    preparation = Preparation(
        (jnp.ones(case.dim),) * 2 if case.normed else None, jnp.ones((tokens, case.dim))
    )

    def run(*arguments):
        return append_and_attend(*arguments, case.scoring, backend=backend, sinks=case.sinks)

    cascades = bool(case.common_pages) and case.window is None and case.mask is None
    stores_first = name.endswith(("mixed", "two tiles"))
    kernels = kernels_in(run, q, k, k, preparation, pages, batch)
    assert kernels == (0 if case.mask is by_table else 1 + cascades + stores_first)
