"""FP8 and FP4 matrices. The tools that write them agree on the bytes, and differ in the scales' names."""

import re
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from jaxllm.checkpoint.formats.common import group_size_of
from jaxllm.checkpoint.formats.packed_ints import PackedInts
from jaxllm.checkpoint.tensors import E4M3, Tensor, Tensors
from jaxllm.checks import is_integer, must_be
from jaxllm.quantization.rounding import MXFP4, NVFP4
from pallas_kernels.padding import cdiv

Block = tuple[int, int]  # The outputs and the inputs that share a scale.

MANTISSA_BITS = 7  # A scale in a byte is the exponent of a bfloat16, which lies above these.
# With these, other engines round activations and the KV cache. They change no weight.
ACTIVATION_SCALES = re.compile(
    r"\.(input_(global_)?scale|activation_scale|(q|k|v|kv|prob)_scale|k_proj\.k_bias|v_proj\.v_bias)$"
)


def read_block(setting: str, value: object) -> Block:
    if not (isinstance(value, list | tuple) and len(value) == 2 and all(map(is_integer, value))):
        raise must_be(setting, "two integers", value)
    return value[0], value[1]


def open_fp8(
    tensors: Tensors, module: str, shape: tuple[int, ...], suffix: str, blocks: Sequence[Block]
) -> Callable[[], PackedInts]:
    """Its scales, named `suffix`, are one for the matrix, one for each output, or one for each block."""
    (outputs, inputs), name = shape, module + suffix
    values = tensors.take_exactly(f"{module}.weight", E4M3, outputs, inputs)
    scales = tensors.take_any(name)
    grid = _grid(name, scales)
    rows = group_size_of(name, grid[0], outputs, (1, *(block[0] for block in blocks)), "outputs")
    size = group_size_of(name, grid[1], inputs, (block[1] for block in blocks))

    def read() -> PackedInts:
        per_block = read_scales(name, scales).reshape(grid)
        words = byte_words(_finite(f"{module}.weight", values.read()))
        return PackedInts(words, per_block.repeat(rows, 0)[:outputs], None, "rows", 8, size, encoding="fp8")

    return read


def open_fp4(
    tensors: Tensors, module: str, shape: tuple[int, ...], suffix: str, second: str, divides: bool
) -> Callable[[], PackedInts]:
    """MXFP4 or NVFP4, with its values named `suffix`. NVFP4's `second` scale multiplies, or `divides`."""
    (outputs, inputs), name = shape, f"{module}.weight_scale"
    values = tensors.take_exactly(module + suffix, np.uint8, outputs, cdiv(inputs, 2))
    kind, dtype = (MXFP4, np.uint8) if tensors.take_any(name).dtype == np.uint8 else (NVFP4, E4M3)
    scales = tensors.take_exactly(name, dtype, outputs, cdiv(inputs, kind.group_size))
    whole = tensors.take_any(module + second) if kind == NVFP4 else None
    if whole and (grid := _grid(module + second, whole)) != (1, 1):
        raise ValueError(f"{module}{second} has {grid[0] * grid[1]} values, but NVFP4 has one")

    def read() -> PackedInts:
        own = read_scales(name, scales)
        words = PackedInts(
            byte_words(values.read()), own, None, "rows", 4, kind.group_size, None, kind.encoding
        )
        if whole is None:
            return words
        with np.errstate(divide="ignore"):
            factor = whole.read().astype(np.float32).reshape(1, 1) ** (-1 if divides else 1)
        return words.replace(row_scales=_finite(module + second, factor).repeat(outputs, 0))

    return read


def read_scales(name: str, tensor: Tensor) -> Float[np.ndarray, "*shape"]:
    """A byte s means 2**(s - 127)."""
    stored = tensor.read()
    if stored.dtype == np.uint8:
        stored = (stored.astype(np.uint16) << MANTISSA_BITS).view(jnp.bfloat16)
    return _finite(name, stored)


def byte_words(rows: np.ndarray) -> UInt32[np.ndarray, "*rows words"]:
    """A row's last word is filled with zeros."""
    rows, missing = np.ascontiguousarray(rows).view(np.uint8), -rows.shape[-1] % 4
    return (np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, missing)]) if missing else rows).view(np.uint32)


def _grid(name: str, scales: Tensor) -> tuple[int, int]:
    """The scales along the outputs and along the inputs. ModelOpt gives each an axis of 1 for its block."""
    match scales.shape:
        case () | (_,):
            return (*scales.shape, 1)[0], 1
        case (rows, columns) | (rows, 1, columns, 1):
            return rows, columns
    raise ValueError(f"{name} has shape {list(scales.shape)}, which is no grid of scales")


def _finite(name: str, array: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """The kernels would take E4M3's NaN for a number. It is sought among bytes, which is far quicker."""
    if (array.view(np.uint8) | 0x80).max() == 0xFF if array.dtype == E4M3 else not np.isfinite(array).all():
        raise ValueError(f"{name} is damaged: it makes weights that are not finite")
    return array
