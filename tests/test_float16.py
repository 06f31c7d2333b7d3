"""float16, which a T4 gets, on a real checkpoint."""

import numpy as np
import pytest
from checkpoints import cached_logprobs
from engine import tiny

import jaxllm

pytestmark = pytest.mark.slow


@pytest.mark.hub
def test_float16_is_as_close_to_float32_as_bfloat16_is():
    case = tiny.RECORDED["smollm2_greedy"][-1]
    exact, *halves = (
        cached_logprobs(
            jaxllm.load("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype, kernels="xla"),
            case["prompt"] + case["tokens"],
        )
        for dtype in ("float32", "float16", "bfloat16")
    )
    float16, bfloat16 = ([np.abs(half - exact).mean(), np.abs(half - exact).max()] for half in halves)
    print(f"mean and greatest error: float16 {float16}, bfloat16 {bfloat16}")
    assert np.less_equal(float16, bfloat16).all()
