"""The kernel that multiplies each group of rows by its own expert's weights.

The number of groups is known only on the device, so a fixed number of blocks share the items out, and each
block's rings run on from one item into the next. An expert that has no group is never read.

Warp roles are the matmul's: there is no producer warp. Each warpgroup fetches its own weights, unpacks them
and multiplies, and one of those that read the same inputs fetches them for all. Where warpgroups split the
inputs, the first adds up their parts in a fixed order. It then adds the biases, applies the gate and stores.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import Backend
from pallas_kernels.experts.gpu.tiling import Tiling, choose_tiling
from pallas_kernels.experts.weights import Glu, Projection
from pallas_kernels.matmul.gpu.kernel import Ring, Sums
from pallas_kernels.matmul.gpu.pieces import pieces
from pallas_kernels.matmul.gpu.registers import load_rows, store_transposed
from pallas_kernels.matmul.gpu.tiling import Problem
from pallas_kernels.matmul.layouts.gpu import ROWS
from pallas_kernels.matmul.weight import PackedWeight
from pallas_kernels.mosaic import Index, Ref, barriers, tiled
from pallas_kernels.mosaic.mailbox import Mailbox
from pallas_kernels.mosaic.prefetch import prefetch
from pallas_kernels.mosaic.products import Factors, across, sum_products
from pallas_kernels.mosaic.rings import Copy, CpAsyncRing, TmaRing
from pallas_kernels.mosaic.stages import Wait
from pallas_kernels.mosaic.stream import StreamRing
from pallas_kernels.mosaic.threads import warpgroup_barrier
from pallas_kernels.padding import cdiv, pad_to

_MOST_PREFETCHED = 110e3  # Bytes of a block: about its share of what memory delivers between two stages.


class Stacks(NamedTuple):
    """A gate's and what it multiplies, or one alone."""

    weights: list[Ref]
    biases: list[Ref]  # Of whole tiles. None where there is none.


class Table(NamedTuple):
    """As in `Groups`."""

    used: Ref
    experts: Ref


@dataclasses.dataclass(frozen=True)
class Grouped:
    tiles: int  # Of the result.
    inputs: int
    packed: PackedWeight | None  # What the weights are like, unless they are float.
    glu: Glu | None
    backend: Backend
    tiling: Tiling

    @staticmethod
    def of(first: Projection, glu: Glu | None, rows: int, groups: int, backend: Backend) -> "Grouped":
        """For about so many `groups`."""
        (_, outputs, inputs), gated = first.shape, glu is not None
        tiling = choose_tiling(Problem.of(rows, (first.weight,) * (1 + gated), gated), groups, backend)
        packed = first.weight if isinstance(first.weight, PackedWeight) else None
        return Grouped(cdiv(outputs, ROWS), inputs, packed, glu, backend, tiling)

    @property
    def blocks(self) -> int:
        return self.tiling.blocks

    @property
    def group_items(self) -> int:
        return cdiv(self.tiles, self.tiling.item_tiles)

    @property
    def item_steps(self) -> int:
        """Steps beyond the inputs multiply zeros, which Hopper's copies read there."""
        return cdiv(self.inputs, self.tiling.inputs * self.tiling.parts)

    def stacks(self, *projections: Projection) -> Stacks:
        weights = [each.weight.arrays[0] if self.packed else each.weight for each in projections]  # type: ignore[union-attr]
        biases = [each.bias for each in projections]
        return Stacks(weights, jax.tree.map(lambda b: pad_to(b.astype("float32"), self.tiles * ROWS), biases))

    def result(self, groups: int) -> jax.ShapeDtypeStruct:
        """The rows of a group that is not in use are never written."""
        return jax.ShapeDtypeStruct((groups * self.tiling.rows, self.tiles * ROWS), jnp.bfloat16)

    def shared_memory(self) -> dict[str, Ref]:
        t = self.tiling
        w_slots, x_slots = t.warpgroups * t.stages, t.parts * t.stages
        slots = {
            "x": tiled(jnp.bfloat16, x_slots, t.rows, t.inputs),
            "weights": plgpu.SMEM((t.sums * w_slots, self.packed.arrays[0].shape[-1]), jnp.int32)
            if self.packed
            else tiled(jnp.bfloat16, t.sums * w_slots, ROWS, t.inputs),
        }
        if self.backend == "mma":
            return slots
        return slots | {
            "boxes": Mailbox.shared_memory(*t.mailbox) if t.parts > 1 else None,
            "w_ready": barriers.shared_memory(t.sums * w_slots)
            if self.packed
            else plgpu.Barrier(num_arrivals=t.sums, num_barriers=w_slots),
            "x_ready": plgpu.Barrier(num_barriers=x_slots),
            "x_free": plgpu.Barrier(num_arrivals=t.readers, num_barriers=x_slots) if t.readers > 1 else None,
        }

    def run(
        self,
        block: Index,
        shared: Ref,
        x: Ref,
        stacks: Stacks,
        table: Table,
        out: Ref,
        await_table: Wait = lambda: None,
        await_inputs: Wait = lambda: None,
        upcoming: tuple["Grouped", Stacks] | None = None,
    ) -> None:
        """It reads nothing but `table` and its weights before `await_inputs`."""
        t = self.tiling
        await_table()
        # This is `used`. The first expert is loaded beside it, or the copies would wait for both in turn.
        first_group = lax.min(lax.div(block, self.group_items), table.experts.shape[0] - 1)
        used = lax.max(table.used[0], lax.min(table.experts[first_group], 0))
        items = lax.div(used * self.group_items - block + self.blocks - 1, self.blocks)
        *w_rings, x_ring = rings = self._rings(block, items * self.item_steps, shared, x, stacks, table)
        for ring in w_rings:
            ring.fill()
        await_inputs()
        x_ring.fill()

        @pl.loop(0, items)
        def _(item: Index) -> None:
            group, tiles = self._item(block, item)
            biases = self._load_biases(stacks, table.experts[group], tiles)
            sums = self._multiply(rings, shared, item * self.item_steps)
            store = functools.partial(self._store, biases, out.at[pl.ds(group * t.rows, t.rows)], tiles)
            if t.parts == 1:
                store(sums)
                return
            part, reader = _role(t)
            mailbox = Mailbox(shared["boxes"], None, 1, borrowed=True)
            mailbox.send(reader, part, jnp.concatenate(sums, 1), True)

            def total(box: int) -> Sums:
                return functools.reduce(jnp.add, [mailbox.read(box, reader, each) for each in range(t.parts)])

            pl.when(part == 0)(lambda: store([total(box) for box in range(t.sums)]))

        if upcoming:
            upcoming[0].prefetch_first_item(block, upcoming[1], used, table)

    def prefetch_first_item(self, block: Index, stacks: Stacks, used: Index, table: Table) -> None:
        """For a block that cannot start until the caller's has left the multiprocessor."""
        (weights,), count = stacks.weights, min(self.tiling.item_tiles, self.tiles)
        group, first = _divmod(block, self.group_items)

        def ask() -> None:
            own = weights.at[table.experts[group], pl.ds(lax.min(first * count, self.tiles - count), count)]
            wanted = _MOST_PREFETCHED if 4 * own.size > _MOST_PREFETCHED else None
            prefetch([own], lax.axis_index("warpgroup"), lax.axis_size("warpgroup"), wanted)

        if self.packed:
            pl.when(group < used)(ask)

    def _item(self, block: Index, item: Index) -> tuple[Index, list[Index]]:
        """Its group, and the tile of each of this warpgroup's sums. Spare ones repeat the last tile."""
        t = self.tiling
        group, place = _divmod(block + item * self.blocks, self.group_items)
        first = (place * t.readers + _role(t)[1]) * t.own_tiles
        return group, [lax.min(first + each % t.own_tiles, self.tiles - 1) for each in range(t.sums)]

    def _rings(
        self, block: Index, steps: Index, shared: Ref, x: Ref, stacks: Stacks, table: Table
    ) -> Sequence[Ring]:
        """The last is that of `x`, and on "mma" of the weights too."""
        t, wg, (part, _) = self.tiling, lax.axis_index("warpgroup"), _role(self.tiling)
        weights = stacks.weights * (t.sums // len(stacks.weights))

        def locate(step: Index) -> tuple[Index, list[Index], Index]:
            item, depth = _divmod(step, self.item_steps)
            return *self._item(block, item), part * self.item_steps + depth

        def fetch_x(step: Index, slot: Index, copy: Copy) -> None:
            group, _, depth = locate(step)
            copy(x.at[pl.ds(group * t.rows, t.rows), pl.ds(depth * t.inputs, t.inputs)], shared["x"].at[slot])

        def fetch_w(step: Index, slot: Index, copy: Copy) -> None:
            group, tiles, depth = locate(step)
            for which, (stack, tile) in enumerate(zip(weights, tiles, strict=True)):
                floats = pl.ds(tile * ROWS, ROWS), pl.ds(depth * t.inputs, t.inputs)
                source = stack.at[table.experts[group], *((tile, depth) if self.packed else floats)]
                copy(source, shared["weights"].at[self._first_slot(which) + slot])

        def fetch_both(step: Index, slot: Index, copy: Copy) -> None:
            fetch_w(step, slot, copy)
            fetch_x(step, slot, copy)

        def first_word(which: int, step: Index) -> Index:
            (group, tiles, depth), (_, _, records, words) = locate(step), weights[which].shape
            # Only a group in use is read, but the last steps look further ahead.
            expert = table.experts[lax.min(group, table.experts.shape[0] - 1)]
            return ((expert * self.tiles + tiles[which]) * records + lax.min(depth, records - 1)) * words

        if self.backend == "mma":
            return [CpAsyncRing(fetch_both, steps, t.stages)]
        x_ring = TmaRing(
            fetch_x, steps, t.stages, shared["x_ready"], shared["x_free"], part * t.stages, t.readers
        )
        if not self.packed:
            return [
                TmaRing(fetch_w, steps, t.stages, shared["w_ready"], None, wg * t.stages, read_once=True),
                x_ring,
            ]
        slots = steps, t.stages, shared["weights"], shared["w_ready"]
        w_rings = [
            StreamRing(
                [stack], 0, functools.partial(first_word, i), *slots, self._first_slot(i) + wg * t.stages
            )
            for i, stack in enumerate(weights)
        ]
        return [*w_rings, x_ring]

    def _first_slot(self, which: int) -> int:
        """Of the weights of a sum."""
        return which * self.tiling.warpgroups * self.tiling.stages

    def _multiply(self, rings: Sequence[Ring], shared: Ref, first_step: Index) -> list[Sums]:
        t = self.tiling

        size = max(t.inputs * t.sums // 2, 64)

        def factors(step: Index) -> Iterator[Factors]:
            slots = [ring.wait(first_step + step) for ring in rings]
            for which in range(t.sums):
                slot = self._first_slot(which) + slots[0]
                for inputs, w, scales in pieces(
                    shared["weights"], slot, t.inputs, size, self.packed, t.scales_sums
                ):
                    yield Factors(w, shared["x"].at[slots[-1], :, inputs].transpose((1, 0)), scales, which)

        def release(step: Index) -> None:
            warpgroup_barrier()
            for ring in rings:
                ring.release(first_step + step)

        overlap = self.backend == "hopper" and t.rows >= 64
        options = {"overlap": overlap, "scaled": t.scales_sums}
        sums = sum_products(self.item_steps, factors, release, t.rows, self.backend, sums=t.sums, **options)
        if overlap:
            release(self.item_steps - 1)
        return sums

    def _load_biases(self, stacks: Stacks, expert: Index, tiles: list[Index]) -> list[jax.Array | None]:
        biases, paired = stacks.biases * (len(tiles) // len(stacks.biases)), self.packed is not None
        return [
            None if bias is None else load_rows(bias.at[expert, pl.ds(tile * ROWS, ROWS)], paired)
            for bias, tile in zip(biases, tiles, strict=True)
        ]

    def _store(self, biases: list[jax.Array | None], out: Ref, tiles: list[Index], sums: list[Sums]) -> None:
        sums = [y if bias is None else y + across(bias, y, 0) for y, bias in zip(sums, biases, strict=True)]
        for y, tile in zip([self.glu(*sums)] if self.glu else sums, tiles, strict=False):
            store_transposed(y, out.at[:, pl.ds(tile * ROWS, ROWS)], self.packed is not None)


def _role(t: Tiling) -> tuple[Index, Index]:
    """This warpgroup's part of the inputs, and its place among those that read it."""
    return _divmod(lax.axis_index("warpgroup"), t.readers)


def _divmod(value: Index, divisor: int) -> tuple[Index, Index]:
    """Of a value that is not negative, which takes fewer instructions unsigned."""
    quotient = lax.div(jnp.asarray(value).astype(jnp.uint32), jnp.uint32(divisor)).astype(jnp.int32)
    return quotient, value - quotient * divisor
