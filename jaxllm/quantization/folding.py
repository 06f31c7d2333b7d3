"""Where in a block AWQ may move scales, as its parts declare."""

from collections.abc import Iterator
from typing import Any

from jaxllm.model.linear import Linear
from jaxllm.model.norm import LayerNorm, RMSNorm
from jaxllm.model.part import Fold, Part


def folds_of(part: Any, prefix: str = "") -> Iterator[Fold]:
    """With paths for names, and with a norm or a projection for each source and projections for readers."""
    if not _declares(part):  # It may use the parts within it in any way.
        return
    for source, readers, head_dim in part.folds():
        if source and takes_scales(getattr(part, source)) and (paths := _projections(part, readers, prefix)):
            yield Fold(prefix + source, paths, head_dim)
    for name, inner in vars(part).items():
        yield from folds_of(inner, f"{prefix}{name}.")


def takes_scales(source: Any) -> bool:
    return type(source) in (RMSNorm, LayerNorm) or (type(source) is Linear and not source.exact)


def _declares(part: Any) -> bool:
    return isinstance(part, Part) and "folds" in vars(type(part))


def _projections(part: Part, readers: tuple[str, ...], prefix: str) -> tuple[str, ...]:
    """Those that the readers' input reaches, or none unless it is certain to reach nothing else."""
    paths: list[str] = []
    for name in readers:
        reader = getattr(part, name)
        found: tuple[str, ...] = ()
        if type(reader) is Linear and not reader.exact:
            found = (prefix + name,)
        elif _declares(reader):
            own = tuple(each for fold in reader.folds() if fold.source is None for each in fold.readers)
            found = _projections(reader, own, f"{prefix}{name}.")
        if not found:
            return ()
        paths += found
    return tuple(paths)
