"""Other tools' quantised formats: a module for each.

Whether a module is quantised, and in how many bits, is read from its tensors: each tool has its own language
for naming the exceptions in a configuration.
"""

from collections.abc import Callable, Container
from typing import Protocol

from jaxllm.checkpoint.formats.autoround import auto_round
from jaxllm.checkpoint.formats.awq import Awq
from jaxllm.checkpoint.formats.common import lowercase
from jaxllm.checkpoint.formats.compressed_tensors import CompressedTensors
from jaxllm.checkpoint.formats.fp8 import Fp8
from jaxllm.checkpoint.formats.gptq import Gptq
from jaxllm.checkpoint.formats.modelopt import ModelOpt
from jaxllm.checkpoint.formats.mxfp4 import Mxfp4
from jaxllm.checkpoint.formats.packed_ints import PackedInts
from jaxllm.checkpoint.tensors import Tensors
from jaxllm.checks import must_be
from jaxllm.hub.files import QUANTIZATION_FILES, read_json
from jaxllm.model.config import Origin, Settings
from jaxllm.quantization.rounding import Rounding

SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "method": "quant_method"}
# Files that name no method are known by a setting.
TELLTALES = {"zero_point": "awq", "desc_act": "gptq", "sym": "gptq", "quantization": "modelopt"}


class Format(Protocol):
    markers: tuple[str, ...]  # After a module's name, the tensors that it has only if it is quantised.

    @property
    def usual(self) -> Rounding | None:
        """The configured encoding, for estimates of memory."""

    def open(self, tensors: Tensors, module: str, shape: tuple[int, ...]) -> Callable[[], PackedInts]:
        """Checks the module's tensors against the shape of its float weight, and returns what reads them."""
        ...


def is_packed(tensors: Container[str], module: str, format: Format | None) -> bool:
    return format is not None and any(module + marker in tensors for marker in format.markers)


def read_format(origin: Origin) -> Format | None:
    """The format that a configuration names, or None for floats. Any that is not implemented is refused."""
    q = origin.settings.get("quantization_config") or origin.settings.get("compression_config") or {}
    if not isinstance(q, dict):
        raise must_be("quantization_config in the configuration", "a dictionary", q)
    if origin.settings.get("quantization") and not q.get("quant_method"):
        raise ValueError(f"MLX's quantisation is not supported; {', '.join(FORMATS)} are")
    for path in (origin.folder / name for name in QUANTIZATION_FILES if origin.folder):
        if path.exists():
            q = read_json(path) | q
    if not q:
        return None
    q = {SYNONYMS.get(key, key): value for key, value in q.items()}
    named = q.get("quant_method") or next((method for key, method in TELLTALES.items() if key in q), None)
    if (method := lowercase(named)) not in FORMATS:
        which = repr(method) if named else f"with the settings {', '.join(q)}"
        raise ValueError(f"the quantisation {which} is not supported; {', '.join(FORMATS)} are")
    return FORMATS[method](q)


FORMATS: dict[str, Callable[[Settings], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "mxfp4": Mxfp4,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "auto-round": auto_round,
}
