"""Which checkpoint and which adapter a user's names stand for."""

import dataclasses
import os
import warnings
from pathlib import Path

from jaxllm.hub.companions import with_adapters_companions
from jaxllm.hub.download import HUB_ID, check_reachable, is_hub_id, locate
from jaxllm.hub.eos import eos_ids, with_eos_ids_of
from jaxllm.hub.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from jaxllm.model.config import Config

CONFIGURATIONS = "config.json", ADAPTER_CONFIG


@dataclasses.dataclass(frozen=True)
class Source:
    """A hub id or a folder, and where its files are. A hub id's weights may not have come yet."""

    name: str | os.PathLike
    folder: Path

    @classmethod
    def find(cls, name: str | os.PathLike, revision: str | None = None) -> "Source":
        folder = locate(name, revision)
        if is_hub_id(name) and not any((folder / each).exists() for each in CONFIGURATIONS):
            check_reachable(str(name), folder)
        return cls(name, folder)

    @classmethod
    def of_adapter(cls, name: str | os.PathLike) -> "Source":
        adapter = cls.find(name)
        if not (adapter.folder / ADAPTER_CONFIG).exists():
            raise ValueError(f"the adapter {name} has no {ADAPTER_CONFIG}")
        return adapter

    @property
    def has_model_and_adapter(self) -> bool:
        return all((self.folder / name).exists() for name in CONFIGURATIONS)


def find_adapter(name: str | os.PathLike | None) -> Source | None:
    return None if name is None else Source.of_adapter(name)


def find_sources(
    name: str | os.PathLike, revision: str | None, adapter_name: str | os.PathLike | None
) -> tuple[Source, Source | None]:
    """The base model and its adapter. As in transformers, an adapter beside the weights is applied."""
    source, adapter = Source.find(name, revision), find_adapter(adapter_name)
    if not source.has_model_and_adapter:
        if (source.folder / ADAPTER_WEIGHTS).exists() and not (source.folder / ADAPTER_CONFIG).exists():
            warnings.warn(
                f"{ADAPTER_WEIGHTS} in {name} is not applied: it has no {ADAPTER_CONFIG}", stacklevel=2
            )
        return source, adapter
    if adapter and not adapter.folder.samefile(source.folder):
        raise ValueError(f"{name} has an adapter of its own, so the adapter {adapter_name} cannot be added")
    return _base_of(source) if is_hub_id(name) else source, source


def _base_of(repository: Source) -> Source:
    """On the hub, the weights beside an adapter often have it merged in; transformers does not read them."""
    name = read_json(repository.folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if name == repository.name:
        return repository
    try:
        if not (isinstance(name, str) and HUB_ID.fullmatch(name)):
            raise ValueError("it is no hub id")
        base = Source.find(name)
        if (base.folder / ADAPTER_CONFIG).exists():
            raise ValueError("it has an adapter too")
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(
            f"{repository.name} has an adapter for {name!r}, which cannot be loaded: {error}. Name the base "
            "model and give this as adapter=, or download it without its adapter_* files"
        ) from error
    return base


def with_companions_of(adapter: Source | None, config: Config) -> Config:
    """The configuration with the adapter's tokenizer and generation defaults, and its EOS ids added."""
    if adapter is None:
        return config
    origin = with_adapters_companions(config.origin, adapter.folder.absolute())
    ids = eos_ids(with_eos_ids_of(origin, {"eos_token_id": config.eos_token_ids}))
    if ids != config.eos_token_ids:
        origin = dataclasses.replace(origin, settings={**origin.settings, "eos_token_id": list(ids)})
    return dataclasses.replace(config, eos_token_ids=ids, origin=origin)
