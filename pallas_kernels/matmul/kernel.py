"""One block of the GPU matmul kernel.

It computes the transpose, `weight @ x.T`: weights are the tensor cores' wide operand and tokens
their narrow one, so eight tokens fill an instruction. Quantised weights are unpacked in registers.

A warpgroup streams one part of the inputs for one tile of outputs through its own slots of shared
memory. Those with the same part form a team, whose first also fetches the tokens. On Hopper, the
warpgroup with a tile's first part adds the others' sums in a fixed order; and with a gate, warpgroups
work in pairs, the second handing its product to the first. Other chips leave both to XLA.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.matmul.norm import MOST_TOKENS
from pallas_kernels.matmul.records import DEPTH, ROWS, stored_group
from pallas_kernels.matmul.reference import Activation
from pallas_kernels.matmul.registers import (
    dequantize,
    load_rows,
    load_transposed,
    store_sums,
    store_transposed,
    sum_rows,
)
from pallas_kernels.matmul.tiling import Tiling
from pallas_kernels.matmul.weight import PackedWeight
from pallas_kernels.mosaic import WGMMA, Index, Ref, RefUnion, barriers, tiled
from pallas_kernels.mosaic.mailbox import Mailbox
from pallas_kernels.mosaic.prefetch import prefetch
from pallas_kernels.mosaic.products import Factors, across, sum_products
from pallas_kernels.mosaic.rings import BulkRing, Copy, ThreadRing
from pallas_kernels.mosaic.stream import StreamRing
from pallas_kernels.mosaic.threads import block_barrier, warpgroup_barrier

Ring = BulkRing | StreamRing | ThreadRing
Sums = Float32[Array, "ROWS tokens"]


class Operands(NamedTuple):
    x: Ref
    weights: list[Ref]  # A quantised one has a row of records for each tile.
    squares: Ref = None  # If `x` is halfway through a norm.
    residual: Ref = None
    scale: Ref = None  # Of a norm that follows. Its `Halfway` comes after the first output.
    upcoming: Sequence[Ref] = ()


@dataclasses.dataclass(frozen=True)
class Kernel:
    first_tiles: list[int]  # Of each weight; then the number of tiles.
    packed: PackedWeight | None  # What the weights are like, unless they are float.
    gate: Activation | None
    eps: float | None  # Of the norm before.
    backend: Backend
    tiling: Tiling

    @property
    def record(self) -> int:
        """Its length along a weight's second axis."""
        return self.packed.arrays[0].shape[2] if self.packed else DEPTH

    @property
    def adds_parts(self) -> bool:
        return self.backend == "hopper" and self.tiling.parts > 1

    def shared_memory(self) -> dict[str, Ref]:
        t = self.tiling
        w_slots, x_slots = t.warpgroups * t.stages, t.teams * t.stages
        slots = {
            "tokens_then_products": RefUnion(
                tiled(jnp.bfloat16, x_slots, t.tokens, t.records * DEPTH),
                tiled(jnp.float32, t.tiles // 2, ROWS, t.tokens) if self.gate else tiled(jnp.float32, 8, 8),
            ),
            "weights": plgpu.SMEM((w_slots, t.records * self.record), jnp.int32)
            if self.packed
            else tiled(jnp.bfloat16, w_slots, ROWS, t.records * self.record),
        }
        if self.backend == "mma":
            return slots
        return slots | {
            "mailbox": Mailbox.shared_memory(t.tiles * (t.parts - 1), t.tokens, t.split > 1)
            if self.adds_parts
            else None,
            "w_ready": barriers.shared_memory(w_slots)
            if self.packed
            else plgpu.Barrier(num_barriers=w_slots),
            "x_ready": plgpu.Barrier(num_barriers=x_slots),
            "x_free": plgpu.Barrier(num_arrivals=t.tiles, num_barriers=x_slots) if t.tiles > 1 else None,
            "row_sums": plgpu.SMEM((t.warpgroups, 512 if t.tokens <= MOST_TOKENS else 4), jnp.float32),
        }

    def __call__(self, operands: Operands, outputs: list[Ref], **shared: Ref) -> None:
        t, tiles, wg = self.tiling, self.first_tiles[-1], lax.axis_index("warpgroup")
        team, member = lax.div(wg, t.tiles), lax.rem(wg, t.tiles)
        part = lax.axis_index("split") * t.teams + team
        # Spare warpgroups of the last block repeat the last tile, or the last pair.
        tile = lax.axis_index("tiles") * t.tiles + member
        out_tile = lax.min(lax.div(tile, 2), tiles // 2 - 1) if self.gate else lax.min(tile, tiles - 1)
        tile = out_tile + lax.rem(wg, 2) * (tiles // 2) if self.gate else out_tile
        tokens, rows = pl.ds(lax.axis_index("tokens") * t.tokens, t.tokens), pl.ds(out_tile * ROWS, ROWS)
        paired = self.packed is not None

        rings, steps = self._rings(operands, tile, part, tokens, shared)
        for ring in rings:
            ring.fill()
        if self.adds_parts:
            (mailbox := Mailbox(*shared["mailbox"])).open()

        # These loads are issued early, where registers allow, so that the products hide their latency.
        def load_residual() -> Sums:
            return load_transposed(operands.residual.at[tokens, rows], paired)

        early = load_residual() if operands.residual is not None and t.tokens <= MOST_TOKENS else None
        scale = None if operands.scale is None else load_rows(operands.scale.at[rows], paired)
        factors = None if operands.squares is None else self._norm_factors(operands, tokens, shared)

        def release(step: Index) -> None:
            warpgroup_barrier()
            for ring in rings:
                ring.release(step)

        multiply = functools.partial(self._factors, rings, shared)
        y = sum_products(
            steps, multiply, release, t.tokens, self.backend, overlap=t.overlap, scaled=t.scales_sums
        )

        def store(y: Sums) -> None:
            store_transposed(y, outputs[0].at[0 if self.adds_parts else part, tokens, rows], paired)

        def complete(y: Sums) -> None:
            if self.adds_parts:
                mailbox.wait()
                for other in range(t.parts - 1):
                    y += mailbox.read(other * t.tiles + member)
            if factors is not None:
                y *= across(factors, y, 1)
            if operands.residual is not None:
                y += load_residual() if early is None else early
            if self.gate:
                return self._store_gated(y, shared["tokens_then_products"][1], store)
            store(y)
            if scale is not None:
                y = y.astype(outputs[0].dtype).astype(jnp.float32)
                store_transposed(y * across(scale, y, 0), outputs[1].at[tokens, rows], paired)
                store_sums(sum_rows(y * y, shared["row_sums"].at[wg]), outputs[2].at[out_tile, tokens])

        if self.adds_parts:
            lax.cond(part == 0, complete, lambda y: mailbox.send((part - 1) * t.tiles + member, y), y)
        else:
            complete(y)
        blocks = lax.axis_size("tiles") * t.split
        worker = wg * blocks + lax.axis_index("tiles") * t.split + lax.axis_index("split")
        prefetch(operands.upcoming, worker, blocks * t.warpgroups)

    def _rings(
        self, operands: Operands, tile: Index, part: Index, tokens: pl.Slice, shared: Ref
    ) -> tuple[list[Ring], Index]:
        """The weights' ring and the tokens', or one for both; and the steps of this part."""
        t, wg = self.tiling, lax.axis_index("warpgroup")
        all_steps = pl.cdiv(operands.x.shape[1], DEPTH) // t.records
        part_steps = pl.cdiv(all_steps, t.parts)
        steps = jnp.clip(all_steps - part * part_steps, 0, part_steps)

        def span(step: Index, length: int) -> pl.Slice:
            return pl.ds((part * part_steps + step) * t.records * length, t.records * length)

        def fetch_w(step: Index, slot: Index, copy: Copy) -> None:
            for weight, (first, end) in zip(
                operands.weights, itertools.pairwise(self.first_tiles), strict=True
            ):
                rows = tile - first if self.packed else pl.ds((tile - first) * ROWS, ROWS)
                source, target = weight.at[rows, span(step, self.record)], shared["weights"].at[slot]
                pl.when((tile >= first) & (tile < end))(functools.partial(copy, source, target))

        def fetch_x(step: Index, slot: Index, copy: Copy) -> None:
            copy(operands.x.at[tokens, span(step, DEPTH)], shared["tokens_then_products"][0].at[slot])

        def fetch_both(step: Index, slot: Index, copy: Copy) -> None:
            fetch_w(step, slot, copy)
            fetch_x(step, slot, copy)

        if self.backend == "mma":
            return [ThreadRing(fetch_both, steps, t.stages)], steps
        team_slot = lax.div(wg, t.tiles) * t.stages
        bulk = functools.partial(BulkRing, steps=steps, stages=t.stages, unrolled=True)
        x_ring = bulk(
            fetch_x, ready=shared["x_ready"], free=shared["x_free"], first_slot=team_slot, team=t.tiles
        )
        if not self.packed:
            return [bulk(fetch_w, ready=shared["w_ready"], first_slot=wg * t.stages), x_ring], steps
        which = functools.reduce(jnp.add, [jnp.int32(tile >= first) for first in self.first_tiles[1:]])
        first = functools.reduce(jnp.maximum, [jnp.where(tile >= each, each, 0) for each in self.first_tiles])
        start = (tile - first) * operands.weights[0].shape[1] + span(0, self.record).start
        slots = shared["weights"], shared["w_ready"], wg * t.stages
        return [StreamRing(operands.weights, which, start, steps, t.stages, *slots), x_ring], steps

    def _factors(self, rings: list[Ring], shared: Ref, step: Index) -> Iterator[Factors]:
        t, w_smem, x_smem = self.tiling, shared["weights"], shared["tokens_then_products"][0]
        w_slot = x_slot = rings[0].wait(step)
        # With more than two pieces in flight, ptxas serialises them.
        size = t.records * DEPTH // 2
        if t.scales_sums:
            assert self.packed
            size = stored_group(self.packed.group_size, self.packed.shape[1])
        for start in range(0, t.records * DEPTH, size):
            if self.packed:
                words = w_smem.at[w_slot, pl.ds(start // DEPTH * self.record, self.record)]
                w, scales = dequantize(words, start % DEPTH, size, self.packed, t.scales_sums)
            else:
                w, scales = w_smem.at[w_slot, :, pl.ds(start, size)], None
            if start == 0 and len(rings) > 1:
                x_slot = rings[1].wait(step)
            yield Factors(w, x_smem.at[x_slot, :, pl.ds(start, size)].transpose((1, 0)), scales)

    def _norm_factors(self, operands: Operands, tokens: pl.Slice, shared: Ref) -> Float32[Array, " tokens"]:
        inputs = operands.x.shape[1]
        row = plgpu.broadcasted_iota(jnp.int32, (ROWS, self.tiling.tokens), 0, layout=WGMMA)
        pieces = []
        for first in range(0, inputs // ROWS, ROWS):
            piece = plgpu.load(operands.squares.at[pl.ds(first, ROWS), tokens], layout=WGMMA, optimized=False)
            pieces.append(jnp.where(first + row < inputs // ROWS, piece, 0))
        total = sum_rows(
            functools.reduce(jnp.add, pieces), shared["row_sums"].at[lax.axis_index("warpgroup")]
        )
        return lax.rsqrt(total * (1 / inputs) + self.eps)

    def _store_gated(self, y: Sums, products: Ref, store: Callable[[Sums], None]) -> None:
        wg, gate = lax.axis_index("warpgroup"), self.gate
        assert gate
        pair, is_gate = lax.div(wg, 2), lax.rem(wg, 2) == 0
        block_barrier()  # The products take the place of the tokens.

        @pl.when(~is_gate)
        def _() -> None:
            products[pair] = y

        block_barrier()
        pl.when(is_gate)(lambda: store(gate(y) * plgpu.load(products.at[pair], layout=WGMMA)))
