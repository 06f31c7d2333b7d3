"""Checkpoints written by other tools give the logprobs that transformers gives."""

import jax
import numpy as np
import pytest
from checkpoints import (
    CHECKPOINTS,
    LONG_TOKENS,
    NAMES,
    TOLERANCE,
    assert_close,
    assert_is_checkpoint,
    cached_logprobs,
    expected,
    logprobs,
    of_next_tokens,
    references,
    write_variant,
)

import jaxllm

# Each is another way to lie on the devices: 3 groups over 2 or 4, 2 KV heads over 4, a permuted input.
ON_EVERY_MESH = [
    "awq-gemm-g128",
    "awq-gemm-g64",
    "llama3-rope",
    "mistral-window",
    "qwen3",
    "gptq-v1-asym-actorder-g64",
]
OTHERS = [name for name in NAMES if name not in ON_EVERY_MESH]
EACH_WAY = ["gpt-neox", "ministral", "mistral3", "olmo3", "smollm3"]  # Also on one device.


def load(name, devices=1, **options):
    return jaxllm.load(
        CHECKPOINTS / name, mesh=jaxllm.make_mesh(model=devices), **{"dtype": "float32"} | options
    )


def skip_without(devices):
    if jax.device_count() < devices:
        pytest.skip(f"needs {devices} devices")


@pytest.mark.parametrize(
    ("name", "devices"),
    [(name, devices) for name in ON_EVERY_MESH for devices in (1, 2, 4)] + [(name, 4) for name in OTHERS],
)
def test_forward(name, devices):
    skip_without(devices)
    assert_is_checkpoint(load(name, devices), name)


@pytest.mark.parametrize(
    ("name", "devices"),
    [(name, devices) for name in ON_EVERY_MESH[:-1] for devices in (1, 2, 4)]
    + [(name, 1) for name in ("gemma3", "gpt2", "phi3-longrope", *EACH_WAY)],
)
def test_prefill_and_decode(name, devices):
    skip_without(devices)
    tokens, recorded = expected(name)
    assert_close(cached_logprobs(load(name, devices), tokens), recorded)


def test_act_order_in_bfloat16_is_as_close_as_transformers_in_bfloat16():
    tokens, recorded = expected(name := "gptq-v1-asym-actorder-g64")
    assert np.abs(logprobs(load(name, dtype="bfloat16"), tokens) - recorded).mean() < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_hopper_kernels_are_as_close_as_xla(name):
    tokens, recorded = expected(name)
    hopper, xla = (
        np.abs(cached_logprobs(load(name, dtype="bfloat16", kernels=kernels), tokens) - recorded)
        for kernels in ("hopper", "xla")
    )
    print(
        f"{name}: mean {hopper.mean():.4f}, XLA {xla.mean():.4f}; max {hopper.max():.3f}, XLA {xla.max():.3f}"
    )
    # The two round in different places, so their errors are two samples of the same noise.
    assert hopper.mean() < 1.3 * xla.mean()
    assert hopper.max() < 2 * xla.max()
    assert xla.mean() < 0.05


@pytest.mark.parametrize("variant", references()["variants"])
def test_other_settings(variant, tmp_path):
    recorded = references()["variants"][variant]
    model = jaxllm.load(write_variant(tmp_path, **recorded["recipe"]), dtype="float32")
    assert_close(of_next_tokens(logprobs(model, LONG_TOKENS), LONG_TOKENS), recorded["logprobs"])


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "source", "tolerance"),
    # On Pythia, transformers' own two kinds of attention differ by 6e-3 in float32.
    [("gpt2", "openai-community/gpt2", TOLERANCE), ("pythia", "EleutherAI/pythia-70m", 6e-3)],
)
def test_real_models_give_the_greedy_tokens_of_transformers(name, source, tolerance):
    recorded, model = references()[name], jaxllm.load(source, dtype="float32")
    out = jaxllm.generate(model, [recorded["prompt"]], None, jax.random.key(0), max_tokens=32, temperature=0)
    assert out.tokens[0].tolist() == recorded["tokens"]
    np.testing.assert_allclose(out.logprobs[0], recorded["logprobs"], atol=tolerance, rtol=0)
