"""The kinds of cache. A group serves the layers whose state lives equally long.

The manager asks each group which prefixes it can resume, and to reserve, commit, fork and release.
"""

from array import array
from collections.abc import Iterable

from jaxllm.cache.groups import CacheGroup
from jaxllm.engine.cache.pool import Name, PagePool
from jaxllm.engine.limits import Limits
from jaxllm.engine.request import PageTable, Request
from jaxllm.engine.routes import Span
from pallas_kernels.padding import cdiv

Copies = list[tuple[int, int]]  # From a page to a page.


class Full:
    """Keeps every page. A place is a page's worth of tokens, and has a page in each of the group's tables."""

    def __init__(self, group: CacheGroup, number: int, pool: PagePool, limits: Limits) -> None:
        self._pool, self._size, self._count = pool, limits.page_size, group.tables
        self._labels = [(number, table) for table in range(group.tables)]
        self._most_places = limits.most_places(group.window)

    def has(self, digest: bytes) -> bool:
        return all(name in self._pool for name in self._names(digest))

    def longest_prefix(self, request: Request, most: int) -> int:
        """The most places, up to `most`, after which it could resume `request` from the prefix cache."""
        return next((place for place in range(most) if not self.has(request.digest(place, self._size))), most)

    def find(self, request: Request, places: int) -> PageTable:
        """The table to resume such a prefix with. Its pages are not held until it is forked."""
        first = self._first_place(places * self._size)
        digests = (request.digest(place, self._size) for place in range(first, places))
        return PageTable(
            first, array("i", [self._pool[name] for each in digests for name in self._names(each)])
        )

    def fork(self, table: PageTable) -> PageTable:
        self._pool.share(table.pages)
        return PageTable(table.first, table.pages[:])

    def slide(self, table: PageTable, cached: int) -> None:
        """Releases the pages that no token from position `cached` on will read."""
        behind = self._columns(table, self._first_place(cached)).start
        self._pool.release(table.pages[:behind])
        del table.pages[:behind]
        table.first += behind // self._count

    def missing(self, table: PageTable, cached: int, end: int) -> int:
        """How many pages `reserve` would take from the pool."""
        return len(self._shared(table, cached)) + self._growth(table, end)

    def reserve(self, table: PageTable, cached: int, end: int, copies: Copies) -> None:
        """Gives the positions from `cached` to `end` pages of their own, or all that one step can reach."""
        for column in self._shared(table, cached):
            shared, table.pages[column] = table.pages[column], self._pool.allocate()
            copies.append((shared, table.pages[column]))
            self._pool.release([shared])
        table.pages.extend(self._pool.allocate() for _ in range(self._growth(table, end)))

    def capacity(self, table: PageTable) -> int:
        """The position at which its pages end."""
        return (table.first + len(table.pages) // self._count) * self._size

    def settled_until(self, table: PageTable) -> int:
        """Up to this position, neither `slide` nor `reserve` has anything more to do."""
        return self.capacity(table)

    def commit(self, table: PageTable, place: int, digest: bytes, routes: Span | None) -> None:
        """Offers a full place to the prefix cache."""
        if place >= table.first:
            for column, name in zip(self._columns(table, place), self._names(digest), strict=True):
                self._pool.publish(table.pages[column], name, routes)

    def release(self, table: PageTable) -> None:
        self._pool.release(table.pages)

    def _first_place(self, position: int) -> int:
        """The first that a token at `position` reads."""
        return 0

    def _names(self, digest: bytes) -> Iterable[Name]:
        return [(digest, label) for label in self._labels]

    def _columns(self, table: PageTable, place: int) -> range:
        start = (place - table.first) * self._count
        return range(start, start + self._count)

    def _shared(self, table: PageTable, cached: int) -> list[int]:
        """The columns whose pages the next token would be written to, while a fork has them too."""
        columns, pages = self._columns(table, cached // self._size), table.pages
        return [each for each in columns if each < len(pages) and self._pool.references[pages[each]] > 1]

    def _growth(self, table: PageTable, end: int) -> int:
        places = min(cdiv(end, self._size) - table.first, self._most_places)
        return max(places * self._count - len(table.pages), 0)


class Window(Full):
    """Keeps the pages within the window of the last confirmed token, and those of one step ahead of it."""

    def __init__(self, group: CacheGroup, number: int, pool: PagePool, limits: Limits) -> None:
        super().__init__(group, number, pool, limits)
        self._behind, self._stride = (group.window or 1) - 1, limits.window_stride

    def longest_prefix(self, request: Request, most: int) -> int:
        """A prefix needs only its trailing window."""
        place = end = most
        while place > self._first_place(end * self._size):
            place -= 1
            if not self.has(request.digest(place, self._size)):
                end = place
        return end

    def settled_until(self, table: PageTable) -> int:
        return min(self.capacity(table), (table.first + self._stride) * self._size + self._behind)

    def _first_place(self, position: int) -> int:
        return max(position - self._behind, 0) // (self._size * self._stride) * self._stride
