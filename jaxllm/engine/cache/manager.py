"""Gives sequences their pages in every group of layers at once, or in none."""

import sys
from collections.abc import Iterable, Sequence

from jaxllm.engine.cache.groups import Copies, Full, Window
from jaxllm.engine.cache.pool import PagePool
from jaxllm.engine.cache.states import Recurrent
from jaxllm.engine.limits import Limits
from jaxllm.engine.request import PageTable, Request
from pallas_kernels.padding import cdiv


class CacheManager:
    """Of one replica. Its groups of pages draw on one pool, so memory moves between them as needed."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pool_size)
        self._groups = [
            (Window if group.window else Full)(group, number, self.pool, limits)
            for number, group in enumerate(limits.groups)
        ]
        self.states = Recurrent(limits) if limits.recurrent else None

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

    def admit(self, request: Request, reusable: int, copies: Copies, spare: int = 0) -> bool:
        """Starts `request` at the longest prefix, of up to `reusable` tokens, that every group can resume.

        It gets pages for the rest of its tokens too. False if that would not leave `spare` ones available.
        """
        size, pool, states = self.limits.page_size, self.pool, self.states
        if states and not states.pool.available:
            return False
        shared, places = self._prefixes(request, reusable)
        found = [(group, group.find(request, places)) for group in self._groups]
        missing = sum(group.missing(table, places * size, request.length) for group, table in found)
        revived = sum(pool.references[page] == 0 for _, table in found for page in table.pages)
        if missing + revived + spare * self.limits.tables > pool.available:
            return False
        request.tables = [group.fork(table) for group, table in found]
        request.cached, request.published = places * size, places
        if states:
            states.admit(request, places, shared, copies)
        if request.routes:
            # The last page brings the routes of all before it, whose pages a window may have freed.
            prefix = pool.notes[request.tables[0].pages[-1]] if places else None
            has_drawn = len(request.tokens) > len(request.prompt)
            request.routes = request.routes.restarted(prefix, len(request.tokens) if has_drawn else 0)
        return self.extend(request, request.length, copies)

    def should_wait(self, request: Request, running: Iterable[Request]) -> bool:
        """Whether another is about to keep a snapshot from which it could start further on."""
        if not (states := self.states):
            return False
        shared, places = self._prefixes(request, request.reusable)
        return shared > places and any(states.will_keep(other, request, shared) for other in running)

    def reserve(self, request: Request, end: int, copies: Copies) -> bool:
        """Readies a request for a step that starts at `request.cached`: frees the pages that have left its
        windows, and extends it to `end`. It must not be in a step that is planned but not yet launched.
        """
        if end <= request.settled_until:
            return True
        self.commit(request)
        for group, table in self._tables(request):
            group.slide(table, request.cached)
        if self.states and not self.states.reserve(request, copies):
            return False
        return self.extend(request, end, copies)

    def next_stop(self, request: Request) -> int:
        """The position at which a step should end, so that the prefix cache can resume it there."""
        return self.states.next_stop(request) if self.states else sys.maxsize

    def before_stop(self, request: Request) -> int:
        """How many more tokens the step that it has been placed in can take, and not pass such a position."""
        size = self.limits.page_size
        return -request.occupied % size if self.states and self.limits.prefix_cache else sys.maxsize

    def extend(self, request: Request, end: int, copies: Copies) -> bool:
        """Gives it pages of its own up to position `end`, if there are enough. Shared ones are copied."""
        tables = self._tables(request)
        if sum(group.missing(table, request.cached, end) for group, table in tables) > self.pool.available:
            return False
        for group, table in tables:
            group.reserve(table, request.cached, end, copies)
        request.settled_until = min(group.settled_until(table) for group, table in tables)
        if self.states:  # A step that starts where a page ends may keep a snapshot.
            request.settled_until = min(request.settled_until, self.states.settled_until(request))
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
        if self.states:
            self.states.fork(parent, child)

    def release(self, request: Request) -> None:
        """Takes back its pages, if it has any."""
        if request.tables:
            self.commit(request)
            for group, table in reversed(self._tables(request)):
                group.release(table)
        if self.states:
            self.states.release(request)
        request.tables = []
        request.cached = request.published = request.settled_until = 0

    def forget(self, holders: Iterable[Request] = ()) -> None:
        """Empties the prefix cache. The `holders` of pages, and their forks, offer it no more until they
        start afresh, since a later page depends on all those before it.
        """
        self.pool.forget()
        if self.states:
            self.states.pool.forget()
        for request in holders:
            request.published = sys.maxsize

    def _prefixes(self, request: Request, reusable: int) -> tuple[int, int]:
        """In pages: the longest that the groups of pages can resume, and that the states can too."""
        most = reusable // self.limits.page_size if self.limits.prefix_cache else 0
        shared = self._longest_prefix(request, most, self._groups)
        if not self.states:
            return shared, shared
        return shared, self._longest_prefix(request, shared, [self.states, *self._groups])

    @staticmethod
    def _longest_prefix(request: Request, places: int, groups: Sequence[Full | Recurrent]) -> int:
        """A window that can resume a prefix may lack a shorter one, so groups are asked until all agree."""
        agreed = asked = 0
        while places and agreed < len(groups):
            longest = groups[asked % len(groups)].longest_prefix(request, places)
            agreed, asked, places = agreed + 1 if longest == places else 1, asked + 1, longest
        return places

    def _tables(self, request: Request) -> list[tuple[Full, PageTable]]:
        return list(zip(self._groups, request.tables, strict=True))
