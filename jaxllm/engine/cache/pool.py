"""Which pages of the KV cache are in use, and which hold a prefix worth keeping."""

import copy
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

Name = Hashable  # Stands for all that a full page's contents depend on.


class PagePool:
    """Reference-counted page ids. A published page outlives its users until its space is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.references = [0] * total
        self._empty = list(reversed(range(total)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Published and unused, least recently used first.
        self._page_of: dict[Name, int] = {}
        self._name_of: dict[int, Name] = {}
        self.notes: dict[int, Any] = {}  # What some pages were published with.

    def __deepcopy__(self, memo: object) -> "PagePool":
        """Ids and names never change, so copying the containers is enough, and many times quicker."""
        other = copy.copy(self)
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def __contains__(self, name: Name) -> bool:
        return name in self._page_of

    def __getitem__(self, name: Name) -> int:
        return self._page_of[name]

    def allocate(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._name_of.pop(page)]
            self.notes.pop(page, None)
        self.references[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self.references[page] += 1

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: it is evicted first, since it is of no use without those before it.
        for page in reversed(pages):
            self.references[page] -= 1
            if self.references[page] == 0:
                if page in self._name_of:
                    self._idle[page] = None
                else:
                    self._empty.append(page)

    def publish(self, page: int, name: Name, note: Any = None) -> None:
        """Offers a full page for reuse."""
        if name not in self._page_of:
            self._page_of[name] = page
            self._name_of[page] = name
            if note is not None:
                self.notes[page] = note

    def refresh(self, name: Name) -> None:
        """Makes a page the last to be evicted, if it is idle."""
        if (page := self._page_of.get(name, -1)) in self._idle:
            self._idle.move_to_end(page)

    def is_published(self, page: int) -> bool:
        return page in self._name_of

    def withdraw(self, name: Name) -> None:
        """Takes a page out of the prefix cache, if it is still there."""
        if (page := self._page_of.pop(name, None)) is not None:
            del self._name_of[page]
            self.notes.pop(page, None)
            if page in self._idle:
                del self._idle[page]
                self._empty.append(page)

    def forget(self) -> None:
        """Empties the prefix cache."""
        self._empty.extend(self._idle)
        self._idle.clear()
        self._page_of.clear()
        self._name_of.clear()
        self.notes.clear()
