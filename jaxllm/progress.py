"""The progress bar of loading, quantising and saving."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def progress(items: Collection[Item], doing: str) -> Iterable[Item]:
    """Shown only on a terminal or in a notebook, and cleared at the end."""
    return tqdm(items, doing, leave=False, disable=None, bar_format="{l_bar}{bar}| {elapsed}<{remaining}")
