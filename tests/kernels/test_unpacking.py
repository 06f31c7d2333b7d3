"""The GPU kernels' unpacking, with NumPy in the place of its few instructions, so that it needs no GPU."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import in_float64
from kernel_cases import Product

from pallas_kernels.matmul import pack
from pallas_kernels.matmul.layouts.gpu import ROWS, affine_group, value_words

pytestmark = pytest.mark.cuda_compiler
THREADS = np.arange(128)
WEIGHTS = {
    "int4": {"group": 32},
    "int8": {"bits": 8, "scale_dtype": "float16"},
    "mxfp4": {"group": 32, "encoding": "mxfp4"},
    "fp8": {"bits": 8, "encoding": "fp8"},
    "fp8 with float32 scales": {"bits": 8, "group": 64, "scale_dtype": "float32", "encoding": "fp8"},
    "nvfp4": {"group": 16, "encoding": "nvfp4"},
}


def halves(words):
    return np.asarray(words, np.uint32).reshape(-1).view(jnp.bfloat16).reshape(-1, 2).astype(np.float64)


def joined(pairs):
    return np.ascontiguousarray(pairs).astype(jnp.bfloat16).view(np.uint32)[:, 0]


@pytest.fixture
def unpacking(monkeypatch):
    from pallas_kernels.matmul.gpu import unpacking  # Mosaic GPU is not importable everywhere.

    def remainder(word):
        whole, high = ((word & np.uint32(mask)).view(np.float32) for mask in (0xFFFFFF00, 0xFFFF0000))
        return joined(np.stack([whole - high] * 2, -1))

    instructions = {
        "prmt.b32 $0, $1, 0, 0x4040;": lambda word: (word & 0xFF) * 0x10001,
        "prmt.b32 $0, $1, $1, 0x3232;": lambda word: (word >> 16) * 0x10001,
        unpacking._SCALE_REMAINDER: remainder,
        unpacking._BOTH_HALVES[0]: lambda word: (word & 0xFFFF) * 0x10001,
        unpacking._BOTH_HALVES[1]: lambda word: (word >> 16) * 0x10001,
    }
    replacements = {
        "word": np.uint32,
        "arith": types.SimpleNamespace(andi=np.bitwise_and, ori=np.bitwise_or, shrui=np.right_shift),
        "llvm": types.SimpleNamespace(intr_fshl=lambda high, low, count: high << count | low >> 32 - count),
        "ptx": lambda text, word: instructions[text](word),
        "multiply_pairs": lambda a, b, plus=0: joined(halves(a) * halves(b) + halves(plus)),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(unpacking, name, replacement)
    return unpacking


@pytest.mark.parametrize(
    ("name", "unscaled"), [(name, False) for name in WEIGHTS] + [(n, True) for n in WEIGHTS if n != "mxfp4"]
)
def test_each_thread_gets_its_weights_of_the_tensor_cores_operand(name, unscaled, unpacking):
    codes = Product(0, 128, (), **WEIGHTS[name]).weight(np.random.default_rng(0), ROWS)
    weight = jax.jit(lambda codes: pack(codes, "hopper"))(codes)
    values, scales = np.split(np.asarray(weight.arrays[0]).view(np.uint32).ravel(), [value_words(codes.bits)])
    values = values.reshape(-1, 128, 4).swapaxes(1, 2).reshape(-1, 128)  # Four words in each load.
    lift = 2.0 ** unpacking.SHORTFALL[codes.encoding]

    actual = np.full((ROWS, 128), np.nan)
    for pair in range(32):
        rows, first = THREADS // 4 * 2 + pair % 2, pair // 2 * 8
        own = scales.reshape(-1, ROWS)[:, rows]
        got = halves(unpacking.unpack_pair(values, own, pair, weight, unscaled))
        if unscaled:
            affine = unpacking.affine_word(own, first - first % affine_group(weight), weight)
            got *= (affine >> 8 << 8).view(np.float32)[:, None]
        columns = (first + THREADS % 4 * 2)[:, None] + np.arange(2)
        actual[rows[:, None], columns] = got * (lift if unscaled or name == "mxfp4" else 1)
    # A scale keeps 16 bits, and a scaled weight is rounded to bfloat16's 8.
    np.testing.assert_allclose(actual, in_float64(codes), rtol=2**-15 if unscaled else 2**-8 + 2**-13)
