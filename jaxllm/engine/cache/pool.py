"""Which pages of the KV cache are in use, and which hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class PagePool:
    """Reference-counted page ids. A published page outlives its users until its space is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.references = [0] * total
        self._drafted = [0] * total  # How many of each page's tokens a draft model has in its own pool.
        self._empty = list(reversed(range(total)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Published and unused, least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._page_of

    def allocate(self) -> int:
        if self._empty:
            page = self._empty.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._digest_of.pop(page)]
        self.references[page], self._drafted[page] = 1, 0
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
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._empty.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page for reuse. `digest` stands for its tokens and all those before them."""
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def match(self, digests: Iterable[bytes]) -> list[int]:
        """The published pages for the longest run of `digests` from the start."""
        pages = []
        for digest in digests:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return pages

    def fill_draft(self, pages: Sequence[int], length: int, page_size: int) -> int:
        """The first of a sequence's tokens that the draft model lacks. It must now compute up to `length`."""
        first = next(place for place, page in enumerate(pages) if self._drafted[page] < page_size)
        start = first * page_size + self._drafted[pages[first]]
        for place in range(first, -(-length // page_size)):
            self._drafted[pages[place]] = min(length - place * page_size, page_size)
        return start

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._empty.extend(self._idle)
        self._idle.clear()
        self._page_of.clear()
        self._digest_of.clear()
