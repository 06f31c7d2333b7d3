"""Other tools' quantised formats: AWQ, GPTQ and compressed-tensors.

Whether a module is quantised, and in how many bits, is read from its tensors: each tool has its own language
for naming the exceptions in a configuration.
"""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
from jaxtyping import Int32, UInt8

from jaxllm.checkpoint.families import Settings
from jaxllm.checkpoint.files import QUANTIZATION_FILES, Tensor, Tensors, read_json
from jaxllm.checkpoint.words import AWQ_SHIFTS, Words
from jaxllm.inputs import check_count
from jaxllm.model.config import Origin

SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "method": "quant_method"}


class Format(Protocol):
    marker: str  # The tensor that a quantised module has and a float one has not.
    usual: tuple[int, int]  # The configured bits and group size (-1: whole rows), for estimates of memory.

    def open(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> Callable[[], Words]:
        """Checks the module's tensors, and returns what reads them."""
        ...


def read_format(origin: Origin | None) -> Format | None:
    """The format that a configuration names, or None for floats. Any that is not implemented is refused."""
    if origin is None:
        return None
    q = origin.settings.get("quantization_config") or origin.settings.get("compression_config") or {}
    if not isinstance(q, dict):
        raise ValueError(f"quantization_config in the configuration must be a dictionary, not {q!r}")
    if origin.settings.get("quantization") and not q.get("quant_method"):
        raise ValueError("MLX's quantisation is not supported; AWQ, GPTQ and compressed-tensors are")
    for path in (origin.folder / name for name in QUANTIZATION_FILES if origin.folder):
        if path.exists():
            q = read_json(path) | q
    if not q:
        return None
    q = {SYNONYMS.get(key, key): value for key, value in q.items()}
    guess = "awq" if "zero_point" in q else "gptq" if q.keys() & {"desc_act", "sym"} else None
    named = q.get("quant_method") or guess
    if (method := _word(named)) not in FORMATS:
        which = repr(method) if named else f"with the settings {', '.join(q)}"
        raise ValueError(f"the quantisation {which} is not supported; {', '.join(FORMATS)} are")
    return FORMATS[method](q)


class Awq:
    marker = "qweight"

    def __init__(self, q: Settings) -> None:
        self.version = _word(q.get("version") or q.get("format") or "gemm")
        self.group_size = q.get("group_size", 128)
        if self.group_size != -1:
            check_count("AWQ's group_size", self.group_size)
        self.usual = 4, self.group_size
        _require("AWQ", "version", self.version, "gemm", "gemv")
        _require("AWQ", "bits", q.get("bits", 4), 4)
        # zero_point=false only says that the weights were rounded symmetrically; qzeros is stored even so.
        if q.get("backend") == "llm-awq":
            raise ValueError("AWQ with backend='llm-awq' is not supported")

    def open(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> Callable[[], Words]:
        size = inputs if self.group_size == -1 else self.group_size
        groups = -(-inputs // size)
        if self.version == "gemm":
            words = tensors.take_words(f"{module}.qweight", inputs, outputs // 8)
            zeros = tensors.take_words(f"{module}.qzeros", groups, outputs // 8)
            scales = tensors.take(f"{module}.scales", groups, outputs)
            return lambda: Words(
                words.read(), scales.read().T, _lanes(zeros.read(), 4, AWQ_SHIFTS).T, "awq", 4, size
            )
        multiple = max(128 // size, 1)  # GEMV pads a row's groups for its kernel.
        width = -(-groups // (8 * multiple)) * multiple
        words = tensors.take_words(f"{module}.qweight", outputs, inputs // 8)
        zeros = tensors.take_words(f"{module}.qzeros", outputs, width)
        scales = tensors.take(f"{module}.scales", outputs, 8 * width)
        return lambda: Words(
            words.read(), scales.read()[:, :groups], _lanes(zeros.read(), 4)[:, :groups], "rows", 4, size
        )


class Gptq:
    marker = "qweight"

    def __init__(self, q: Settings) -> None:
        labels = {_word(q[key]) for key in ("checkpoint_format", "format") if q.get(key)} or {"gptq"}
        for label in labels | ({"marlin"} if q.get("is_marlin_format") else set()):
            _require("GPTQ", "format", label, "gptq", "gptq_v2")
        if len(labels) > 1:
            raise ValueError("GPTQ's format and checkpoint_format disagree, and with them its zero points")
        overrides = [options for options in (q.get("dynamic") or {}).values() if options]
        for options in (q, *overrides):
            _require("GPTQ", "bits", options.get("bits", 4), 4, 8)
            _require("GPTQ", "pack_dtype", options.get("pack_dtype", "int32"), "int32")
            for key in ("rotation", "adapter"):
                _require("GPTQ", key, options.get(key), None)
        self.usual = q.get("bits", 4), q.get("group_size") or -1
        self.minus_one = labels == {"gptq"}
        self.symmetric = q.get("sym", True)
        self.act_order = q.get("desc_act", False) and not q.get("static_groups")
        self.group_sizes = [options["group_size"] for options in (q, *overrides) if "group_size" in options]
        self.by_gptqmodel = "gptqmodel" in str((q.get("meta") or {}).get("quantizer"))

    def open(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> Callable[[], Words]:
        words = tensors.take_words(f"{module}.qweight", None, outputs)
        bits = _bits(f"{module}.qweight", words.shape[0], inputs)
        scales = tensors.take(f"{module}.scales", None, outputs)
        zeros = tensors.take_words(f"{module}.qzeros", scales.shape[0], -(-outputs * bits // 32))
        size = _group_size(f"{module}.scales", scales.shape[0], inputs, self.group_sizes)
        index = _group_index(tensors, f"{module}.g_idx", inputs, self.act_order and size < inputs)

        def read() -> Words:
            points = _lanes(self._true_zeros(module, zeros.read(), bits), bits)[:, :outputs]
            return Words(
                words.read(), scales.read().T, points.T, "columns", bits, size, _order(module, index, size)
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


class CompressedTensors:
    marker = "weight_packed"

    def __init__(self, q: Settings) -> None:
        name = "compressed-tensors"
        for key in ("kv_cache_scheme", "transform_config"):
            _require(name, key, q.get(key) or None, None)
        # "dense" only records how many weights happen to be zero.
        sparsity = (q.get("sparsity_config") or {}).get("format", "dense")
        _require(name, "sparsity_config.format", sparsity, "dense")
        self.schemes = []
        for label, group in (q.get("config_groups") or {}).items():
            if not isinstance(group, dict):
                raise ValueError(f"{name} with the preset {label} in place of its settings is not supported")
            weights = group.get("weights") or {}
            _require(name, "format", group.get("format") or q.get("format"), "pack-quantized")
            for key in ("input_activations", "output_activations"):
                _require(name, key, group.get(key), None)
            _require(name, "type", weights.get("type", "int"), "int")
            _require(name, "num_bits", weights.get("num_bits", 8), 4, 8)
            _require(name, "strategy", weights.get("strategy") or "group", "group", "channel")
            self.schemes.append(weights)
        first = self.schemes[0] if self.schemes else {}
        self.usual = first.get("num_bits", 8), first.get("group_size") or -1

    def open(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> Callable[[], Words]:
        words = tensors.take_words(f"{module}.weight_packed", outputs, None)
        bits = _bits(f"{module}.weight_packed", words.shape[1], inputs)
        if f"{module}.weight_shape" in tensors:
            tensors.take(f"{module}.weight_shape", 2, integer=True)
        scales = tensors.take(f"{module}.weight_scale", outputs, None)
        groups, schemes = scales.shape[1], [s for s in self.schemes if s.get("num_bits", 8) == bits]
        size = _group_size(f"{module}.weight_scale", groups, inputs, (s.get("group_size") for s in schemes))
        act_order = all(s.get("actorder") in ("group", "dynamic", True) for s in schemes)
        index = _group_index(tensors, f"{module}.weight_g_idx", inputs, act_order)
        name, offset = f"{module}.weight_zero_point", 2 ** (bits - 1)
        if name not in tensors and any(s.get("symmetric", True) for s in schemes):
            zeros = Tensor.of(np.zeros((outputs, groups), np.int8))
        elif name in tensors and tensors.by_name[name].dtype == np.int8:  # Early versions did not pack them.
            zeros = tensors.take(name, outputs, groups, integer=True)
        else:
            zeros = tensors.take_words(name, -(-outputs * bits // 32), groups)

        def read() -> Words:
            stored = zeros.read()
            points = (
                stored.astype(np.int32) + offset
                if stored.dtype == np.int8
                else _lanes(stored.T, bits).T[:outputs]
            )
            return Words(
                words.read(),
                scales.read(),
                points.astype(np.uint8),
                "rows",
                bits,
                size,
                _order(module, index, size),
            )

        return read


FORMATS: dict[str, Callable[[Settings], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
}


def _word(value: Any) -> str:
    return str(value).lower()


def _require(format: str, key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        choices = "" if supported == (None,) else f"; it must be {' or '.join(map(repr, supported))}"
        raise ValueError(f"{format} with {key}={value!r} is not supported{choices}")


def _lanes(words: np.ndarray, bits: int, shifts: np.ndarray | None = None) -> UInt8[np.ndarray, "rows lanes"]:
    shifts = np.arange(0, 32, bits, dtype=np.uint32) if shifts is None else shifts
    return (words[..., None] >> shifts & 2**bits - 1).astype(np.uint8).reshape(len(words), -1)


def _bits(name: str, words: int, inputs: int) -> int:
    for bits in (4, 8):
        if words == -(-inputs * bits // 32):
            return bits
    raise ValueError(f"{name} has {words} words for {inputs} inputs, which fits neither 4 bits nor 8")


def _group_size(name: str, groups: int, inputs: int, configured: Iterable[int | None]) -> int:
    """The last group may be short, so the count alone does not give the size."""
    for size in (inputs, *configured):
        if size and size > 0 and -(-inputs // size) == groups:
            return size
    raise ValueError(f"{name} has {groups} groups for {inputs} inputs, which fits no configured group_size")


def _group_index(tensors: Tensors, name: str, inputs: int, required: bool) -> Tensor | None:
    return tensors.take(name, inputs, integer=True) if required or name in tensors else None


def _order(module: str, index: Tensor | None, size: int) -> Int32[np.ndarray, " inputs"] | None:
    """The inputs sorted by group, unless they are so already."""
    if index is None:
        return None
    groups = index.read()
    in_order = np.arange(len(groups)) // size
    if (groups == in_order).all() or (groups == -1).all():
        return None
    order = np.argsort(groups, kind="stable")
    if (groups[order] != in_order).any():
        raise ValueError(f"the g_idx of {module} does not put {size} inputs in each group")
    return order.astype(np.int32)
