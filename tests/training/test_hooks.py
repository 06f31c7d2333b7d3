"""Reading and steering the residual stream."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import CHECKPOINTS, on_mesh

import jaxllm

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
TOKENS, LENGTHS = np.random.default_rng(0).integers(256, size=(2, 10)), np.array([10, 4])
DIRECTION = np.random.default_rng(1).normal(size=128).astype(np.float32)
MESHES = pytest.mark.parametrize("sizes", [(1, 1), (2, 2)], ids="{0[0]}x{0[1]}".format)


load = functools.partial(on_mesh, "llama3-rope")


def with_bias(vector):
    """Steering after the first block, by another route."""
    model = load()
    first, *rest = model.layers
    return model.replace(layers=(first.replace(down=first.down.replace(bias=vector)), *rest))


def steer_and_count(state, layer, x, positions):
    vector, seen = state
    return x + vector * (layer == 0), (vector, seen + (positions >= 0).sum())


def assert_same(actual, desired):
    np.testing.assert_allclose(actual, desired, atol=1e-4, rtol=0, equal_nan=False)


@MESHES
def test_a_hook_reads_the_same_stream_with_and_without_a_cache(sizes):
    def record(streams, layer, x, positions):
        rows = jnp.arange(len(x))[:, None]
        return x, streams.at[layer, rows, positions].set(x, mode="drop", wrap_negative_indices=False)

    model, empty = load(sizes), {"hook": record, "hook_state": np.zeros((2, 2, 10, 128), np.float32)}
    logits, streams = jax.device_get(jaxllm.forward(model, TOKENS, **empty))
    last = streams[-1] / np.sqrt((streams[-1] ** 2).mean(-1, keepdims=True) + model.config.norm_eps)
    assert_same(logits, (last * np.asarray(model.final_norm.scale)) @ np.asarray(model.head.weight).T)

    _, cache, state = jaxllm.prefill(model, jaxllm.init_cache(model, 2, 16), TOKENS, [9, 4], **empty)
    *_, state = jaxllm.decode(model, cache, TOKENS[:, 9], active=[True, False], hook=record, hook_state=state)
    assert_same(state, streams * (np.arange(10) < LENGTHS[:, None])[..., None])


@MESHES
def test_steering_during_generation_equals_a_bias(sizes):
    options = {"max_tokens": 8, "n": 2, "temperature": 0}
    unstopped = jaxllm.generate(with_bias(DIRECTION), TOKENS, LENGTHS, KEY, **options)
    options["stop_token_ids"] = [int(unstopped.tokens[0, 1])]  # One replica is done before the other.
    desired = jaxllm.generate(with_bias(DIRECTION), TOKENS, LENGTHS, KEY, **options)
    hook = {"hook": steer_and_count, "hook_state": (DIRECTION, 0)}
    out, (_, seen) = jaxllm.generate(load(sizes), TOKENS, LENGTHS, KEY, **options, **hook)
    assert out.tokens.tolist() == desired.tokens.tolist() and len(set(out.lengths.tolist())) > 1
    assert_same(out.logprobs, desired.logprobs)
    assert seen == 2 * (LENGTHS.sum() + (np.asarray(out.lengths) - 1).sum())


@MESHES
def test_a_gradient_reaches_what_a_hook_closes_over(sizes):
    def steered(vector):
        def hook(total, layer, x, positions):
            return x + vector * (layer == 0), total + x.mean() * (layer == 1)

        scores, mean = jaxllm.score(load(sizes), TOKENS, LENGTHS, hook=hook, hook_state=0.0)
        return scores.sum() + mean

    def biased(vector):
        def hook(total, layer, x, positions):
            return x, x.mean()

        scores, mean = jaxllm.score(with_bias(vector), TOKENS, LENGTHS, hook=hook, hook_state=0.0)
        return scores.sum() + mean

    assert_same(*(jax.jit(jax.grad(function))(DIRECTION) for function in (steered, biased)))


def test_generate_takes_no_gradient_from_what_a_hook_closes_over():
    def total(vector):
        def hook(seen, layer, x, positions):
            return x + vector, seen + vector.sum()

        out, seen = jaxllm.generate(load(), TOKENS, LENGTHS, KEY, max_tokens=2, hook=hook, hook_state=0.0)
        return out.logprobs.sum() + seen

    assert jax.eval_shape(jax.grad(total), DIRECTION).shape == DIRECTION.shape


@dataclasses.dataclass
class Steer:
    vector: np.ndarray
    calls: int = 0

    def __call__(self, state, layer, x, positions):
        self.calls += 1
        return x + self.vector, state


def test_a_hook_may_be_an_object_that_holds_arrays_and_each_is_traced_once():
    first, second, third = (Steer(DIRECTION * n) for n in range(3))
    for hook in (first, second, first, third.__call__, third.__call__):
        jax.eval_shape(lambda hook=hook: jaxllm.forward(load(), TOKENS, hook=hook))
    assert first.calls == second.calls == third.calls == len(load().layers)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_closing_over_an_array_on_explicit_axes_is_explained():
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])
    model = jaxllm.load(CHECKPOINTS / "llama3-rope", mesh=mesh, dtype="float32")
    with pytest.raises(ValueError, match="pass that array in hook_state"):
        jaxllm.forward(model, TOKENS, hook=Steer(model.final_norm.scale))


def test_a_hook_that_is_not_one_is_named():
    for hook, message in (
        (None, "hook must be a function"),
        (lambda state, layer, x, positions: x, r"must return \(x, state\)"),
        (lambda state, layer, x, positions: (x[:, 0], state), r"but returned \(2, 128\)"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxllm.forward(load(), TOKENS, hook=hook, hook_state=0)
