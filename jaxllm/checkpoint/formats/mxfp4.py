"""gpt-oss's experts in MXFP4: 4-bit floats, in groups of 32 that share a power of two."""

from collections.abc import Callable

import numpy as np

from jaxllm.checkpoint.formats.common import lowercase
from jaxllm.checkpoint.formats.packed_ints import PackedInts
from jaxllm.checkpoint.formats.scaled_floats import MANTISSA_BITS, byte_words, read_scales
from jaxllm.checkpoint.tensors import Tensors
from jaxllm.model.config import Origin, Settings
from jaxllm.quantization.rounding import MXFP4_EXPERTS
from pallas_kernels.matmul import Codes
from pallas_kernels.padding import cdiv

GROUP = MXFP4_EXPERTS.group_size


def declares_mxfp4(origin: Origin) -> bool:
    q = origin.settings.get("quantization_config")
    return isinstance(q, dict) and lowercase(q.get("quant_method")) == "mxfp4"


class Mxfp4:
    markers: tuple[str, ...] = ("_blocks",)
    usual = MXFP4_EXPERTS

    def __init__(self, q: Settings) -> None:
        """It has no settings that the tensors do not show."""

    def open(self, tensors: Tensors, module: str, shape: tuple[int, ...]) -> Callable[[], PackedInts]:
        rows, groups = shape[:-1], cdiv(shape[-1], GROUP)
        blocks = tensors.take_exactly(f"{module}_blocks", np.uint8, *rows, groups, GROUP // 2)
        exponents = tensors.take_exactly(f"{module}_scales", np.uint8, *rows, groups)

        def read() -> PackedInts:
            words = byte_words(blocks.read().reshape(*rows, -1))
            scales = read_scales(f"{module}_scales", exponents)
            return PackedInts(words, scales, None, "rows", 4, GROUP, encoding="mxfp4")

        return read


def mxfp4_tensors(codes: Codes, module: str) -> dict[str, np.ndarray]:
    """What `Mxfp4.open` reads."""
    pairs = np.asarray(codes.values).reshape(*codes.scales.shape, GROUP // 2, 2)
    exponents = np.asarray(codes.scales).view(np.uint16) >> MANTISSA_BITS
    return {
        f"{module}_blocks": pairs[..., 0] | pairs[..., 1] << 4,
        f"{module}_scales": exponents.astype(np.uint8),
    }
