"""Weights and errors in float64."""

import jax.numpy as jnp
import numpy as np

from pallas_kernels.matmul import Codes, pack

E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
E4M3 = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float64)
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


def in_float64(weight):
    if not isinstance(weight, Codes):
        return weight.astype(np.float64)
    group = np.arange(weight.values.shape[1]) // weight.group_size
    if weight.encoding == "int":
        values = weight.values.astype(np.float64) - weight.zeros[:, group]
    else:
        values = (E4M3 if weight.encoding == "fp8" else E2M1)[weight.values]
    scaled = values * weight.scales.astype(np.float64)[:, group]
    return scaled if weight.row_scales is None else scaled * weight.row_scales


def packed(weights, backend):
    return [pack(weight, backend) if isinstance(weight, Codes) else weight for weight in weights]


def relative_error(actual, expected, axis=None):
    error = np.asarray(actual, np.float64) - expected
    return (np.linalg.norm(error, axis=axis) / np.linalg.norm(expected, axis=axis)).max()
