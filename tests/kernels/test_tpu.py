"""What is particular to the TPU back end. The suites of the two operations run over it as well."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_attention
import test_matmul
from checkpoints import CHECKPOINTS, cached_logprobs, expected
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from kernel_cases import PRODUCTS, SEQUENCES, Product, Sequences
from tpus import tpu_or_interpreter

import jaxllm
from pallas_kernels.attention import RaggedBatch, Scoring, empty_pages, paged_attention
from pallas_kernels.backend import JAX_FOR_KERNELS, choose_backend

pytestmark = pytest.mark.tpu
on_tpu = pytest.mark.parametrize("backend", ["tpu"])
interpreted_only = pytest.mark.skipif(jax.default_backend() == "tpu", reason="watches the interpreter")


def tpu(kind):
    return types.SimpleNamespace(platform="tpu", device_kind=kind)


@pytest.mark.parametrize("kind", ["TPU v5 lite", "TPU v5", "TPU v6 lite"])
def test_a_recent_tpu_gets_the_kernels_for_bfloat16(kind):
    default = "tpu" if jax.__version_info__ == JAX_FOR_KERNELS else "xla"
    assert choose_backend(tpu(kind), jnp.bfloat16) == default
    assert choose_backend(tpu(kind), jnp.bfloat16, "xla") == "xla"
    assert choose_backend(tpu(kind), jnp.float32) == "xla"


@pytest.mark.parametrize("device", [tpu("TPU v4"), types.SimpleNamespace(platform="cpu", device_kind="cpu")])
def test_other_chips_are_refused_the_kernels(device):
    assert choose_backend(device, jnp.bfloat16) == "xla"
    with pytest.raises(ValueError, match=f"need a TPU v5 or newer, not {device.device_kind}"):
        choose_backend(device, jnp.bfloat16, "tpu")


@on_tpu
@pytest.mark.parametrize(
    "case",
    [Product(8, 1200, (640,), group=16), Product(30, 1216, (130,), bits=8, group=64, residual=True)],
    ids=["int4", "int8"],
)
def test_sums_of_small_groups_over_a_chunk_and_a_rest(case, backend, monkeypatch):
    monkeypatch.setitem(PRODUCTS, "case", case)
    test_matmul.test_products_match_float64("case", backend)


@on_tpu
@pytest.mark.parametrize(
    "case",
    [
        Sequences([(2100, 1), (2040, 12)], kv_heads=1, page_size=16, window=100),
        Sequences([(1100, 3), (0, 1)], kv_heads=1, page_size=1024, kv_dtype="int8"),
    ],
    ids=["more pages than a row of the table", "a page longer than a block"],
)
def test_extreme_page_sizes(case, backend, monkeypatch):
    monkeypatch.setitem(SEQUENCES, "case", case)
    test_attention.test_attention_over_a_pool_of_nan_matches_float64("case", backend)


@on_tpu
@interpreted_only
@pytest.mark.parametrize("new", [[2, 0, 1], [0, 0, 0]])
def test_only_pages_that_a_query_sees_are_fetched(new, backend, monkeypatch):
    fetched, copy = [], pltpu.make_async_copy

    def recorded_copy(source, *rest):
        jax.debug.callback(lambda page: fetched.append(int(page)), source.transforms[0].indices[0])
        return copy(source, *rest)

    monkeypatch.setattr(pltpu, "make_async_copy", recorded_copy)
    table = np.arange(3 * 64, dtype=np.int32).reshape(3, 64)
    batch = RaggedBatch(table, *np.array([[1, 0, 0], [600, 70, 3], new], np.int32), max_new=2)
    pages, q = empty_pages(table.size, 1, 16, 64, jnp.bfloat16, backend), jnp.ones((3, 1, 64), jnp.bfloat16)
    jax.block_until_ready(paged_attention(q, pages, batch, Scoring(1.0, window=20), backend=backend))
    jax.clear_caches()  # The compiled kernel holds this test's list.
    # A copy is described once to start it and once to wait for it.
    assert sorted(fetched) == ([36, 36, 37, 37, 128, 128] if any(new) else [])


@on_tpu
def test_a_checkpoint_is_as_close_to_its_recording_as_with_xla(backend, tpu_kernels_anywhere):
    tokens, recorded = expected("awq-gemm-g64")

    def error(kernels):
        model = jaxllm.load(CHECKPOINTS / "awq-gemm-g64", dtype="bfloat16", kernels=kernels)
        assert model.kernels == kernels
        return np.abs(cached_logprobs(model, tokens, decoded=2) - recorded).mean()

    assert error(backend) < 1.2 * error("xla")


@interpreted_only
def test_the_interpreter_reports_a_race():
    def reads_too_early(source, out, slot, arrived):
        copy = pltpu.make_async_copy(source, slot, arrived)
        copy.start()
        out[...] = slot[...]
        copy.wait()

    x = jnp.ones((8, 128))
    options = {
        "in_specs": [pl.BlockSpec(memory_space=pl.ANY)],
        "scratch_shapes": [pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA],
    }
    with pytest.raises(AssertionError, match="found a race"), tpu_or_interpreter():
        pl.pallas_call(reads_too_early, jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x)
