"""FP8 as transformers names it, which is how Qwen publishes it."""

from collections.abc import Callable

from jaxllm.checkpoint.formats.common import require
from jaxllm.checkpoint.formats.packed_ints import PackedInts
from jaxllm.checkpoint.formats.scaled_floats import open_fp8, read_block
from jaxllm.checkpoint.tensors import Tensors
from jaxllm.model.config import Settings
from jaxllm.quantization.rounding import PER_CHANNEL, Rounding


class Fp8:
    markers: tuple[str, ...] = ".weight_scale_inv", ".weight_scale"  # Despite its name, either multiplies.

    def __init__(self, q: Settings) -> None:
        require("FP8", "fmt", q.get("fmt", "e4m3"), "e4m3")
        block = q.get("weight_block_size", (128, 128))
        self.blocks = [] if block is None else [read_block("FP8's weight_block_size", block)]
        self.usual = Rounding(8, self.blocks[0][1] if self.blocks else PER_CHANNEL, "fp8")

    def open(self, tensors: Tensors, module: str, shape: tuple[int, ...]) -> Callable[[], PackedInts]:
        suffix = next(marker for marker in self.markers if module + marker in tensors)
        return open_fp8(tensors, module, shape, suffix, self.blocks)
