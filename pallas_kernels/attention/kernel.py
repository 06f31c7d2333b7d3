"""One block of the GPU attention kernel.

A block takes one KV head and one tile of queries. The rows of its products are the tile's tokens
times the query heads that share the KV head; in decode most rows are spare, which costs nothing
while memory is the limit. Every warpgroup runs an online softmax over its own 64 rows, and the
first also fetches the pages that all of them read.
"""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.attention.preparation import rotate
from pallas_kernels.attention.registers import WIDENED_UNIT, gather_rows, scatter_rows
from pallas_kernels.attention.scores import Scoring
from pallas_kernels.attention.slots import clear_from, widen_slot
from pallas_kernels.attention.softmax import Softmax, merge, per_row
from pallas_kernels.attention.tiling import Tiling
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import PER_ROW, WGMMA, WGMMA_ROWS, Index, Ref, tiled
from pallas_kernels.mosaic.products import add_product, zeros
from pallas_kernels.mosaic.rings import BulkRing, Copy, ThreadRing
from pallas_kernels.mosaic.threads import instruction, publish, warpgroup_barrier

PerRow = Int32[Array, " 64"]


class Work(NamedTuple):
    """`queries` tokens from `row` and `position` on attend to keys `start` to `end` of a sequence."""

    sequence: Array
    row: Array
    position: Array
    queries: Array
    start: Array
    end: Array


class Operands(NamedTuple):
    heads: Ref  # A row for each token and head: queries, and with `preparation` keys and values too.
    preparation: Ref
    pool: Ref  # Entries, then any scales, with a plane for each page, head, and keys or values.
    page_table: Ref
    work: Ref
    earlier: Ref  # The softmax so far over the keys before `start`, if there are any.


@dataclasses.dataclass(frozen=True)
class Kernel:
    heads: int
    kv_heads: int
    dim: int
    page_size: int
    quantized: bool
    scoring: Scoring
    backend: Backend
    tiling: Tiling
    writes: bool  # Each tile is one token, whose key and value go into the pool.

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def piece(self) -> int:
        """The keys of one copy."""
        return min(self.page_size, self.tiling.keys)

    @property
    def unit(self) -> float:
        return WIDENED_UNIT if self.quantized else 1.0

    def shared_memory(self) -> dict[str, Ref]:
        t, dim = self.tiling, self.dim
        slots = [tiled(jnp.int8 if self.quantized else jnp.bfloat16, t.stages, 2, t.keys, dim)]
        shared = {"queries": tiled(jnp.bfloat16, t.warpgroups, WGMMA_ROWS, dim), "slots": slots}
        if self.quantized:
            slots.append(plgpu.SMEM((t.stages, 2, t.keys), jnp.float32))
            shared["widened"] = tiled(jnp.bfloat16, t.warpgroups, 2, t.keys, dim)
        if self.writes:
            shared["newest"] = plgpu.SMEM((2, dim), jnp.bfloat16)
        if t.clustered:
            shared["parts"] = [plgpu.SMEM((t.splits, self.group, dim), jnp.float32)] * 2
        if self.backend == "hopper":
            free = plgpu.Barrier(num_arrivals=t.warpgroups, num_barriers=t.stages)
            copies = 2 * len(slots) * t.keys // self.piece
            shared["ready"] = plgpu.Barrier(num_arrivals=copies, num_barriers=t.stages)
            shared["free"] = free if t.warpgroups > 1 else None
        return shared

    def __call__(self, operands: Operands, outputs: list[Ref], **shared: Ref) -> None:
        # The last tiles of a prompt see the most keys, so they start first.
        tile = operands.work.row.shape[0] - 1 - lax.axis_index("tile")
        work = Work(*(field[tile] for field in operands.work))
        pl.when(work.queries > 0)(lambda: self._attend(work, operands, outputs, shared))

    def _attend(self, work: Work, operands: Operands, outputs: list[Ref], shared: Ref) -> None:
        t, scoring, backend = self.tiling, self.scoring, self.backend
        head, split, wg = (lax.axis_index(name) for name in ("head", "split", "warpgroup"))
        first, last = lax.div(work.start, t.keys), lax.div(work.end + t.keys - 1, t.keys)
        share = lax.div(last - first + t.splits - 1, t.splits)
        first += split * share
        steps = jnp.clip(last - first, 0, share)

        def keys_plane(position: Index) -> Index:
            return (
                operands.page_table[work.sequence, lax.div(position, self.page_size)] * self.kv_heads + head
            ) * 2

        def fetch(step: Index, slot: Index, copy: Copy) -> None:
            for offset in range(0, t.keys, self.piece):
                # Past the end, any piece will do: it is masked.
                position = lax.min(
                    (first + step) * t.keys + offset, lax.div(work.end - 1, self.piece) * self.piece
                )
                plane = keys_plane(position)
                within = pl.ds(
                    lax.rem(position, self.page_size) if self.piece < self.page_size else 0, self.piece
                )
                for half in range(2):
                    for source, target in zip(operands.pool, shared["slots"], strict=True):
                        copy(
                            source.at[plane + half, within], target.at[slot, half, pl.ds(offset, self.piece)]
                        )

        ring: BulkRing | ThreadRing = ThreadRing(fetch, steps, t.stages)
        if backend == "hopper":
            ring = BulkRing(fetch, steps, t.stages, shared["ready"], shared["free"])
        ring.fill()
        row = wg * WGMMA_ROWS + plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS,), 0, layout=PER_ROW)
        real = row < work.queries * self.group
        token = jnp.minimum(lax.div(row, self.group), work.queries - 1)
        own_head = head * self.group + lax.rem(row, self.group)
        out_row = (work.row + token) * self.heads + own_head
        # Not kept in registers: ptxas 13 reuses them for the second wgmma's operand if that has their shape.
        shared["queries"][wg] = self._queries(operands, work.row + token, own_head, row, shared)
        publish(backend)

        def finish_last_slot(kv: Ref, count: Index) -> None:
            if self.writes:  # The copy came before the write, so the slot gets the new token from here.
                plane, place = keys_plane(work.position), lax.rem(work.position, self.page_size)
                for half in range(2):
                    newest = gather_rows(shared["newest"], 0 * row + half)
                    scatter_rows(operands.pool[0].at[plane + half], jnp.where(row == 0, place, -1), newest)
                    clear_from(kv.at[half], count, newest)
            else:
                clear_from(kv.at[1], count)
            publish(backend)

        def visit(step: Index, softmax: Softmax) -> Softmax:
            slot, start = ring.wait(step), (first + step) * t.keys
            kv, count = shared["slots"][0].at[slot], work.end - start
            if self.quantized:
                kv = shared["widened"].at[wg]
                widen_slot(shared["slots"][0].at[slot], shared["slots"][1].at[slot], kv, count)
                publish(backend)
                ring.release(step)
            else:
                pl.when(count < t.keys + self.writes)(lambda: finish_last_slot(kv, count))
            keys = kv.at[0].transpose((1, 0))
            products = scoring.cap(
                add_product(zeros(t.keys), shared["queries"].at[wg], keys, backend) * self.unit
            )
            newest_query = work.position + work.queries - 1
            all_visible = scoring.sees(work.position, start + t.keys - 1) & scoring.sees(newest_query, start)
            products = lax.cond(
                all_visible, lambda: products, lambda: _mask(products, work.position + token - start, scoring)
            )
            softmax = softmax.add(products, scoring.scale * math.log2(math.e), kv.at[1], backend)
            warpgroup_barrier()
            if not self.quantized:
                ring.release(step)
            return softmax

        def resume() -> Softmax:
            mean, log_weight = (gather_rows(ref, out_row) for ref in operands.earlier)
            return Softmax.of(mean * (1 / self.unit), log_weight.max(1))

        softmax = Softmax.empty(self.dim)
        if operands.earlier is not None:
            softmax = lax.cond(work.start > 0, resume, lambda: softmax)
        softmax = lax.fori_loop(0, steps, visit, softmax)

        if t.clustered:
            first_row = work.row * self.heads + head * self.group
            target = outputs[0].at[0, pl.ds(first_row, self.group)]
            self._merge_in_cluster(softmax, jnp.where(real, row, -1), shared["parts"], target)
        else:
            self._store(softmax, jnp.where(real, out_row, -1), [output.at[split] for output in outputs])

    def _queries(
        self, operands: Operands, token: PerRow, head: PerRow, row: PerRow, shared: Ref
    ) -> BFloat16[Array, "64 dim"]:
        """When the kernel writes, the new key and value ride along in the two rows after the queries."""
        preparation = operands.preparation
        if preparation is None:
            return gather_rows(operands.heads, token * self.heads + head)
        half = row - self.group if self.writes else 0 * row - 1
        half = jnp.where(half < 2, half, -1)
        head = jnp.where(half < 0, head, self.heads + half * self.kv_heads + lax.axis_index("head"))
        raw = gather_rows(operands.heads, token * (self.heads + 2 * self.kv_heads) + head)
        x = raw.astype(jnp.float32)
        if preparation.norms is not None:
            x *= per_row(lax.rsqrt((x * x).sum(1) * (1 / self.dim) + preparation.eps), self.dim)
            x *= gather_rows(preparation.norms[0], jnp.where(half == 0, 1, 0 * row), preparation.norms[1])
        if preparation.turns is not None:
            x = rotate(x, gather_rows(preparation.turns, token))
        x = jnp.where(per_row(half, self.dim) == 1, raw, x.astype(jnp.bfloat16))
        if self.writes:
            scatter_rows(shared["newest"], half, x)
        return x

    def _store(self, softmax: Softmax, rows: PerRow, targets: list[Ref]) -> None:
        scatter_rows(targets[0], rows, (softmax.mean() * self.unit).astype(targets[0].dtype))
        for target in targets[1:]:
            scatter_rows(target, rows, softmax.log_weight(target.shape[1]))

    def _merge_in_cluster(self, softmax: Softmax, rows: PerRow, parts: list[Ref], target: Ref) -> None:
        split = lax.axis_index("split")
        self._store(softmax, rows, [plgpu.cluster_ref(part.at[split], {"split": 0}) for part in parts])
        instruction("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;")

        @pl.when(split == 0)
        def _() -> None:
            means, log_weights = ([part[i] for i in range(self.tiling.splits)] for part in parts)
            target[...] = merge(means, log_weights).astype(target.dtype)


def _mask(
    products: Float32[Array, "64 keys"], positions: PerRow, scoring: Scoring
) -> Float32[Array, "64 keys"]:
    keys = plgpu.broadcasted_iota(jnp.int32, products.shape, 1, layout=WGMMA)
    return jnp.where(scoring.sees(per_row(positions, products.shape[1]), keys), products, -jnp.inf)
