"""Routing replay in the pure functions."""

import jax
import jax.numpy as jnp
import mixtures
import numpy as np
import pytest
from engine import tiny
from mixtures import EXPERTS, LAYERS, TOP_K

import jaxllm
from jaxllm.model.experts import Router
from pallas_kernels.experts import Routes, route

KEY = jax.random.key(0)
TOKENS, LENGTHS = np.array(tiny.prompts(12, 12)), np.array([12, 7])
SHAPE = (*TOKENS.shape, LAYERS, TOP_K)
FIXED = np.broadcast_to(np.array([[5, 2], [0, 7]]), SHAPE)


class FixedRouter(Router):
    """Always takes the two experts that its bias marks, with the softmax of their logits."""

    def __call__(self, x, context):
        experts = jnp.argsort(-self.bias)[:TOP_K]
        weights = jax.nn.softmax(x @ self.weight[experts].T)
        return Routes(jnp.broadcast_to(experts, weights.shape), weights)


class SilentRouter(Router):
    def __call__(self, x, context):
        return route(x, self.operands)


def with_routers(model, change):
    layers = [
        layer.replace(ffn=layer.ffn.replace(router=change(index, layer.ffn.router)))
        for index, layer in enumerate(model.layers)
    ]
    return model.replace(layers=layers)


def test_generate_gives_the_routes_of_its_sequences_and_the_same_tokens():
    model, options = mixtures.model(), {"max_tokens": 9, "n": 2, "stop_token_ids": range(40)}
    out = jaxllm.generate(model, TOKENS, LENGTHS, KEY, return_routes=True, **options)
    plain = jaxllm.generate(model, TOKENS, LENGTHS, KEY, **options)
    assert plain.routes is None and (plain.tokens == out.tokens).all()
    assert out.routes.shape == (*out.sequences.shape, LAYERS, TOP_K) and len(set(out.lengths.tolist())) > 1
    lengths = LENGTHS.repeat(2) + np.asarray(out.lengths)
    for routes, sequence, length in zip(np.asarray(out.routes), out.sequences, lengths, strict=True):
        mixtures.assert_routes(routes, np.asarray(sequence)[:length])
    scores = jaxllm.score(model, out.sequences, lengths, routes=out.routes)
    np.testing.assert_allclose(scores, jaxllm.score(model, out.sequences, lengths), atol=1e-6)


@pytest.mark.parametrize("remat", [True, False])
def test_given_routes_are_taken_and_gradients_reach_the_router(remat):
    def fixed(index, router):
        return FixedRouter(router.weight, jnp.zeros(EXPERTS).at[FIXED[0, 0, index]].set(1), TOP_K)

    def value_and_gradients(model, routes):
        value, gradient = jax.value_and_grad(
            lambda model: jaxllm.score(model, TOKENS, LENGTHS, routes=routes, remat=remat).sum()
        )(model)
        return value, np.stack([layer.ffn.router.weight for layer in gradient.layers])

    value, gradients = value_and_gradients(mixtures.model(), FIXED)
    expected_value, expected = value_and_gradients(with_routers(mixtures.model(), fixed), None)
    np.testing.assert_allclose(value, expected_value, rtol=1e-6)
    np.testing.assert_allclose(gradients, expected, atol=1e-4)
    assert np.abs(gradients[0, 5]).max() > 0.01


def test_a_token_with_no_routes_chooses_and_padding_may_hold_anything():
    model, given = mixtures.model(), FIXED.copy()
    given[:, :4], given[1, 7:] = -1, 99
    _, taken = jaxllm.score(model, TOKENS, LENGTHS, routes=given, return_routes=True)
    np.testing.assert_array_equal(taken[1, :4], mixtures.expected_routes(TOKENS[1, :4]))
    assert (taken[:, 4:7] == FIXED[:, 4:7]).all() and (taken[1, 7:] == -1).all()


def test_dense_layers_have_no_routes_and_a_hook_comes_last():
    model = mixtures.model(num_hidden_layers=4, decoder_sparse_step=2)
    _, routes, calls = jaxllm.forward(
        model,
        TOKENS,
        return_routes=True,
        hook=lambda calls, layer, x, positions: (x, calls + 1),
        hook_state=0,
    )
    assert routes.shape == SHAPE and calls == 4
    np.testing.assert_array_equal(routes[0], mixtures.expected_routes(TOKENS[0], model))


@pytest.mark.parametrize("wrong", [(3, EXPERTS), (3, 3), (3, -1), (-2, -2)])
def test_wrong_routes_are_refused_on_the_host_and_spoil_one_row_on_the_device(wrong):
    routes = FIXED.copy()
    routes[1, 2, 0] = wrong
    with pytest.raises(ValueError, match=r"routes\[1, 2, 0\] is .* different experts from 0 to 7"):
        jaxllm.score(mixtures.model(), TOKENS, routes=routes)
    scores = jaxllm.score(mixtures.model(), TOKENS, routes=jnp.asarray(routes))
    assert np.isfinite(scores[0]).all() and np.isnan(scores[1]).all()


def test_what_cannot_be_replayed_is_refused_by_name():
    model = mixtures.model()
    with pytest.raises(ValueError, match=r"routes must have shape \[2, 12, 2, 2\], not \[2, 11, 2, 2\]"):
        jaxllm.score(model, TOKENS, routes=FIXED[:, 1:])
    with pytest.raises(ValueError, match=r"^routes needs a mixture of experts"):
        jaxllm.score(tiny.model(), TOKENS, routes=FIXED)
    with pytest.raises(ValueError, match="return_routes needs a mixture of experts"):
        jaxllm.generate(tiny.model(), TOKENS, None, KEY, max_tokens=2, return_routes=True)
    uneven = with_routers(model, lambda index, router: router.replace(top_k=index + 1))
    with pytest.raises(ValueError, match="the same top_k"):
        jaxllm.forward(uneven, TOKENS, return_routes=True)
    silent = with_routers(model, lambda _, router: SilentRouter(**vars(router)))
    with pytest.raises(ValueError, match=r"must call context\.report_routes once"):
        jaxllm.forward(silent, TOKENS, return_routes=True)


@pytest.mark.slow
def test_replicas_replay_their_own_rows_under_a_hook_that_changes_the_routes():
    def steer(state, layer, x, positions):
        return x[..., ::-1], state

    model = mixtures.model(jaxllm.make_mesh(data=2, model=2))
    out, _ = jaxllm.generate(model, TOKENS, LENGTHS, KEY, max_tokens=5, return_routes=True, hook=steer)
    sequences, lengths = np.asarray(out.sequences), LENGTHS + np.asarray(out.lengths)
    _, expected, _ = jaxllm.score(mixtures.model(), sequences, lengths - 1, return_routes=True, hook=steer)
    np.testing.assert_array_equal(out.routes, expected)
    _, taken = jaxllm.score(model, sequences, lengths - 1, routes=out.routes, return_routes=True)
    _, free = jaxllm.score(model, sequences, lengths - 1, return_routes=True)
    assert (taken == out.routes).all() and (free != out.routes).any()
