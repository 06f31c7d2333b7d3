"""What is particular to a user's mask. The suites of attention have cases with masks as well."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import CHECKPOINTS, cached_logprobs, expected
from kernel_cases import BACKENDS, Sequences, by_table, every_operation, late_keys, sinks_and_chunks
from test_attention import attention_in_float64

import jaxllm
from pallas_kernels.attention import Scoring, causal_attention, paged_attention
from pallas_kernels.attention.masks import for_kernels


@dataclasses.dataclass
class Unhashable:
    stride: int

    def __call__(self, query, key):
        return (query - key) % self.stride == 0


IN_KERNELS = {
    "chunks": sinks_and_chunks,
    "late keys": late_keys,
    "every operation": every_operation,
    "unhashable": Unhashable(3),
    "everything": lambda query, key: True,
    "nothing": lambda query, key: jnp.zeros_like(key, bool),
    "only the keys": lambda query, key: key.astype(bool),
    "overflow": lambda query, key: (query * 1103515245 + key * 1664525009) // 7 % 2 == 0,
    "a scalar array": lambda query, key: key < jnp.int32(-7) // 2 + 9,
}
IN_XLA = {
    "a table": by_table,
    "floats": lambda query, key: jnp.sin(query * 0.5) > key / 100,
    "a divisor that varies": lambda query, key: query % key == 0,
    "a negative divisor": lambda query, key: key // -4 == query // -4,
    "a long shift": lambda query, key: key >> 40 == 0,
    "narrow integers": lambda query, key: key.astype(jnp.int8) > 0,
    "a reduction": lambda query, key: jnp.isin(key, jnp.array([0, 5])),
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", IN_KERNELS)
def test_a_kernels_mask_is_the_users(name, x64):
    mask, (query, key) = IN_KERNELS[name], np.indices((150, 150), np.int32)
    with jax.enable_x64(x64):
        scoring = for_kernels(Scoring(1.0, mask=mask))
        found, wanted = jax.jit(lambda *a: (scoring.mask(*a), mask(*a)))(query, key)
    np.testing.assert_array_equal(found, wanted)
    assert {scoring} == {for_kernels(Scoring(1.0, mask=lambda *a: mask(*a)))}


@pytest.mark.parametrize("name", IN_XLA)
def test_other_masks_are_left_to_xla(name):
    assert for_kernels(Scoring(1.0, mask=IN_XLA[name])) is None


@pytest.mark.cuda_compiler
@pytest.mark.parametrize("name", ["unhashable", "nothing", "only the keys"])
def test_odd_masks_compile(name):
    from test_compile_for_gpus import kernels_in

    case = Sequences([(70, 1)], dim=64, mask=IN_KERNELS[name])
    pages, batch, tokens = case.layout("hopper")
    q = jnp.zeros((tokens, case.heads, case.dim), jnp.bfloat16)
    assert kernels_in(lambda *a: paged_attention(*a, case.scoring, backend="mma"), q, pages, batch) == 1


@pytest.mark.parametrize("backend", ["xla", "hopper"])
@pytest.mark.parametrize("length", [40, 520])
def test_a_mask_over_a_traced_array_has_the_slope_of_float64(length, backend):
    """No kernel takes it, so this needs no GPU."""
    rng = np.random.default_rng(0)
    arrays, direction = rng.normal(size=(2, 3, 1, length, 1, 64)).astype(jnp.bfloat16)
    documents = np.sort(rng.integers(0, 5, length))

    def scoring(documents):
        return Scoring(0.2, mask=lambda query, key: documents[query] == documents[key])

    @jax.jit
    def loss(arrays, documents):
        return jnp.square(causal_attention(*arrays, scoring(documents), backend=backend).astype(float)).sum()

    def exact(nudge):
        nudged = np.float64(arrays) + nudge * np.float64(direction)
        return np.square(attention_in_float64(*nudged[:, 0], scoring(documents))).sum()

    value, gradient = jax.value_and_grad(loss)(arrays, documents)
    np.testing.assert_allclose(value, exact(0), rtol=2e-3)
    error = np.vdot(np.float64(gradient), np.float64(direction)) - (exact(1e-5) - exact(-1e-5)) / 2e-5
    assert abs(error) < 2e-2 * np.linalg.norm(np.float64(gradient))


@pytest.mark.parametrize("mask", [lambda query, key: query - key, lambda query, key: jnp.ones((3, 7), bool)])
def test_a_mask_that_gives_something_else_is_refused(mask):
    x = jnp.ones((1, 4, 1, 8))
    with pytest.raises(ValueError, match="must give a boolean for each pair of positions"):
        causal_attention(x, x, x, Scoring(1.0, mask=mask), backend="xla")


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_models_mask_acts_as_the_window_that_it_describes(backend, tpu_kernels_anywhere):
    model = jaxllm.load(CHECKPOINTS / "awq-gemm-g64", dtype="bfloat16", kernels=backend)
    tokens, table = expected("awq-gemm-g64")[0], jnp.arange(model.config.max_len) < 3

    def logprobs(**changes):
        layers = tuple(layer.replace(mixer=layer.mixer.replace(**changes)) for layer in model.layers)
        return cached_logprobs(model.replace(layers=layers), tokens, decoded=2)

    windowed = logprobs(window=3)
    effect = np.abs(logprobs() - windowed).mean()
    for mask in (lambda query, key: query - key < 3), (lambda query, key: table[query - key]):
        assert np.abs(logprobs(mask=mask) - windowed).mean() < 0.05 * effect
