"""AutoAWQ's GEMM and GEMV layouts."""

from collections.abc import Callable

from jaxllm.checkpoint.formats.common import lowercase, require
from jaxllm.checkpoint.formats.packed_ints import AWQ_ORDER, PackedInts, split_rows
from jaxllm.checkpoint.tensors import Tensors
from jaxllm.checks import check_count
from jaxllm.model.config import Settings
from jaxllm.quantization.rounding import Rounding
from pallas_kernels.padding import cdiv


class Awq:
    markers: tuple[str, ...] = (".qweight",)

    def __init__(self, q: Settings) -> None:
        self.version = lowercase(q.get("version") or q.get("format") or "gemm")
        self.group_size = q.get("group_size", 128)
        if self.group_size != -1:
            check_count("AWQ's group_size", self.group_size)
        self.usual = Rounding(4, self.group_size)
        require("AWQ", "version", self.version, "gemm", "gemv")
        require("AWQ", "bits", q.get("bits", 4), 4)
        # zero_point=false only says that the weights were rounded symmetrically; qzeros is stored even so.
        if q.get("backend") == "llm-awq":
            raise ValueError("AWQ with backend='llm-awq' is not supported")

    def open(self, tensors: Tensors, module: str, shape: tuple[int, ...]) -> Callable[[], PackedInts]:
        outputs, inputs = shape
        size = inputs if self.group_size == -1 else self.group_size
        groups = cdiv(inputs, size)
        if self.version == "gemm":
            words = tensors.take_words(f"{module}.qweight", inputs, outputs // 8)
            zeros = tensors.take_words(f"{module}.qzeros", groups, outputs // 8)
            scales = tensors.take(f"{module}.scales", groups, outputs)
            return lambda: PackedInts(
                words.read(), scales.read().T, split_rows(zeros.read(), 4, AWQ_ORDER).T, "awq", 4, size
            )
        multiple = max(128 // size, 1)  # GEMV pads a row's groups for its kernel.
        width = cdiv(groups, 8 * multiple) * multiple
        words = tensors.take_words(f"{module}.qweight", outputs, inputs // 8)
        zeros = tensors.take_words(f"{module}.qzeros", outputs, width)
        scales = tensors.take(f"{module}.scales", outputs, 8 * width)
        return lambda: PackedInts(
            words.read(), scales.read()[:, :groups], split_rows(zeros.read(), 4)[:, :groups], "rows", 4, size
        )
