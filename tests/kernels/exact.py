"""Weights and errors in float64."""

import numpy as np

from pallas_kernels.matmul import Codes, pack

E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


def in_float64(weight):
    if not isinstance(weight, Codes):
        return weight.astype(np.float64)
    group = np.arange(weight.values.shape[1]) // weight.group_size
    values = E2M1[weight.values] if weight.encoding == "mxfp4" else weight.values.astype(np.float64)
    return (values - weight.zeros[:, group]) * weight.scales.astype(np.float64)[:, group]


def packed(weights, backend):
    return [pack(weight, backend) if isinstance(weight, Codes) else weight for weight in weights]


def relative_error(actual, expected, axis=None):
    error = np.asarray(actual, np.float64) - expected
    return (np.linalg.norm(error, axis=axis) / np.linalg.norm(expected, axis=axis)).max()
