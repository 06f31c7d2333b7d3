"""GPTQ, as AutoGPTQ and GPTQModel write it."""

from collections.abc import Callable

import numpy as np

from jaxllm.checkpoint.formats.common import (
    bits_of,
    group_index,
    group_size_of,
    input_order,
    lowercase,
    require,
)
from jaxllm.checkpoint.formats.packed_ints import PackedInts, split_rows
from jaxllm.checkpoint.tensors import Tensors
from jaxllm.model.config import Settings
from jaxllm.quantization.rounding import Rounding
from pallas_kernels.padding import cdiv


class Gptq:
    markers: tuple[str, ...] = (".qweight",)

    def __init__(self, q: Settings) -> None:
        labels = {lowercase(q[key]) for key in ("checkpoint_format", "format") if q.get(key)} or {"gptq"}
        for label in labels | ({"marlin"} if q.get("is_marlin_format") else set()):
            require("GPTQ", "format", label, "gptq", "gptq_v2")
        if len(labels) > 1:
            raise ValueError("GPTQ's format and checkpoint_format disagree, and with them its zero points")
        overrides = [options for options in (q.get("dynamic") or {}).values() if options]
        for options in (q, *overrides):
            require("GPTQ", "bits", options.get("bits", 4), 4, 8)
            require("GPTQ", "pack_dtype", options.get("pack_dtype", "int32"), "int32")
            for key in ("rotation", "adapter"):
                require("GPTQ", key, options.get(key), None)
        self.usual = Rounding(q.get("bits", 4), q.get("group_size") or -1)
        self.minus_one = labels == {"gptq"}
        self.symmetric = q.get("sym", True)
        self.act_order = q.get("desc_act", False) and not q.get("static_groups")
        self.group_sizes = [options["group_size"] for options in (q, *overrides) if "group_size" in options]
        self.by_gptqmodel = "gptqmodel" in str((q.get("meta") or {}).get("quantizer"))

    def open(self, tensors: Tensors, module: str, shape: tuple[int, ...]) -> Callable[[], PackedInts]:
        outputs, inputs = shape
        words = tensors.take_words(f"{module}.qweight", None, outputs)
        bits = bits_of(f"{module}.qweight", words.shape[0], inputs)
        scales = tensors.take(f"{module}.scales", None, outputs)
        zeros = tensors.take_words(f"{module}.qzeros", scales.shape[0], cdiv(outputs * bits, 32))
        size = group_size_of(f"{module}.scales", scales.shape[0], inputs, self.group_sizes)
        index = group_index(tensors, f"{module}.g_idx", inputs, self.act_order and size < inputs)

        def read() -> PackedInts:
            points = split_rows(self._true_zeros(module, zeros.read(), bits), bits)[:, :outputs]
            return PackedInts(
                words.read(),
                scales.read().T,
                points.T,
                "columns",
                bits,
                size,
                input_order(module, index, size),
            )

        return read

    def _true_zeros(self, module: str, words: np.ndarray, bits: int) -> np.ndarray:
        ones = np.uint32(0xFFFFFFFF // (2**bits - 1))
        middle = ones << np.uint32(bits - 1)
        if self.symmetric and ((words == middle).all() or (words == middle - ones).all()):
            return np.full_like(words, middle)  # Whichever version the label claims.
        if not self.minus_one:
            return words
        if not self.by_gptqmodel and (~words >> np.uint32(32 - 2 * bits) == 0).any():
            raise ValueError(
                f"{module}.qzeros is damaged: AutoGPTQ overwrites the neighbours of a zero point of 0. "
                "Use a symmetric checkpoint, or one written by GPTQModel"
            )
        return words + ones  # On whole words, since a zero point of 0 borrowed from its neighbour.
