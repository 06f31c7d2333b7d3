"""jaxllm.json, in every version that has been released."""

import dataclasses
import re
from pathlib import Path
from typing import Any, get_args

from jaxllm.hub.files import MANIFEST, read_json, write_json
from jaxllm.model.specs import describe
from jaxllm.model.transformer import Model
from jaxllm.quantization.rounding import MXFP4_EXPERTS, Rounding
from pallas_kernels.matmul.weight import Encoding

FORMAT_VERSION = 2

# Version 1 had flat layers. These are their fields' paths in a block.
_VERSION_1_FIELDS = {
    **{name: f"mixer.{name}" for name in ("q", "k", "v", "o", "q_norm", "k_norm")},
    **{name: f"ffn.{name}" for name in ("gate", "up", "down")},
    "attention_norm": "mixer_norm",
    "attention_out_norm": "mixer_out_norm",
    "mlp_norm": "ffn_norm",
    "mlp_out_norm": "ffn_out_norm",
}


@dataclasses.dataclass(frozen=True)
class Manifest:
    pieces: int
    quantized: dict[str, dict[str, Any]]  # The bits, the group_size and any encoding but "int", by path.
    lora_scales: dict[str, float]
    structure: dict[str, Any] | None = None  # Where the parts are not those that config.json gives.
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, vars(self))

    @staticmethod
    def read(folder: Path) -> "Manifest":
        stored = read_json(folder / MANIFEST)
        version: Any = stored.get("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"{folder} has format version {version}, but this jaxllm reads 1 to {FORMAT_VERSION}"
            )
        if not {"pieces", "quantized"} <= stored.keys():
            raise ValueError(f"{folder / MANIFEST} is damaged")
        quantized, scales = (
            {_path(version, path): value for path, value in stored.get(key, {}).items()}
            for key in ("quantized", "lora_scales")
        )
        for path, own in quantized.items():
            if own.get("encoding", "int") not in get_args(Encoding):
                raise ValueError(f"{folder} has {path} in {own['encoding']!r}, which this jaxllm cannot read")
        return Manifest(stored["pieces"], quantized, scales, stored.get("structure"), version)

    def rounding(self, path: str) -> Rounding | None:
        own = self.quantized.get(path)
        return Rounding(own["bits"], own["group_size"], own.get("encoding", "int")) if own else None

    def roundings(self, blueprint: Model) -> tuple[Rounding, ...]:
        """Of each encoding, that with the largest groups: a narrow matrix has less. The fewest bits lead."""
        found = sorted(filter(None, map(self.rounding, self.quantized)), key=lambda each: each.group_size)
        by_encoding = {each.encoding: each for each in found}
        in_mxfp4 = (path for path, own in self.quantized.items() if own.get("encoding") == "mxfp4")
        specs = describe(blueprint, blueprint.placement)
        if "mxfp4" in by_encoding and all(getattr(specs.get(path), "experts", None) for path in in_mxfp4):
            by_encoding["mxfp4"] = MXFP4_EXPERTS
        return tuple(sorted(by_encoding.values(), key=lambda each: (not each.experts_only, each.bits)))

    def locate(self, path: str, name: str) -> tuple[str, str]:
        """Today's path and name of a stored array. In version 1 a norm was one entry, like a projection."""
        path = _path(self.format_version, path)
        return (
            (f"{path}.{name}", "weight")
            if self.format_version == 1 and path.endswith("norm")
            else (path, name)
        )


def _path(version: int, path: str) -> str:
    if version == 1 and (match := re.fullmatch(r"(layers\.\d+)\.(\w+)", path)):
        return f"{match[1]}.{_VERSION_1_FIELDS.get(match[2], match[2])}"
    return path
