"""Gives sequences their pages in every group of layers at once, or in none."""

import sys
from collections.abc import Iterable

from jaxllm.engine.cache.groups import Copies, Full, Window
from jaxllm.engine.cache.pool import PagePool
from jaxllm.engine.limits import Limits
from jaxllm.engine.request import PageTable, Request
from pallas_kernels.padding import cdiv


class CacheManager:
    """Of one replica. All its groups draw on one pool, so memory moves between them as it is needed."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages * limits.tables)
        self._groups = [
            (Window if group.window else Full)(group, number, self.pool, limits)
            for number, group in enumerate(limits.groups)
        ]

    @property
    def available(self) -> int:
        """In pages of all layers, like `Limits.pages`."""
        return self.pool.available // self.limits.tables

    @property
    def in_use(self) -> int:
        return cdiv(self.pool.total - self.pool.available, self.limits.tables)

    @property
    def idle(self) -> int:
        """Those of `available` that hold a prefix."""
        return self.pool.idle // self.limits.tables

    def has(self, digest: bytes) -> bool:
        """Whether the group that keeps most has this page in the prefix cache."""
        return self._groups[0].has(digest)

    def admit(self, request: Request, reusable: int, spare: int = 0) -> bool:
        """Starts `request` at the longest prefix, of up to `reusable` tokens, that every group can resume.

        It gets pages for the rest of its tokens too. False if that would not leave `spare` ones available.
        """
        size, pool = self.limits.page_size, self.pool
        places = self._longest_prefix(request, reusable // size if self.limits.prefix_cache else 0)
        found = [(group, group.find(request, places)) for group in self._groups]
        missing = sum(group.missing(table, places * size, request.length) for group, table in found)
        revived = sum(pool.references[page] == 0 for _, table in found for page in table.pages)
        if missing + revived + spare * self.limits.tables > pool.available:
            return False
        request.tables = [group.fork(table) for group, table in found]
        request.cached, request.published = places * size, places
        if request.routes:
            # The last page brings the routes of all before it, whose pages a window may have freed.
            prefix = pool.notes[request.tables[0].pages[-1]] if places else None
            has_drawn = len(request.tokens) > len(request.prompt)
            request.routes = request.routes.restarted(prefix, len(request.tokens) if has_drawn else 0)
        return self.extend(request, request.length, [])

    def reserve(self, request: Request, end: int, copies: Copies) -> bool:
        """Readies a request for a step that starts at `request.cached`: frees the pages that have left its
        windows, and extends it to `end`. It must not be in a step that is planned but not yet launched.
        """
        if end <= request.settled_until:
            return True
        self.commit(request)
        for group, table in self._tables(request):
            group.slide(table, request.cached)
        return self.extend(request, end, copies)

    def extend(self, request: Request, end: int, copies: Copies) -> bool:
        """Gives it pages of its own up to position `end`, if there are enough. Shared ones are copied."""
        tables = self._tables(request)
        if sum(group.missing(table, request.cached, end) for group, table in tables) > self.pool.available:
            return False
        for group, table in tables:
            group.reserve(table, request.cached, end, copies)
        request.settled_until = min(group.settled_until(table) for group, table in tables)
        return True

    def capacity(self, request: Request) -> int:
        """The position up to which it has pages."""
        return min(group.capacity(table) for group, table in self._tables(request))

    def commit(self, request: Request) -> None:
        """Offers the prefix cache the full pages whose tokens the host knows, and so never a draft's.

        A later request in the same step may already use them: unless a step only decodes, each layer
        writes all new keys before any are read.
        """
        # The device may not have computed the token that a request ended with.
        known = len(request.tokens) - 1 if request.finished else len(request.tokens)
        size, end = self.limits.page_size, min(request.cached, known)
        while (request.published + 1) * size <= end and self.limits.prefix_cache:
            digest, routes = request.digest(request.published, size), request.routes
            for group, table in self._tables(request):
                group.commit(table, request.published, digest, routes.last if routes else None)
            request.published += 1

    def fork(self, parent: Request, child: Request) -> None:
        """Starts `child` on its parent's pages. Whoever writes to a shared one first copies it."""
        child.tables = [group.fork(table) for group, table in self._tables(parent)]
        child.cached, child.published, child.routes = parent.cached, parent.published, parent.routes
        parent.settled_until = child.settled_until = 0

    def release(self, request: Request) -> None:
        """Takes back its pages, if it has any."""
        if request.tables:
            self.commit(request)
            for group, table in reversed(self._tables(request)):
                group.release(table)
        request.tables = []
        request.cached = request.published = request.settled_until = 0

    def forget(self, holders: Iterable[Request] = ()) -> None:
        """Empties the prefix cache. The `holders` of pages, and their forks, offer it no more until they
        start afresh, since a later page depends on all those before it.
        """
        self.pool.forget()
        for request in holders:
            request.published = sys.maxsize

    def _longest_prefix(self, request: Request, places: int) -> int:
        """A window that can resume a prefix may lack a shorter one, so groups are asked until all agree."""
        agreed = asked = 0
        while places and agreed < len(self._groups):
            longest = self._groups[asked % len(self._groups)].longest_prefix(request, places)
            agreed, asked, places = agreed + 1 if longest == places else 1, asked + 1, longest
        return places

    def _tables(self, request: Request) -> list[tuple[Full, PageTable]]:
        return list(zip(self._groups, request.tables, strict=True))
