"""compressed-tensors' packed integers."""

from collections.abc import Callable

import numpy as np

from jaxllm.checkpoint.formats.common import bits_of, group_index, group_size_of, input_order, require
from jaxllm.checkpoint.formats.packed_ints import PackedInts, split_rows
from jaxllm.checkpoint.tensors import Tensor, Tensors
from jaxllm.model.config import Settings
from jaxllm.quantization.rounding import Rounding
from pallas_kernels.padding import cdiv


class CompressedTensors:
    marker = ".weight_packed"

    def __init__(self, q: Settings) -> None:
        name = "compressed-tensors"
        for key in ("kv_cache_scheme", "transform_config"):
            require(name, key, q.get(key) or None, None)
        # "dense" only records how many weights happen to be zero.
        sparsity = (q.get("sparsity_config") or {}).get("format", "dense")
        require(name, "sparsity_config.format", sparsity, "dense")
        self.schemes = []
        for label, group in (q.get("config_groups") or {}).items():
            if not isinstance(group, dict):
                raise ValueError(f"{name} with the preset {label} in place of its settings is not supported")
            weights = group.get("weights") or {}
            require(name, "format", group.get("format") or q.get("format"), "pack-quantized")
            for key in ("input_activations", "output_activations"):
                require(name, key, group.get(key), None)
            require(name, "type", weights.get("type", "int"), "int")
            require(name, "num_bits", weights.get("num_bits", 8), 4, 8)
            require(name, "strategy", weights.get("strategy") or "group", "group", "channel")
            self.schemes.append(weights)
        first = self.schemes[0] if self.schemes else {}
        self.usual = Rounding(first.get("num_bits", 8), first.get("group_size") or -1)

    def open(self, tensors: Tensors, module: str, shape: tuple[int, ...]) -> Callable[[], PackedInts]:
        outputs, inputs = shape
        words = tensors.take_words(f"{module}.weight_packed", outputs, None)
        bits = bits_of(f"{module}.weight_packed", words.shape[1], inputs)
        if f"{module}.weight_shape" in tensors:
            tensors.take(f"{module}.weight_shape", 2, integer=True)
        scales = tensors.take(f"{module}.weight_scale", outputs, None)
        groups, schemes = scales.shape[1], [s for s in self.schemes if s.get("num_bits", 8) == bits]
        size = group_size_of(f"{module}.weight_scale", groups, inputs, (s.get("group_size") for s in schemes))
        act_order = all(s.get("actorder") in ("group", "dynamic", True) for s in schemes)
        index = group_index(tensors, f"{module}.weight_g_idx", inputs, act_order)
        name, offset = f"{module}.weight_zero_point", 2 ** (bits - 1)
        if name not in tensors and any(s.get("symmetric", True) for s in schemes):
            zeros = Tensor.of(np.zeros((outputs, groups), np.int8))
        elif name in tensors and tensors.by_name[name].dtype == np.int8:  # Early versions did not pack them.
            zeros = tensors.take(name, outputs, groups, integer=True)
        else:
            zeros = tensors.take_words(name, cdiv(outputs * bits, 32), groups)

        def read() -> PackedInts:
            stored = zeros.read()
            points = (
                stored.astype(np.int32) + offset
                if stored.dtype == np.int8
                else split_rows(stored.T, bits).T[:outputs]
            )
            return PackedInts(
                words.read(),
                scales.read(),
                points.astype(np.uint8),
                "rows",
                bits,
                size,
                input_order(module, index, size),
            )

        return read
