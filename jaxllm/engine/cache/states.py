"""The recurrent kind of cache: a slot for each sequence, and snapshots of it for the prefix cache.

A state cannot be rewound, so a prefix can be resumed only where a snapshot was kept. A snapshot is a slot
that has been given the prefix's name. Its sequence goes on in a copy, as it does after a fork.
"""

from collections import deque

from jaxllm.engine.cache.groups import Copies
from jaxllm.engine.cache.pool import PagePool
from jaxllm.engine.limits import Limits
from jaxllm.engine.request import Request, StateSlot
from pallas_kernels.padding import cdiv, round_up


class Recurrent:
    """In a plan's copies, slots are numbered after the pages."""

    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.state_slots)
        self._size, self._first = limits.page_size, limits.pool_size
        self._snapshots = limits.prefix_cache
        # The latest prefixes that several prompts had. Each prompt's own snapshots must not evict them.
        self._common: deque[bytes] = deque(maxlen=cdiv(limits.state_slots, 16))

    def longest_prefix(self, request: Request, most: int) -> int:
        """The most pages, up to `most`, after which there is a snapshot of `request`."""
        places = range(most, 0, -1)
        return next((place for place in places if request.digest(place - 1, self._size) in self.pool), 0)

    def admit(self, request: Request, resumed: int, shared: int, copies: Copies) -> None:
        """After `resumed` pages, of the `shared` ones that earlier prompts had. A slot must be available."""
        if shared > resumed and (name := request.digest(shared - 1, self._size)) not in self._common:
            self._common.append(name)
        stops = self._stops(request, resumed * self._size, shared)
        slot = self.pool[request.digest(resumed - 1, self._size)] if resumed else self._allocate()
        request.state = StateSlot(slot, resumed * self._size, stops)
        if resumed:
            self.pool.share([slot])
            self._own(request.state, copies)

    def fork(self, parent: Request, child: Request) -> None:
        assert parent.state
        self.pool.share([parent.state.slot])
        child.state = StateSlot(parent.state.slot, parent.cached, self._stops(child, parent.cached))

    def reserve(self, request: Request, copies: Copies) -> bool:
        """Keeps a snapshot if it is at the end of a page, and gives it a slot that it may write to."""
        state, (place, offset) = request.state, divmod(request.cached, self._size)
        assert state
        # The prefix cache must have been offered these very tokens.
        if (
            request.cached > state.since
            and not (offset or request.unconfirmed)
            and request.published == place
        ):
            self._keep(state, request.digest(place - 1, self._size), request.cached in state.stops)
            state.since = request.cached
        if self.pool.references[state.slot] > 1 and not self.pool.available:
            return False
        self._own(state, copies)
        return True

    def next_stop(self, request: Request) -> int:
        """The position at which a step should end, for a snapshot to be kept."""
        assert request.state
        following = (request.cached // self._size + 1) * self._size if self._snapshots else request.max_length
        return next((stop for stop in request.state.stops if stop > request.cached), following)

    def settled_until(self, request: Request) -> int:
        """Up to this position, `reserve` has nothing more to do."""
        assert request.state
        return max(round_up(request.cached, self._size), request.state.since + 1)

    def will_keep(self, other: Request, request: Request, place: int) -> bool:
        """Whether `other` is on its way to a snapshot after which `request` could resume."""
        return (
            other.state is not None
            and other.state.since < place * self._size
            and other.cached <= place * self._size
            and place * self._size in other.state.stops
            and other.digest(place - 1, self._size) == request.digest(place - 1, self._size)
        )

    def release(self, request: Request) -> None:
        if request.state:
            self.pool.release([request.state.slot])
            request.state = None

    def _stops(self, request: Request, start: int, shared: int = 0) -> tuple[int, ...]:
        """Where it parts from earlier prompts, as more may; and its last whole page, for a next turn."""
        places = {shared, (request.length - 1) // self._size} if self._snapshots else ()
        return tuple(sorted(place * self._size for place in places if place * self._size > start))

    def _keep(self, state: StateSlot, name: bytes, lasting: bool) -> None:
        """Of those on its way, a sequence keeps only the newest, or a long reply would evict all others."""
        if name not in self.pool and not self.pool.is_published(state.slot):
            self.pool.withdraw(state.newest)
            self.pool.publish(state.slot, name)
            state.newest = None if lasting else name

    def _own(self, state: StateSlot, copies: Copies) -> None:
        """If no other slot is left, a snapshot is given up and needs no copy."""
        if self.pool.references[old := state.slot] > 1 or self.pool.is_published(old):
            self.pool.release([old])
            state.slot = self._allocate()
            if state.slot != old:
                copies.append((self._first + old, self._first + state.slot))

    def _allocate(self) -> int:
        for name in self._common:
            self.pool.refresh(name)
        return self.pool.allocate()
