"""Every kernel case goes down to an H100's machine code, on a machine that need not have one."""

import jax
import jax.numpy as jnp
import pytest
from h100 import compile_for_h100
from kernel_cases import PRODUCTS, SEQUENCES

from pallas_kernels.attention import paged_attention
from pallas_kernels.matmul import Codes, matmul, pack

pytestmark = pytest.mark.cuda_compiler
LEFT_TO_XLA = {"groups too small for the kernel", "float that fills no tile"}


@pytest.mark.parametrize("name", [name for name in PRODUCTS if name not in LEFT_TO_XLA])
def test_matmul_compiles(name):
    case = PRODUCTS[name]
    x, weights, residual = case.arguments()
    weights = [jax.eval_shape(lambda w: pack(w, "hopper"), w) if isinstance(w, Codes) else w for w in weights]
    compiled = compile_for_h100(
        lambda x, w, r: matmul(x, w, backend="hopper", residual=r, **case.options), x, weights, residual
    )
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == 1


@pytest.mark.parametrize("name", SEQUENCES)
def test_attention_compiles(name):
    case = SEQUENCES[name]
    pages, batch, tokens = case.layout("hopper")
    q = jax.ShapeDtypeStruct((tokens, case.heads, case.dim), jnp.bfloat16)
    compiled = compile_for_h100(
        lambda *a: paged_attention(*a, case.scoring, backend="hopper"), q, pages, batch
    )
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == 1
