"""Progress bars. They are shown on a terminal or in a notebook, and never written to a log."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

_AFTER_SECONDS = 2


def progress(items: Collection[Item], doing: str) -> Iterable[Item]:
    """For loading, quantising and saving. It is cleared at the end."""
    return _bar(items, doing, leave=False, bar_format="{l_bar}{bar}| {elapsed}<{remaining}")


@contextmanager
def sequence_bar(total: int, wanted: bool) -> Iterator[Callable[[int], Any]]:
    """Gives a function that counts finished sequences. Only a long call with several shows a bar."""
    if total < 2 or not wanted:
        yield lambda finished: None
        return
    with _bar(total=total, unit=" sequences", delay=_AFTER_SECONDS, miniters=0, smoothing=0) as bar:
        yield bar.update


def download_bar() -> type[tqdm]:
    """For the hub's client, whose own bars appear even if every file is cached."""
    from huggingface_hub.utils import tqdm as hub_bar  # It heeds HF_HUB_DISABLE_PROGRESS_BARS.

    class Bar(hub_bar):
        def __init__(self, *arguments: Any, disable: bool | None = None, **options: Any) -> None:
            super().__init__(*arguments, disable=disable or _disabled(), delay=_AFTER_SECONDS, **options)

        def refresh(self, *arguments: Any, **options: Any) -> None:
            """tqdm's own ignores the delay."""
            if not self.disable and self.format_dict["elapsed"] >= self.delay:
                super().refresh(*arguments, **options)

    return Bar


def _bar(*arguments: Any, **options: Any) -> tqdm:
    return tqdm(*arguments, disable=_disabled(), **options)


def _disabled() -> bool | None:
    """With None, tqdm asks for a terminal, which a notebook that has no widgets is not."""
    return False if type(sys.stderr).__module__.startswith("ipykernel") else None
