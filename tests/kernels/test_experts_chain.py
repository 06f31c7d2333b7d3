import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import in_float64, relative_error
from expert_cases import CHAINED_MIXTURES, packed_experts

from pallas_kernels.experts import Routes
from pallas_kernels.experts.chain import chain_with_experts

BACKENDS = ["xla", pytest.param("hopper", marks=pytest.mark.gpu)]


def rms_norm(x, scale, eps):
    return x / np.sqrt(np.square(x).mean(1, keepdims=True) + eps) * scale


def product(x, link):
    return x @ in_float64(link.weights[0]).T + link.biases[0]


def check(case, operands, result):
    """It takes the kernel's choices once they are shown to be the best, since rounding can swap near ties."""
    (x, before, mixture, after, residual), ((stream, products, _), chosen) = operands, result
    real, router, chosen = mixture.real, mixture.router, np.asarray(chosen)
    np.testing.assert_array_equal(chosen[~real], -1)
    chosen = chosen[real]
    if case.linked:
        residual = in_float64(residual[real]) + product(in_float64(x[real]), before[0])
        x = rms_norm(residual, before[0].scale, before[0].eps)
    else:
        x = in_float64(x[real]) if case.scale is None else rms_norm(in_float64(x[real]), case.scale, 0.5)
    logits = x @ router.weight.T + router.bias
    own = np.take_along_axis(logits, chosen, 1)
    assert all(len(set(row)) == router.top_k for row in chosen)
    best = -np.sort(-logits)[:, : router.top_k]
    np.testing.assert_allclose(own, best, atol=0.03 if case.linked or case.normed else 1e-5, rtol=0)
    weights = np.exp(own) / np.exp(own if router.normalize else logits).sum(1, keepdims=True)
    y = case.mixture.in_float64(x, Routes(chosen - case.first_expert, weights), mixture.experts)
    if case.linked:
        assert relative_error(stream.x[real], residual + y, axis=1) < 1e-2
        y = product(rms_norm(residual + y, mixture.scale, mixture.eps), after[0])
    actual, routed = np.asarray(products[0])[real], y.any(1)
    np.testing.assert_array_equal(actual[~routed], 0)
    # Weights, products and activations are rounded to bfloat16. One activation can dominate a token.
    assert relative_error(actual, y) < 1e-2 and relative_error(actual[routed], y[routed], axis=1) < 3e-2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CHAINED_MIXTURES)
def test_a_mixture_in_a_chain_matches_float64_for_one_input_after_another(name, backend):
    case = CHAINED_MIXTURES[name]
    x, *others = case.arguments()
    packed = jax.jit(packed_experts, static_argnums=1)(others, backend)
    run = jax.jit(lambda x, packed, zero: case.run(x, *packed, backend=backend, zero=zero))
    seen, zero = {}, np.zeros(1, np.int32)
    # A block that read too early would find what the call before left there.
    for sign in (1, -1) * 3:
        (_, (y,), zero), _ = result = run(sign * x, packed, zero)
        if sign not in seen:
            check(case, (sign * x, *others), result)
        np.testing.assert_array_equal(y[others[1].real], seen.setdefault(sign, y)[others[1].real])


@pytest.mark.parametrize("backend", ["xla", pytest.param("hopper", marks=pytest.mark.gpu)])
def test_the_gradient_through_a_mixture_in_a_chain_is_that_of_float32(backend):
    case = CHAINED_MIXTURES["sixteen tokens, all to one expert"]
    x, *others = case.arguments()

    def gradient(x, others, backend):
        packed = packed_experts(others, backend)
        return jax.grad(lambda x: case.run(x, *packed, backend=backend)[0].products[0].sum(dtype="float32"))(
            x
        )

    gradient = jax.jit(gradient, static_argnums=2)
    expected = gradient(x.astype(np.float32), [*others[:3], others[3].astype(np.float32)], "xla")
    assert relative_error(gradient(x, others, backend), np.asarray(expected)) < 2e-2


def test_links_must_meet_a_mixture_at_a_norm():
    x, before, mixture, after, _ = CHAINED_MIXTURES["one token"].arguments()
    with pytest.raises(ValueError, match="needs a scale"):
        chain_with_experts(x, before, dataclasses.replace(mixture, scale=None), after, backend="xla")
    with pytest.raises(ValueError, match=r"a residual of shape \(8, 1024\)"):
        chain_with_experts(x, before, mixture, after, backend="xla", residual=jnp.zeros(3))
