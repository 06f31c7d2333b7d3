"""What a model is as a whole, and where it came from. Its layers' settings are in their parts."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Settings = dict[str, Any]  # The contents of a config.json.


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """A model's config.json and folders. `companion_files` finds its tokenizer and generation defaults.

    A jitted function returns the origin that it was first traced with, if the new one is equal. So two are
    equal only if they would give the same tokenizer and defaults, and have the same weights `overwritten`.
    """

    settings: Mapping[str, Any]
    folder: Path | None = None
    adapter: Path | None = None
    # The path and the contents of each of those files at loading, since a folder may be replaced or deleted.
    companions: Mapping[str, tuple[Path, bytes]] | None = dataclasses.field(default=None, repr=False)
    structure: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)  # If saved changed.
    wrapped: bool = False  # It is the text model of a multimodal one.
    overwritten: tuple[str, ...] = ()  # The paths of the base's weights that its adapter has changed.

    @functools.cached_property
    def _digest(self) -> int:
        files = frozenset((name, content) for name, (_, content) in (self.companions or {}).items())
        return hash((files, self.overwritten))

    def __hash__(self) -> int:
        return self._digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and self._digest == other._digest


@dataclasses.dataclass(frozen=True)
class Config:
    family: str
    vocab_size: int
    hidden_size: int
    max_len: int
    origin: Origin = dataclasses.field(repr=False)
    eos_token_ids: tuple[int, ...] = ()
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    def agrees_with(self, other: "Config") -> bool:
        """In all but where they came from."""
        return dataclasses.replace(self, origin=other.origin) == other

    @property
    def folder(self) -> Path | None:
        """Where this was read from."""
        return self.origin.folder
