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
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.backend import Backend
from pallas_kernels.experts.gpu.tiling import SUMS, Tiling, choose_tiling
from pallas_kernels.experts.weights import Glu, Projection
from pallas_kernels.matmul.gpu.kernel import Ring, Sums
from pallas_kernels.matmul.gpu.pieces import finished, pieces
from pallas_kernels.matmul.gpu.registers import load_rows, store_transposed
from pallas_kernels.matmul.gpu.tiling import Problem
from pallas_kernels.matmul.layouts.gpu import ROWS
from pallas_kernels.matmul.weight import PackedWeight
from pallas_kernels.mosaic import Index, Ref, barriers, simt, tiled
from pallas_kernels.mosaic.mailbox import Mailbox
from pallas_kernels.mosaic.products import Factors, across, sum_products
from pallas_kernels.mosaic.rings import Copy, CpAsyncRing, TmaRing
from pallas_kernels.mosaic.stages import Wait
from pallas_kernels.mosaic.stream import StreamRing
from pallas_kernels.mosaic.threads import warpgroup_barrier
from pallas_kernels.padding import cdiv, pad_to


class Stacks(NamedTuple):
    """A gate's and what it multiplies, or one alone."""

    weights: list[Ref]
    biases: list[Ref]  # Of whole tiles. None where there is none.


class Table(NamedTuple):
    """As in `Groups`."""

    used: Ref
    experts: Ref


class Item(NamedTuple):
    group: Index
    expert: Index  # Anything, if the group is not in use.
    tiles: Sequence[Index]  # For each of a warpgroup's sums.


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
            "weights": plgpu.SMEM((SUMS * w_slots, self.packed.arrays[0].shape[-1]), jnp.int32)
            if self.packed
            else tiled(jnp.bfloat16, SUMS * w_slots, ROWS, t.inputs),
        }
        if self.backend == "mma":
            return slots
        return slots | {
            "boxes": Mailbox.shared_memory(*t.mailbox) if t.parts > 1 else None,
            "w_ready": barriers.shared_memory(w_slots)
            if self.packed
            else plgpu.Barrier(num_arrivals=SUMS, num_barriers=w_slots),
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
    ) -> None:
        """It reads nothing but `table` and its weights before `await_inputs`."""
        t = self.tiling
        await_table()
        first = self._items_from(block, 0, table)  # Loaded beside `used`, so the first copies wait only once.
        used = simt.warp_reduce("max", table.used[0])  # Tells the compiler that all threads have the same.
        count = lax.div(used * self.group_items - block + self.blocks - 1, self.blocks)
        rings_of = functools.partial(self._rings, count * self.item_steps, shared, x, stacks)
        *w_rings, x_ring = rings_of(first, 0)
        for ring in w_rings:
            ring.fill()
        await_inputs()
        x_ring.fill()

        @pl.loop(0, count)
        def _(number: Index) -> None:
            items, first_step = self._items_from(block, number, table), number * self.item_steps
            group, expert, tiles = items[0]
            biases = self._load_biases(stacks, expert, tiles)
            sums = self._multiply(rings_of(items, first_step), shared, first_step)
            store = functools.partial(self._store, biases, out.at[pl.ds(group * t.rows, t.rows)], tiles)
            if t.parts == 1:
                store(sums)
                return
            part, reader = _role(t)
            mailbox = Mailbox(shared["boxes"], None, 1, borrowed=True)
            mailbox.send(reader, part, jnp.concatenate(sums, 1), True)

            def total(box: int) -> Sums:
                return functools.reduce(jnp.add, [mailbox.read(box, reader, each) for each in range(t.parts)])

            pl.when(part == 0)(lambda: store([total(box) for box in range(SUMS)]))

    def _items_from(self, block: Index, first: Index, table: Table) -> list[Item]:
        """As many of this block's as the rings can reach into. Spare tiles repeat the last."""
        t, items = self.tiling, []
        for ahead in range(1 + cdiv(t.stages, self.item_steps)):
            group, place = _divmod(block + (first + ahead) * self.blocks, self.group_items)
            tile = (place * t.readers + _role(t)[1]) * t.own_tiles
            tiles = [lax.min(tile + each % t.own_tiles, self.tiles - 1) for each in range(SUMS)]
            items.append(Item(group, table.experts[lax.min(group, table.experts.shape[0] - 1)], tiles))
        return items

    def _rings(
        self, steps: Index, shared: Ref, x: Ref, stacks: Stacks, items: list[Item], first_step: Index
    ) -> Sequence[Ring]:
        """For the steps of these `items`. The last is that of `x`, and on "mma" of the weights too."""
        t, wg, (part, _) = self.tiling, lax.axis_index("warpgroup"), _role(self.tiling)
        sources = [which % len(stacks.weights) for which in range(SUMS)]

        def locate(step: Index, of_items: list[Any]) -> tuple[Any, Index]:
            """What belongs to a step's item, and how many steps of all parts come before it there."""
            depth, own = step - first_step, of_items[0]
            for later in of_items[1:]:
                beyond = depth >= self.item_steps
                own, depth = jax.tree.map(
                    functools.partial(jnp.where, beyond), (later, depth - self.item_steps), (own, depth)
                )
            return own, part * self.item_steps + depth

        def fetch_x(step: Index, slot: Index, copy: Copy) -> None:
            row, depth = locate(step, [item.group * t.rows for item in items])
            copy(
                x.at[pl.ds(pl.multiple_of(row, t.rows), t.rows), pl.ds(depth * t.inputs, t.inputs)],
                shared["x"].at[slot],
            )

        def fetch_w(step: Index, slot: Index, copy: Copy) -> None:
            (_, expert, tiles), depth = locate(step, items)
            for which, (source, tile) in enumerate(zip(sources, tiles, strict=True)):
                floats = pl.ds(tile * ROWS, ROWS), pl.ds(depth * t.inputs, t.inputs)
                own = stacks.weights[source].at[expert, *((tile, depth) if self.packed else floats)]
                copy(own, shared["weights"].at[slot * SUMS + which])

        def fetch_both(step: Index, slot: Index, copy: Copy) -> None:
            fetch_w(step, slot, copy)
            fetch_x(step, slot, copy)

        def reads(step: Index) -> list[tuple[Index, Index]]:
            records, words = stacks.weights[0].shape[2:]
            firsts = [[(item.expert * self.tiles + tile) * records for tile in item.tiles] for item in items]
            own, depth = locate(step, firsts)
            depth = lax.min(depth, records - 1) if records % t.parts else depth
            return [(source, (first + depth) * words) for source, first in zip(sources, own, strict=True)]

        if self.backend == "mma":
            return [CpAsyncRing(fetch_both, steps, t.stages)]
        x_ring = TmaRing(
            fetch_x, steps, t.stages, shared["x_ready"], shared["x_free"], part * t.stages, t.readers
        )
        ready, slot = shared["w_ready"], wg * t.stages
        if self.packed:
            return [
                StreamRing(stacks.weights, reads, steps, t.stages, shared["weights"], ready, slot),
                x_ring,
            ]
        return [TmaRing(fetch_w, steps, t.stages, ready, first_slot=slot, read_once=True), x_ring]

    def _multiply(self, rings: Sequence[Ring], shared: Ref, first_step: Index) -> list[Sums]:
        t = self.tiling

        def factors(step: Index) -> Iterator[Factors]:
            slots = [ring.wait(first_step + step) for ring in rings]
            for which in range(SUMS):
                slot = slots[0] * SUMS + which
                for inputs, w, scales in pieces(
                    shared["weights"], slot, t.inputs, t.inputs, self.packed, t.scales_sums
                ):
                    yield Factors(w, shared["x"].at[slots[-1], :, inputs].transpose((1, 0)), scales, which)

        def release(step: Index) -> None:
            warpgroup_barrier()
            for ring in rings:
                ring.release(first_step + step)

        overlap = self.backend == "hopper" and t.rows >= 64
        options = {"overlap": overlap, "scaled": t.scales_sums}
        backend = "mma" if t.rows <= 16 and self.packed else self.backend  # wgmma is slower for so few.
        sums = sum_products(self.item_steps, factors, release, t.rows, backend, sums=SUMS, **options)
        if overlap:
            release(self.item_steps - 1)
        return [finished(each, self.packed) for each in sums]

    def _load_biases(self, stacks: Stacks, expert: Index, tiles: Sequence[Index]) -> list[jax.Array | None]:
        biases, paired = stacks.biases * (len(tiles) // len(stacks.biases)), self.packed is not None
        return [
            None if bias is None else load_rows(bias.at[expert, pl.ds(tile * ROWS, ROWS)], paired)
            for bias, tile in zip(biases, tiles, strict=True)
        ]

    def _store(
        self, biases: list[jax.Array | None], out: Ref, tiles: Sequence[Index], sums: list[Sums]
    ) -> None:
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
