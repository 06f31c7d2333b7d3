"""The gated delta rule against its definition, a token at a time in float64."""

import jax
import numpy as np
import pytest
from scipy import special

from pallas_kernels.delta_rule import (
    DeltaWeights,
    Runs,
    Sizes,
    copy_states,
    delta_rule,
    empty_states,
    ragged_delta_rule,
)

SIZES = Sizes(key_heads=2, value_heads=4, key_dim=8, value_dim=16, taps=4)
RNG = np.random.default_rng
WEIGHTS = DeltaWeights(
    RNG(0).normal(0, 0.5, (SIZES.channels, SIZES.taps)).astype(np.float32),
    np.float32([-8, -3, 0, 4]),  # From a head that forgets nothing to one that forgets at once.
    np.float32([0, 1, -1, 2]),
    SIZES,
)
step = jax.jit(ragged_delta_rule)


def inputs(length, seed=1):
    return RNG(seed).standard_normal((length, SIZES.columns), np.float32)


def exact(x):
    x, state, out = np.float64(x), np.zeros((4, 8, 16)), []
    padded = np.pad(x[:, : SIZES.channels], ((3, 0), (0, 0)))
    for position, token in enumerate(x):
        mixed = (padded[position : position + 4].T * WEIGHTS.convolution).sum(1)
        q, k, v = np.split(mixed * special.expit(mixed), [16, 32])
        q, k = (each.reshape(2, 8).repeat(2, 0) for each in (q, k))
        q, k = (each / np.sqrt((each**2).sum(1, keepdims=True) + 1e-6) for each in (q, k))
        rate = np.exp(np.float64(WEIGHTS.log_rate)) * np.logaddexp(0, token[-8:-4] + WEIGHTS.decay_bias)
        state = state * np.exp(-rate)[:, None, None]
        error = v.reshape(4, 16) - np.einsum("hk,hkv->hv", k, state)
        state = state + np.einsum("h,hk,hv->hkv", special.expit(token[-4:]), k, error)
        out.append(np.einsum("hk,hkv->hv", q, state) / 8**0.5)
    return np.array(out)


def assert_close(actual, desired):
    np.testing.assert_allclose(actual, desired, atol=5e-6, rtol=0, equal_nan=False)


def dirty_states(slots, drafts=0):
    states = empty_states(slots, SIZES, np.float32, drafts)
    return states._replace(
        matrices=states.matrices + np.nan, inputs=states.inputs + np.nan, lengths=states.lengths + 5
    )


def test_the_chunked_and_the_recurrent_form_agree_over_4096_tokens():
    x = inputs(4096)
    x[1000:1200] = x[1000]  # Equal keys make a chunk's triangle as ill-conditioned as it can be.

    def decode(states, position):
        one, zero = np.ones(1, np.int32), np.zeros(1, np.int32)
        runs = Runs(zero, zero, position[None], one, zero, max_new=1)
        out, states = step(jax.numpy.asarray(x)[position][None], WEIGHTS, states, runs)
        return states, out[0]

    assert_close(
        jax.lax.scan(decode, dirty_states(1), np.arange(4096, dtype=np.int32))[1], expected := exact(x)
    )
    assert_close(delta_rule(x[None], WEIGHTS)[0], expected)


def test_packed_sequences_start_afresh():
    lengths = [1, 2, 70, 55, 9]
    x, positions = inputs(sum(lengths)), np.concatenate([np.arange(length) for length in lengths])
    expected = np.concatenate([exact(each) for each in np.split(x, np.cumsum(lengths)[:-1])])
    assert_close(delta_rule(x[None], WEIGHTS, positions[None])[0], expected)


@pytest.mark.parametrize(("room", "max_new"), [(0, 1), (0, 150), (7, 1), (7, 8), (7, 150)])
def test_ragged_steps_with_idle_sequences_and_drafts_that_are_taken_back(room, max_new):
    rng, count, slots = RNG(2), 11, RNG(3).permutation(13)[:11]
    states, accepted = dirty_states(13, room), [inputs(0)] * count
    for turn in range(6):
        new = rng.choice([0, 1, 1, min(5, max_new), min(8, max_new), max_new], count)
        drafts = np.where(new <= 8, np.maximum(new - 1, 0), 0) * bool(room)
        x = inputs(count * (max_new + 1), seed=turn)
        starts = np.arange(count) * (max_new + 1)
        x[starts + new] = np.nan  # No sequence's row.
        runs = Runs(*np.int32([slots, starts, list(map(len, accepted)), new, drafts]), max_new=max_new)
        out, states = step(x, WEIGHTS, states, runs)
        for index in np.flatnonzero(new):
            rows = slice(starts[index], starts[index] + new[index])
            whole = np.concatenate([accepted[index], x[rows]])
            assert_close(out[rows], exact(whole)[-new[index] :])
            accepted[index] = whole[: len(whole) - rng.integers(drafts[index] + 1)]
    assert np.isnan(np.delete(states.matrices, slots, 0)).all()


def test_a_copy_may_be_copied_again():
    states = empty_states(4, SIZES, np.float32)._replace(lengths=np.int32([[5], [6], [7], [8]]))
    (copied,) = jax.jit(copy_states)([states], np.int32([[0, 1], [3, -1], [1, 2], [3, 0]]))
    assert copied.lengths.ravel().tolist() == [8, 5, 5, 8]
