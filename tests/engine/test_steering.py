"""A hook as part of a model, judged by weights that steer alike."""

import numpy as np

from engine import tiny
from jaxllm.model.hooks.steering import steering

DIRECTION = np.random.default_rng(0).normal(size=128).astype(np.float32)


def steer(direction, layer, x, positions):
    return x + direction if layer == 0 else x, direction


def with_bias(model):
    first, *rest = model.layers
    ffn = first.ffn.replace(down=first.ffn.down.replace(bias=DIRECTION))
    return model.replace(layers=(first.replace(ffn=ffn), *rest))


def test_only_the_layers_that_a_hook_changes_are_wrapped():
    model = tiny.model()
    steered = steering(steer, DIRECTION, model)(model)
    assert steered.layers[1] is model.layers[1]
    (tokens,) = tiny.prompts(20)
    np.testing.assert_allclose(tiny.logits(tokens, steered), tiny.logits(tokens, with_bias(model)), atol=1e-4)
