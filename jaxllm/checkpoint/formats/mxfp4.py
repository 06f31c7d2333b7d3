"""gpt-oss's experts in MXFP4: 4-bit floats, in groups of 32 that share a power of two."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxllm.checkpoint.formats.common import lowercase
from jaxllm.checkpoint.formats.packed_ints import PackedInts
from jaxllm.checkpoint.tensors import Tensor, Tensors
from jaxllm.model.config import Origin, Settings
from jaxllm.quantization.rounding import MXFP4
from pallas_kernels.matmul import Codes
from pallas_kernels.padding import cdiv

GROUP = MXFP4.group_size
MANTISSA_BITS = 7  # A stored scale is the exponent of a bfloat16, which lies above these.


def declares_mxfp4(origin: Origin) -> bool:
    q = origin.settings.get("quantization_config")
    return isinstance(q, dict) and lowercase(q.get("quant_method")) == "mxfp4"


class Mxfp4:
    marker = "_blocks"
    usual = MXFP4

    def __init__(self, q: Settings) -> None:
        """It has no settings that the tensors do not show."""

    def open(self, tensors: Tensors, module: str, shape: tuple[int, ...]) -> Callable[[], PackedInts]:
        rows, groups = shape[:-1], cdiv(shape[-1], GROUP)
        blocks = _take_bytes(tensors, f"{module}_blocks", *rows, groups, GROUP // 2)
        exponents = _take_bytes(tensors, f"{module}_scales", *rows, groups)

        def read() -> PackedInts:
            words = blocks.read().reshape(*rows, -1).view(np.uint32)
            scales = (exponents.read().astype(np.uint16) << MANTISSA_BITS).view(jnp.bfloat16)
            return PackedInts(
                words, scales, np.zeros(scales.shape, np.uint8), "rows", 4, GROUP, None, "mxfp4"
            )

        return read


def mxfp4_tensors(codes: Codes, module: str) -> dict[str, np.ndarray]:
    """What `Mxfp4.open` reads."""
    pairs = np.asarray(codes.values).reshape(*codes.scales.shape, GROUP // 2, 2)
    exponents = np.asarray(codes.scales).view(np.uint16) >> MANTISSA_BITS
    return {
        f"{module}_blocks": pairs[..., 0] | pairs[..., 1] << 4,
        f"{module}_scales": exponents.astype(np.uint8),
    }


def _take_bytes(tensors: Tensors, name: str, *shape: int) -> Tensor:
    tensor = tensors.take(name, *shape, integer=True)
    if tensor.dtype != np.uint8:
        raise ValueError(f"{name} holds {tensor.dtype}, not bytes")
    return tensor
