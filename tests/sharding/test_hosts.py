"""Two real processes, joined by `jax.distributed` on loopback."""

import json

import host
import numpy as np
import pytest
from checkpoints import log_softmax

import jaxllm

pytestmark = pytest.mark.slow


def alone(folder, tokens):
    return log_softmax(jaxllm.forward(jaxllm.load(folder, dtype="float32"), tokens))


def test_two_hosts_agree_with_each_other_and_with_one_device(tmp_path):
    outputs = [tmp_path / f"{index}.json" for index in range(2)]
    host.run_on_two_hosts(host.__file__, outputs)
    first, second = (json.loads(output.read_text()) for output in outputs)
    assert first == second  # Although the engine was given no seed.
    assert first["told"] == [[2**40]] * 2 + [[2**40 + 1]] * 2

    sequences = np.array(first["sequences"])
    chosen = np.take_along_axis(alone(host.FLOAT, sequences)[:, :-1], sequences[:, 1:, None], -1)[..., 0]
    for actual, desired in [
        (first["logprobs"], chosen[:, -3:]),
        (first["scores"], chosen[-2:, :-3]),
        (log_softmax(first["logits"]), alone(host.QUANTIZED, host.PROMPTS)[:, -1]),
    ]:
        print(f"greatest difference: {np.abs(actual - desired).max():.1e}")
        np.testing.assert_allclose(actual, desired, atol=1e-4, rtol=0)
