"""What the results in `generate --output` were made from, kept in a file beside them."""

import dataclasses
import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxllm.cli.prompt_file import Line
from jaxllm.hub.files import read_json


@dataclasses.dataclass(frozen=True)
class JobRecord:
    options: dict[str, str]  # As JSON, by their flags.
    prompts: str  # A digest.
    # Drawn once if none is given. Redrawing what an interruption cut off would favour short completions.
    seed: int
    checkpoint: dict[str, str] = dataclasses.field(default_factory=dict)  # Known once the model is loaded.

    @classmethod
    def of(cls, options: Mapping[str, Any], lines: Sequence[Line]) -> "JobRecord":
        """Lines count as they were understood, so the input may be saved again in another way."""
        return cls(
            {f"--{name.replace('_', '-')}": text for name, text in _as_json(options).items()},
            _digest([line.prompt, _as_json(line.options), line.id, line.columns] for line in lines),
            options.get("seed", secrets.randbits(31)),
        )

    @classmethod
    def read(cls, path: Path) -> "JobRecord | None":
        """None if the file is missing, or empty, as a run that was killed while writing it leaves it."""
        if not path.exists() or not path.stat().st_size:
            return None
        try:
            return cls(**read_json(path))
        except (ValueError, TypeError):
            raise ValueError(f"{path} is not the record of a job") from None

    def write(self, path: Path) -> None:
        with path.open("w") as file:
            file.write(json.dumps(vars(self), indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())  # No result may reach the disk before it.

    @property
    def tag(self) -> str:
        """Every result carries it, since a record can outlast the file that it was written for."""
        return _digest([vars(self)])[:12]

    def check_same_work(self, new: "JobRecord") -> None:
        changes = [
            f"{flag} was {self.options.get(flag, 'not given'):.80} "
            f"and is now {new.options.get(flag, 'not given'):.80}"
            for flag in sorted(self.options.keys() | new.options.keys())
            if self.options.get(flag) != new.options.get(flag)
        ]
        if changes:  # First, since some options change how the lines are understood.
            raise ValueError(f"it was made with other options: {'; '.join(changes)}")
        if self.prompts != new.prompts:
            raise ValueError("it was made from another input, or the input's lines have changed since")

    def check_same_checkpoint(self, new: Mapping[str, str]) -> None:
        for part, fingerprint in new.items():
            if self.checkpoint.get(part) != fingerprint:
                raise ValueError(f"it was made with another {part}")


def _as_json(options: Mapping[str, Any]) -> dict[str, str]:
    """The order of a schema's keys is that of the output, but the order of biases means nothing."""
    return {name: json.dumps(value, sort_keys=name == "logit_bias") for name, value in options.items()}


def _digest(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, sort_keys=True).encode())
    return digest.hexdigest()
