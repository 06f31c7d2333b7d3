"""One block of the GPU matmul kernel.

It computes the transpose, `weight @ x.T`: weights are the tensor cores' wide operand and tokens
their narrow one, so eight tokens fill an instruction. Quantised weights are unpacked in registers.

The inputs (the K dimension) are split into parts, among blocks and among a block's warpgroups.

Warp roles: there is no producer warp. Each warpgroup fetches the weights of one part and one tile of outputs
into its own slots of shared memory, unpacks them and multiplies. A block's warpgroups with the same part form
a split-K group, whose first also fetches the tokens for all. On Hopper, the warpgroups that work on one tile
of the result, its gate's too, then divide the tokens among them. Each adds up the parts of its own tokens in
a fixed order, and runs the epilogue: adapters, norm, gate, bias and residual. Other chips leave both to XLA.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.matmul.adapter import Adapter
from pallas_kernels.matmul.epilogue import Activation
from pallas_kernels.matmul.gpu.adapters import CHUNK, Expand, add_expanded
from pallas_kernels.matmul.gpu.norms import inverse_rms, store_partial_norm
from pallas_kernels.matmul.gpu.pieces import finished, pieces
from pallas_kernels.matmul.gpu.registers import (
    load_rows,
    load_transposed,
    store_sums,
    store_transposed,
)
from pallas_kernels.matmul.gpu.roles import BlockIndex, Role
from pallas_kernels.matmul.gpu.tiling import Tiling
from pallas_kernels.matmul.layouts.affine import DEPTH
from pallas_kernels.matmul.layouts.gpu import ROWS, first_tiles
from pallas_kernels.matmul.norm import MOST_TOKENS, SCRATCH
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.mosaic import WGMMA, Index, Ref, barriers, tiled
from pallas_kernels.mosaic.mailbox import Mailbox
from pallas_kernels.mosaic.prefetch import prefetch
from pallas_kernels.mosaic.products import Factors, across, sum_products
from pallas_kernels.mosaic.rings import Copy, CpAsyncRing, TmaRing
from pallas_kernels.mosaic.stream import StreamRing
from pallas_kernels.mosaic.threads import warpgroup_barrier
from pallas_kernels.padding import cdiv

Ring = TmaRing | StreamRing | CpAsyncRing
Sums = Float32[Array, "ROWS tokens"]


class Operands(NamedTuple):
    x: Ref
    weights: list[Ref]  # A quantised one has a row of records for each tile.
    squares: Ref = None  # With them, `x` is a PartialNorm's `scaled`.
    residual: Ref = None
    scale: Ref = None  # Of a norm that follows. Its `PartialNorm` comes after the first output.
    upcoming: Sequence[Ref] = ()
    biases: Sequence[Ref] = ()  # Of whole tiles, for each of several weights that are not a gate.
    adapters: Sequence[Adapter | None] = ()  # For each weight. It reads only their `b`, of whole tiles.
    shrunk: Ref = None  # The products of `x` with their `a`.
    adapter_stacks: Sequence[Ref] = ()  # Or else for each weight None, or the `b` of a stack.
    multipliers: Ref = None  # One for each value of the result.


@dataclasses.dataclass(frozen=True)
class Kernel:
    first_tiles: list[int]  # Of each weight; then the number of tiles.
    packed: PackedWeight | None  # What the weights are like, unless they are float.
    gate: Activation | None
    eps: float | None  # Of the norm before.
    backend: Backend
    tiling: Tiling

    @staticmethod
    def of(
        weights: tuple[Weight, ...],
        gate: Activation | None,
        eps: float | None,
        backend: Backend,
        tiling: Tiling,
    ) -> "Kernel":
        packed = weights[0] if isinstance(weights[0], PackedWeight) else None
        return Kernel(first_tiles(weights), packed, gate, eps, backend, tiling)

    @property
    def out_tiles(self) -> int:
        return self.first_tiles[-1] // self.tiling.sides

    @property
    def record(self) -> int:
        """Its length along a weight's second axis."""
        return self.packed.arrays[0].shape[2] if self.packed else DEPTH

    @property
    def exchanges(self) -> bool:
        return self.backend == "hopper" and self.tiling.senders > 1

    @property
    def clustered(self) -> bool:
        return self.exchanges and self.tiling.split > 1

    def shared_memory(self) -> dict[str, Ref]:
        t = self.tiling
        w_slots, x_slots = t.warpgroups * t.stages, t.split_k_groups * t.stages
        boxes = Mailbox.shared_memory(*t.mailbox)
        slots = {
            "tokens_then_boxes": plgpu.RefUnion(
                tiled(jnp.bfloat16, x_slots, t.tokens, t.records * DEPTH),
                [boxes] if self.exchanges and t.aliases_slots else [],
            ),
            "weights": plgpu.SMEM((w_slots, t.records * self.record), jnp.int32)
            if self.packed
            else tiled(jnp.bfloat16, w_slots, ROWS, t.records * self.record),
        }
        if self.backend == "mma":
            return slots
        return slots | {
            "boxes": [boxes] if self.exchanges and not t.aliases_slots else [],
            "delivered": barriers.shared_memory() if self.clustered else None,
            "w_ready": barriers.shared_memory(w_slots)
            if self.packed
            else plgpu.Barrier(num_barriers=w_slots),
            "x_ready": plgpu.Barrier(num_barriers=x_slots),
            "x_free": plgpu.Barrier(num_arrivals=t.tiles, num_barriers=x_slots) if t.tiles > 1 else None,
            "row_sums": plgpu.SMEM((t.warpgroups, SCRATCH if t.tokens <= MOST_TOKENS else 4), jnp.float32),
        }

    def __call__(self, operands: Operands, outputs: list[Ref], **shared: Ref) -> None:
        peers = "tiles", "split"
        tokens, tiles, split, rank = map(lax.axis_index, ("tokens", *peers, peers))
        self.run(BlockIndex(tokens, tiles, split, rank, lax.axis_size(peers)), shared, operands, outputs)

    def run(
        self,
        block: BlockIndex,
        shared: Ref,
        operands: Operands,
        outputs: list[Ref],
        await_inputs: Callable[[], None] = lambda: None,
        await_shrunk: Callable[[], None] = lambda: None,
    ) -> None:
        """It reads nothing but its weights before `await_inputs`."""
        t, role, paired = self.tiling, Role.of(self.tiling, block.split), self.packed is not None
        side_tiles = self.out_tiles
        # Spare warpgroups of the last block repeat the last tile.
        tile = lax.min(block.tiles * t.out_tiles + role.out_tile, side_tiles - 1)
        tokens, rows = pl.ds(block.tokens * t.tokens, t.tokens), pl.ds(tile * ROWS, ROWS)

        own_tile = tile + role.side * side_tiles
        rings, steps = self._rings(operands, own_tile, role, tokens, shared)
        pl.when(role.works)(rings[0].fill)
        for stack, own, _ in self._stacks(operands, own_tile):
            pl.when(own & (role.part == 0))(functools.partial(prefetch, [stack], 0, 1))
        await_inputs()
        for ring in rings[1:]:
            ring.fill()
        if self.exchanges:
            (boxes,) = shared["boxes"] or shared["tokens_then_boxes"][1]
            mailbox = Mailbox(boxes, shared["delivered"], t.split, t.aliases_slots)
            mailbox.open()
            tokens = pl.ds(tokens.start + lax.min(role.run, t.runs - 1) * mailbox.columns, mailbox.columns)

        # These loads are issued early, where registers allow, so that the products hide their latency.
        def load_residual() -> Sums:
            return load_transposed(operands.residual.at[tokens, rows], paired)

        early = load_residual() if operands.residual is not None and tokens.size <= 32 else None
        scale = None if operands.scale is None else load_rows(operands.scale.at[rows], paired)
        bias = self._load_bias(operands.biases, tile) if operands.biases else None
        scratch: Ref = shared["row_sums"].at[lax.axis_index("warpgroup")] if "row_sums" in shared else None
        if operands.squares is not None:
            pl.when(role.works)(lambda: self._store_inverse_rms(operands, tokens, scratch))

        def release(step: Index) -> None:
            warpgroup_barrier()
            for ring in rings:
                ring.release(step)

        multiply = functools.partial(self._factors, rings, shared)
        (y,) = sum_products(
            steps, multiply, release, t.tokens, self.backend, overlap=t.overlap, scaled=t.scales_sums
        )
        y = finished(y, self.packed)
        expands = list(self._expands(operands.adapters, tile))  # First, or they queue behind the prefetch.
        worker = lax.axis_index("warpgroup") * block.peers + block.rank
        if t.prefetched:
            prefetch(operands.upcoming, worker, lax.axis_size("warpgroup") * block.peers, t.prefetched)
        if expands:
            await_shrunk()
            expands = [each.with_parts(operands.shrunk.at[i], tokens) for i, each in enumerate(expands)]
        if operands.adapter_stacks:
            await_shrunk()
            y = self._add_stacks(y, operands, own_tile, role.part)

        def epilogue(sides: list[Sums]) -> None:
            for each in expands:
                sides[each.side] += each.product()
            if operands.squares is not None:
                factors = plgpu.load(scratch.at[: tokens.size], layout=WGMMA.reduce(0), optimized=False)
                sides = [y * across(factors, y, 1) for y in sides]
            y = self.gate(sides[0]) * sides[1] if self.gate else sides[0]
            if operands.multipliers is not None:
                y *= load_transposed(operands.multipliers.at[tokens, rows], paired)
            if bias is not None:
                y += across(bias, y, 0)
            if operands.residual is not None:
                y += load_residual() if early is None else early
            store_transposed(y, outputs[0].at[0 if self.exchanges else role.part, tokens, rows], paired)
            if scale is not None:
                store_partial_norm(y, scale, outputs[1:], tile, tokens, paired, scratch)

        def reduce_own_run() -> None:
            mailbox.wait()
            parts = [mailbox.read(role.box, role.out_tile, sender) for sender in range(t.senders)]
            epilogue([functools.reduce(jnp.add, parts[side :: t.sides]) for side in range(t.sides)])

        if self.exchanges:
            if not self.clustered and (all_steps := self._all_steps(operands)) % t.parts:
                # racecheck sees a race across a block's barrier if the reader passed fewer of its own.
                pl.loop(steps, cdiv(all_steps, t.parts))(lambda _: warpgroup_barrier())
            mailbox.send(role.out_tile, role.part * t.sides + role.side, y, role.works)
            pl.when(role.run < t.runs)(reduce_own_run)
        else:
            pl.when(role.works)(lambda: epilogue([y]))

    def _all_steps(self, operands: Operands) -> int:
        return cdiv(operands.x.shape[1], DEPTH) // self.tiling.records

    def _rings(
        self, operands: Operands, tile: Index, role: Role, tokens: pl.Slice, shared: Ref
    ) -> tuple[list[Ring], Index]:
        """The weights' ring and the tokens', or one for both; and the steps of this part."""
        t, wg, part = self.tiling, lax.axis_index("warpgroup"), role.part
        all_steps = self._all_steps(operands)
        part_steps = cdiv(all_steps, t.parts)
        steps = jnp.clip(all_steps - part * part_steps, 0, part_steps * role.works)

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
            copy(operands.x.at[tokens, span(step, DEPTH)], shared["tokens_then_boxes"][0].at[slot])

        def fetch_both(step: Index, slot: Index, copy: Copy) -> None:
            fetch_w(step, slot, copy)
            fetch_x(step, slot, copy)

        if self.backend == "mma":
            return [CpAsyncRing(fetch_both, steps, t.stages)], steps
        x_slot = lax.div(wg, t.tiles) * t.stages
        # For floats, unrolling is slow to lower and gains only in the shortest steps.
        unrolled = self.packed is not None or t.tokens <= 16
        tma_ring = functools.partial(TmaRing, steps=steps, stages=t.stages, unrolled=unrolled)
        x_ring = tma_ring(
            fetch_x, ready=shared["x_ready"], free=shared["x_free"], first_slot=x_slot, readers=t.tiles
        )
        if not self.packed:
            return [
                tma_ring(fetch_w, ready=shared["w_ready"], first_slot=wg * t.stages, read_once=True),
                x_ring,
            ], steps
        which = functools.reduce(jnp.add, [jnp.int32(tile >= first) for first in self.first_tiles[1:]])
        first = functools.reduce(jnp.maximum, [jnp.where(tile >= each, each, 0) for each in self.first_tiles])
        start = (tile - first) * operands.weights[0].shape[1] + span(0, self.record).start
        slots = shared["weights"], shared["w_ready"], wg * t.stages
        words = t.records * self.record
        w_ring = StreamRing(
            operands.weights, lambda step: [(which, start + step * words)], steps, t.stages, *slots
        )
        return [w_ring, x_ring], steps

    def _factors(self, rings: list[Ring], shared: Ref, step: Index) -> Iterator[Factors]:
        t, w_smem, x_smem = self.tiling, shared["weights"], shared["tokens_then_boxes"][0]
        w_slot = x_slot = rings[0].wait(step)
        depth = t.records * DEPTH
        for inputs, w, scales in pieces(w_smem, w_slot, depth, depth // 2, self.packed, t.scales_sums):
            if inputs.start == 0 and len(rings) > 1:
                x_slot = rings[1].wait(step)
            yield Factors(w, x_smem.at[x_slot, :, inputs].transpose((1, 0)), scales)

    def _load_bias(self, biases: Sequence[Ref], tile: Index) -> Float32[Array, " ROWS"]:
        chosen = None
        for bias, (first, end) in zip(biases, itertools.pairwise(self.first_tiles), strict=True):
            rows = pl.ds((jnp.clip(tile, first, end - 1) - first) * ROWS, ROWS)
            values = load_rows(bias.at[rows], self.packed is not None)
            chosen = values if chosen is None else jnp.where(tile >= first, values, chosen)
        assert chosen is not None
        return chosen

    def _store_inverse_rms(self, operands: Operands, tokens: pl.Slice, scratch: Ref) -> None:
        """In `scratch`, since the products need the registers."""
        assert self.eps is not None
        factors = inverse_rms(operands.squares.at[:, tokens], operands.x.shape[1], self.eps, scratch)
        store_sums(factors, scratch.at[: tokens.size])
        warpgroup_barrier()

    def _stacks(self, operands: Operands, tile: Index) -> Iterator[tuple[Ref, Any, int]]:
        """A tile of each, whether it is this one, and the first of its columns in `shrunk`."""
        column = 0
        for stack, (first, end) in zip(
            operands.adapter_stacks, itertools.pairwise(self.first_tiles), strict=False
        ):
            if stack is not None:
                rows = pl.ds((jnp.clip(tile, first, end - 1) - first) * ROWS, ROWS)
                yield stack.at[rows], (tile >= first) & (tile < end), column
                column += stack.shape[1]

    def _add_stacks(self, y: Sums, operands: Operands, tile: Index, part: Index) -> Sums:
        """The ranks are like more inputs, and the parts take their chunks in turn."""
        parts, paired = self.tiling.parts, self.packed is not None
        for stack, own, column in self._stacks(operands, tile):
            add = functools.partial(
                add_expanded, stack, operands.shrunk.at[:, pl.ds(column, stack.shape[1])], paired
            )
            turns = lax.div(jnp.where(own, stack.shape[1] // CHUNK - part + parts - 1, 0), parts)
            y = lax.fori_loop(0, turns, lambda turn, y, add=add: add(turn * parts + part, y), y)
        return y

    def _expands(self, adapters: Sequence[Adapter | None], tile: Index) -> Iterator[Expand]:
        for number, adapter in enumerate(adapters):
            if adapter:
                side, own = (number, tile) if self.gate else (0, tile - self.first_tiles[number])
                yield from Expand.of(side, adapter.scale, adapter.b, own, self.packed is not None)
