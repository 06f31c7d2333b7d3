import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import ACTIVATIONS, in_float64, packed, relative_error
from kernel_cases import BACKENDS, NORMED, PRODUCTS, Product

from pallas_kernels.matmul import add_and_normalize, matmul, pack, unpack
from pallas_kernels.matmul.layouts.xla import in_lanes
from pallas_kernels.matmul.xla import packed_ints


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_match_float64(name, backend):
    case = PRODUCTS[name]
    x, weights, residual = case.arguments()
    run = jax.jit(
        lambda x, weights: matmul(
            x, packed(weights, backend), backend=backend, residual=residual, **case.options
        )
    )
    actual = run(x, weights)
    expected = [x.astype(np.float64) @ in_float64(weight).T for weight in weights]
    if case.residual:
        expected[0] += residual
    if case.gate:
        expected = [ACTIVATIONS[case.gate](expected[0]) * expected[1]]
    assert [(y.shape, y.dtype) for y in actual] == [(y.shape, case.out_dtype) for y in expected]
    # Each token's outputs: weights and results are rounded to bfloat16, and a gate compounds that.
    assert relative_error(np.hstack(actual), np.hstack(expected), axis=1) < (1e-2 if case.gate else 4e-3)
    np.testing.assert_array_equal(np.hstack(actual), np.hstack(run(x, weights)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NORMED)
def test_a_norm_between_two_products_matches_float64(name, backend):
    first, second = NORMED[name]
    (x, (down,), residual), (_, ups, _) = first.arguments(), second.arguments()
    residual = residual * np.geomspace(0.01, 100, len(x)).astype(x.dtype)[:, None]
    scale = np.random.default_rng(1).normal(1, 0.5, residual.shape[1]).astype(np.float32)

    @jax.jit
    def run(x, down, ups):
        down, *ups = packed([down, *ups], backend)
        normed = add_and_normalize(x, down, residual, scale, 0.5, backend=backend, upcoming=ups)
        return normed.x, matmul(normed, ups, backend=backend, upcoming=[down], **second.options)

    total, products = run(x, down, ups)
    assert relative_error(total, residual + x.astype(np.float64) @ in_float64(down).T, axis=1) < 4e-3
    total = np.asarray(total, np.float64)
    normed = total / np.sqrt(np.square(total).mean(1, keepdims=True) + 0.5) * scale
    expected = [normed @ in_float64(weight).T for weight in ups]
    if second.gate:
        expected = [ACTIVATIONS[second.gate](expected[0]) * expected[1]]
    assert relative_error(np.hstack(products), np.hstack(expected), axis=1) < (1e-2 if second.gate else 5e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("bits", [4, 8])
def test_float16_scales_are_not_rounded_first(backend, bits):
    _, (codes,), _ = Product(256, 256, (64,), bits=bits, scale_dtype="float16").arguments()
    (rows,) = matmul(jnp.eye(256, dtype=jnp.bfloat16), [pack(codes, backend)], backend=backend)
    rounded_once = in_float64(codes).astype(jnp.bfloat16)
    assert (rounded_once == np.asarray(rows).T).mean() > 0.99


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_of_different_kinds_share_a_call(backend):
    x, (first,), _ = Product(5, 256, (128,)).arguments()
    _, (second,), _ = Product(5, 256, (128,), bits=16).arguments()
    (y,) = matmul(jnp.asarray(x), packed([first, second], backend), backend=backend, gate=jax.nn.silu)
    gates, values = (x.astype(np.float64) @ in_float64(weight).T for weight in (first, second))
    assert relative_error(y, ACTIVATIONS["silu"](gates) * values) < 1e-2


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradient_flows_through_a_packed_weight(backend):
    x, (codes,), _ = Product(5, 256, (128,)).arguments()
    weight = pack(codes, backend)
    gradient = jax.grad(lambda x: matmul(x, [weight], backend=backend)[0].astype(jnp.float32).sum())(x)
    assert relative_error(gradient, np.ones((5, 128)) @ in_float64(codes)) < 4e-3


@pytest.mark.parametrize("backend", ["xla", pytest.param("hopper", marks=pytest.mark.cuda_compiler)])
def test_gradients_flow_through_a_norm_between_two_products(backend):
    """No kernel runs under `grad`, so this needs no GPU."""
    first, second = NORMED["more than 64 tiles"]
    (x, (down,), residual), (_, (up, *_), _) = first.arguments(), second.arguments()
    scale = np.random.default_rng(1).normal(1, 0.5, residual.shape[1]).astype(np.float32)
    weights = packed([down, up], backend)

    def loss(x, residual, scale):
        normed = add_and_normalize(x, weights[0], residual, scale, 0.5, backend=backend, upcoming=weights[1:])
        return matmul(normed, weights[1:], backend=backend)[0].astype(jnp.float32).sum()

    total = residual + x.astype(np.float64) @ in_float64(down).T
    factor, slope = (np.square(total).mean(1, keepdims=True) + 0.5) ** -0.5, in_float64(up).sum(0)
    of_total = factor * slope * scale - factor**3 * total * (total * slope * scale).mean(1, keepdims=True)
    expected = of_total @ in_float64(down), of_total, slope * (total * factor).sum(0)
    for actual, wanted in zip(jax.jit(jax.grad(loss, (0, 1, 2)))(x, residual, scale), expected, strict=True):
        assert relative_error(actual, wanted) < 5e-3


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("tokens", "inputs", "group"), [(1, 512, 128), (2, 200, 48), (3, 100, 7), (4, 1000, 1000), (1, 3, 128)]
)
def test_the_xla_product_that_gpus_use_for_a_few_tokens_matches_float64(tokens, inputs, group, bits):
    x, (codes,), _ = Product(tokens, inputs, (37,), bits, group, scale_dtype="float16").arguments()
    run = jax.jit(lambda x, weight: packed_ints._by_runs(in_lanes(x, group, bits), weight, jnp.float32))
    expected = x.astype(np.float64) @ in_float64(codes).T
    assert relative_error(run(x, pack(codes, "xla")), expected, axis=1) < 1e-6


@pytest.mark.parametrize("layout", ["xla", "hopper", "tpu"])
@pytest.mark.parametrize(
    "name",
    [
        "inputs and outputs that fill no tile",
        "a short last group",
        "per channel",
        "groups of 256",
        "int8",
        "mxfp4",
        "fp8 by blocks",
        "nvfp4",
    ],
)
def test_packing_loses_nothing(name, layout):
    codes = PRODUCTS[name].arguments()[1][0]
    restored = jax.jit(lambda codes: unpack(pack(codes, layout)))(codes)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), restored, codes)


@pytest.mark.parametrize("tokens", [1, 2])
def test_xla_does_not_write_the_matrix_out_for_a_few_tokens(tokens):
    x, (codes,), _ = Product(tokens, 1024, (1024,)).arguments()
    run = jax.jit(lambda x, weight: matmul(x, [weight], backend="xla"))
    memory = run.lower(x.astype(np.float32), pack(codes, "xla")).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.3 * 4 * codes.values.size


def test_a_weight_of_the_wrong_depth_is_refused():
    with pytest.raises(ValueError, match="x has 64 inputs, but a weight has 128"):
        matmul(jnp.zeros((1, 64)), [jnp.zeros((8, 128))], backend="xla")
