"""Each place where the kernels patch JAX, or rewrite what it emits, still takes effect."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from described_gpus import compile_for
from kernel_cases import Product, Sequences

from pallas_kernels.attention import paged_attention
from pallas_kernels.matmul import matmul, pack

pytestmark = pytest.mark.cuda_compiler


def compile_a_float_matmul():
    x, weights, _ = Product(8, 128, (64,), bits=16).arguments()
    compile_for(90, lambda x, weights: matmul(x, weights, backend="hopper"), x, weights)


def compile_decoding_attention():
    case = Sequences([(70, 1)])
    pages, batch, tokens = case.layout("hopper")
    q = jax.ShapeDtypeStruct((tokens, case.heads, case.dim), jnp.bfloat16)
    compile_for(90, lambda *a: paged_attention(*a, case.scoring, backend="hopper"), q, pages, batch)


def tensor_loads_in_ptx(function):
    """In a process of its own, since a kernel that is in one of the caches prints nothing."""
    settings = {"MOSAIC_GPU_DUMP_PTX": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    program = f"import {Path(__file__).stem} as tests; tests.{function.__name__}()"
    ptx = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    (policy,) = set(re.findall(r"createpolicy\S*", ptx))
    assert "L2::evict_first" in policy
    return re.findall(r"cp\.async\.bulk\.tensor\.\dd\.shared\S*", ptx)


def test_float_weights_are_the_first_to_leave_l2_and_activations_are_not():
    hinted = ["L2::cache_hint" in load for load in tensor_loads_in_ptx(compile_a_float_matmul)]
    assert hinted.count(True) == hinted.count(False) > 0


def test_a_decoding_steps_pages_are_the_first_to_leave_l2():
    loads = tensor_loads_in_ptx(compile_decoding_attention)
    assert loads and all("L2::cache_hint" in load for load in loads)


def test_a_copy_that_the_cache_hint_misses_is_an_error(monkeypatch):
    """As under jax 0.12, which emits another operation."""
    monkeypatch.setattr(
        "jaxlib.mlir.dialects.nvvm.cp_async_bulk_tensor_shared_cluster_global", lambda *_, **__: None
    )
    jax.clear_caches()
    with pytest.raises(RuntimeError, match="to give a cache hint to"):
        compile_a_float_matmul()
    jax.clear_caches()


def test_ptxas_is_asked_its_version_once():
    x, (codes,), _ = Product(8, 128, (64,), bits=8).arguments()
    weight = jax.eval_shape(lambda codes: pack(codes, "hopper"), codes)
    compile_for(90, lambda x, weight: matmul(x, [weight], backend="hopper"), x, weight)
    from jax_cuda13_plugin import _mosaic_gpu_ext

    calls = _mosaic_gpu_ext._get_ptxas_isa_version.cache_info()
    assert calls.misses == 1 and calls.hits > 0
