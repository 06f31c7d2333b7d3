import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import relative_error
from expert_cases import CLAMPED, FOR_MMA, MIXTURES, MXFP4, Mixture, packed_experts
from jax.test_util import check_grads

import pallas_kernels.experts
from pallas_kernels.experts import Router, Routes, route, routed_experts
from pallas_kernels.experts.xla import loops

CASES = [
    *((name, "xla") for name in MIXTURES),
    *(pytest.param(name, "hopper", marks=pytest.mark.gpu) for name in MIXTURES),
    *(pytest.param(name, "mma", marks=pytest.mark.gpu) for name in FOR_MMA),
    *(pytest.param(name, "tpu", marks=pytest.mark.tpu) for name in MIXTURES),
]
SMALL = Mixture(21, experts=4, hidden=64, width=32, group=32, among=(-1, 0, 1, 3), rank=4, **CLAMPED)
by_xla = functools.partial(routed_experts, backend="xla")


def in_float32(tree):
    return jax.tree.map(lambda array: array.astype(np.float32) if is_float(array) else array, tree)


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def gradient(run, x, routes, experts):
    """Of the result's sine, so that every cotangent differs. Integers get None."""
    loss = jax.grad(lambda operands: jnp.sin(run(*operands)).sum(), allow_int=True)
    return jax.tree.map(lambda g: g if is_float(g) else None, loss((x, routes, experts)))


@pytest.fixture(params=["a group at a time", "batches of groups"])
def either_loop(request, monkeypatch):
    """The second is an accelerator's, with room for five of SMALL's matrices."""
    if request.param == "batches of groups":
        monkeypatch.setattr(loops, "_batch_size", lambda groups, *_: min(groups, 5))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(("name", "backend"), CASES)
def test_experts_match_float64(name, backend):
    case = MIXTURES[name]
    x, routes, experts = case.arguments()
    run = jax.jit(lambda x, routes, e: routed_experts(x, routes, packed_experts(e, backend), backend=backend))
    actual, expected = np.asarray(run(x, routes, experts)), case.in_float64(x, routes, experts)
    assert (actual.shape, actual.dtype) == (x.shape, np.float32)
    routed = expected.any(1)
    np.testing.assert_array_equal(actual[~routed], 0)
    if routed.any():
        # Weights, products and activations are rounded to bfloat16. One activation can dominate a token.
        assert relative_error(actual, expected) < 7e-3
        assert relative_error(actual[routed], expected[routed], axis=1) < 3e-2
    np.testing.assert_array_equal(actual, run(x, routes, experts))


@pytest.mark.parametrize("name", ["one token", "adapters", "floats, a few tokens", "floats, prefill"])
def test_float32_is_not_rounded(name):
    case = MIXTURES[name]
    x, routes, experts = in_float32(case.arguments())
    actual = jax.jit(lambda x, e: by_xla(x, routes, packed_experts(e, "xla")))(x, experts)
    assert relative_error(actual, case.in_float64(x, routes, experts), axis=1) < 2e-6


@pytest.mark.parametrize(
    ("fields", "layout"),
    [({"bits": 16, "ordered": True}, "xla"), ({}, "xla"), ({"bits": 8}, "tpu"), (MXFP4, "hopper")],
    ids=["floats", "int4", "int8 for a TPU", "mxfp4 for a GPU"],
)
def test_gradients_match_differences_in_float64(fields, layout, either_loop):
    case, rng = dataclasses.replace(SMALL, **fields), np.random.default_rng(1)
    x, routes, experts = operands = in_float32(case.arguments())
    found = jax.jit(lambda x, e: gradient(by_xla, x, routes, packed_experts(e, layout)))(x, experts)
    found, checked = dict(jax.tree.leaves_with_path(found)), 0
    leaves, tree = jax.tree.flatten_with_path(operands)

    def loss(moved, step):
        arrays = [leaf + step if path == moved else leaf for path, leaf in leaves]
        return np.sin(case.in_float64(*tree.unflatten(arrays))).sum()

    for path, leaf in leaves:
        if path in found:
            direction = rng.normal(size=leaf.shape)
            expected = (loss(path, 1e-8 * direction) - loss(path, -1e-8 * direction)) / 2e-8
            error = (np.asarray(found[path]) * direction).sum() - expected
            assert abs(error) < 1e-4 * np.linalg.norm(found[path]), path
            checked += 1
    assert checked == 2 + 3 * (4 if case.bits == 16 else 3)


def test_nan_stays_in_its_token_and_its_experts(either_loop):
    x, routes, experts = in_float32(dataclasses.replace(SMALL, bits=16, real_every=2).arguments())
    routes.experts[0] = 1, -1
    run = jax.jit(lambda x, experts: (by_xla(x, routes, experts), gradient(by_xla, x, routes, experts)))
    y, (of_x, of_routes, of_experts) = clean = run(x, experts)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(clean))

    x = x.copy()
    x[0] = np.nan
    unchosen = np.arange(SMALL.experts) == 2
    spoilt = run(x, jax.tree.map(lambda stack: np.where(unchosen, np.nan, stack.T).T, experts))
    assert np.isnan(spoilt[0][0]).all()
    for actual, expected in zip(
        (spoilt[0], spoilt[1][0], spoilt[1][1].weights), (y, of_x, of_routes.weights), strict=True
    ):
        np.testing.assert_array_equal(actual[1:], expected[1:])
    for actual, expected in zip(*map(jax.tree.leaves, (spoilt[1][2], of_experts)), strict=True):
        np.testing.assert_array_equal(actual[::3], expected[::3])


@pytest.mark.parametrize(("on_cpu", "multiplied"), [(True, 5), (False, 8)])
def test_the_loop_ends_with_the_groups_in_use(on_cpu, multiplied, monkeypatch):
    monkeypatch.setattr(loops, "BATCH_BYTES", 4 * 8 * 8 * 4)  # Four matrices.
    x, weight = jnp.ones((12, 2, 8)), jnp.ones((12, 8, 8))
    y = loops.product(jnp.array([5]), jnp.arange(12), x, weight, on_cpu=on_cpu)
    np.testing.assert_array_equal(y[:, 0, 0], 8 * (np.arange(12) < multiplied))


def test_a_weight_of_zero_has_a_gradient():
    x, routes, experts = in_float32(dataclasses.replace(SMALL, bits=16, top_k=1).arguments())
    slopes = jax.jit(jax.grad(lambda w: by_xla(x, Routes(routes.experts, w), experts).sum()))(
        0 * routes.weights
    )
    expected = SMALL.in_float64(x, Routes(routes.experts, np.ones_like(routes.weights)), experts)
    assert relative_error(slopes, expected.sum(1, keepdims=True)) < 1e-5


def in_a_jvp_rule(run):
    outer = jax.custom_jvp(lambda *operands: run(*operands))
    outer.defjvp(functools.partial(jax.jvp, run))
    return outer


def batched(run):
    def both(x, routes, experts):
        other = Routes(routes.experts[::-1], routes.weights)
        stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), (x, routes), (2 * x, other))
        return jax.vmap(run, (0, 0, None))(*stacked, experts)[0]

    return both


def sharded(run, check_vma=False):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:3], "tokens")
    specs = jax.P("tokens"), jax.P("tokens"), jax.P()
    return jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=check_vma)


@pytest.mark.parametrize(
    "transform", [jax.checkpoint, in_a_jvp_rule, batched, sharded, functools.partial(sharded, check_vma=True)]
)
def test_a_kernel_gets_the_derivative_of_the_reference(transform):
    def opaque(*operands):
        return jax.lax.stop_gradient(by_xla(*operands))

    operands = in_float32(dataclasses.replace(SMALL, bits=16).arguments())
    run = transform(pallas_kernels.experts._differentiable(opaque, lambda rows: rows))
    found = [jax.jit(functools.partial(gradient, each))(*operands) for each in (run, by_xla)]
    for actual, expected in zip(*map(jax.tree.leaves, found), strict=True):
        assert relative_error(actual, np.asarray(expected)) < 1e-5


def test_forward_mode_and_second_derivatives_match_differences():
    x, routes, experts = in_float32(Mixture(9, 3, hidden=8, width=4, bits=16).arguments())
    run = jax.jit(lambda x, experts: by_xla(x, routes, experts))
    check_grads(run, (x, experts), order=2, eps=1e-3, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("normalize", [False, True])
def test_routes_match_float64(normalize):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.normal(size=shape).astype(np.float32) for shape in [(6, 8), (10, 8), 10])
    x[4], real = np.nan, np.arange(6) != 4
    router = Router(weight, bias, 3, normalize)
    experts, weights = jax.jit(route)(x, router, real)
    shares = np.exp(x[real].astype(np.float64) @ weight.T + bias)
    np.testing.assert_array_equal(experts[real], np.argsort(-shares)[:, :3])
    np.testing.assert_array_equal(experts[4], -1)
    best = -np.sort(-shares)[:, :3]
    assert relative_error(weights[real], best / (best if normalize else shares).sum(1, keepdims=True)) < 1e-5
    slopes = jax.jit(jax.grad(lambda router: route(x, router, real).weights[real, 0].sum()))(router)
    assert np.isfinite(slopes.weight).all()


def test_operands_of_the_wrong_shape_are_refused():
    x, routes, experts = dataclasses.replace(SMALL, bits=16).arguments()
    with pytest.raises(ValueError, match=r"for x of 32 inputs, gate and up must be \[experts, width, 32\]"):
        by_xla(x[:, :32], routes, experts)
    with pytest.raises(ValueError, match="a row of experts and one of weights for each of 20 tokens"):
        by_xla(x[:20], routes, experts)
