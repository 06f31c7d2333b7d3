"""The GPU attention kernel.

A block takes one KV head and one tile of queries. The rows of its products are the tile's tokens
times the query heads that share the KV head.

Warp roles: there is no producer warp. Every warpgroup prepares the queries of 64 rows and runs an online
softmax over them, and the first also fetches the pages that all of them read. A short tile, as in decode,
has one warpgroup and too few rows for its four warps. There the warps repeat the rows and divide the keys
among them, and the block merges what they found.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.attention.gpu import partials, results, warps
from pallas_kernels.attention.gpu.block import Block, Kernel, Operands, Work
from pallas_kernels.attention.gpu.registers import (
    FOUR_COLUMNS,
    WARPS,
    per_row,
    row_numbers,
    scatter_rows,
    warp_rows,
)
from pallas_kernels.attention.gpu.slots import clear_from, set_rows
from pallas_kernels.attention.gpu.softmax import Softmax
from pallas_kernels.attention.gpu.widening import WIDENED_UNIT, widen_matrix
from pallas_kernels.mosaic import WGMMA, Index, Ref
from pallas_kernels.mosaic.products import add_product, zeros
from pallas_kernels.mosaic.rings import Copy, CpAsyncRing, TmaRing
from pallas_kernels.mosaic.threads import warpgroup_barrier
from pallas_kernels.padding import round_up


def attend(kernel: Kernel, operands: Operands, outputs: list[Ref], **shared: Ref) -> None:
    tile = lax.axis_index("tile")
    work = Work(*(operands.work[tile, field] for field in range(len(Work._fields))))
    # What is known without reading `work` lets the first pages be looked up at the same time.
    if kernel.tiling.short:
        work = work._replace(sequence=tile)
    if kernel.scoring.window is None and operands.prefix is None:
        work = work._replace(start=jnp.int32(0))
    block = Block(kernel, work, operands, outputs, shared)
    planes = [block.look_up(step) for step in range(kernel.tiling.stages)]
    # Nothing here is negative. Testing it keeps the compiler from putting its loads after the branch.
    loaded = functools.reduce(jnp.bitwise_or, [*work, *(plane for step in planes for plane in step)])
    pl.when((work.queries > 0) & (loaded >= 0))(lambda: _attend(block, planes))


def _attend(block: Block, first_planes: list[list[Index]]) -> None:
    k, t, work, scoring = block.kernel, block.kernel.tiling, block.work, block.kernel.scoring
    stride = t.splits * t.keys
    steps = lax.div(lax.max(work.end - block.first_key(0), 0) + stride - 1, stride)
    _ring(block, steps, lambda step: [_pick(step, each) for each in zip(*first_planes, strict=True)]).fill()
    if t.clustered:
        own_rows = lax.div(work.queries * k.group + t.splits - 1 - lax.axis_index("split"), t.splits)
        partials.open_inbox(block.shared["received"], own_rows * t.splits, k.dim)
    prefix = results.read_prefix(block)
    with_sinks = _sinks(block)  # Early, so that their load overlaps the queries'.
    queries, finish_slot = _prepare(block)
    warp_split, row = block.warp_splits_and_rows()
    # Each row's position, counted from the first of its share of a slot's keys.
    positions = work.position + block.token_and_head(row)[0] - warp_split * (t.keys // t.warp_splits)

    unit, widens = WIDENED_UNIT if k.quantized else 1.0, k.wgmma and k.quantized

    def mask(products: Float32[Array, "64 keys"], start: Index) -> Float32[Array, "64 keys"]:
        columns, relative = products.shape[1], positions - start
        key = plgpu.broadcasted_iota(jnp.int32, products.shape, 1, layout=WGMMA)
        query = per_row(relative, columns)
        if scoring.mask is not None:  # Causality and a window go by distances, but a mask by positions.
            first_key = per_row(start + warp_split * (t.keys // t.warp_splits), columns)
            query, key = query + first_key, key + first_key
        return jnp.where(scoring.sees(query, key), products, -jnp.inf)

    def visit(step: Index, softmax: Softmax) -> Softmax:
        planes = block.look_up(step + t.stages)  # Early, so that `release` does not wait for them.
        ring = _ring(block, steps, lambda _: planes)
        slot, start = ring.wait(step), block.first_key(step)
        keys, values = ([ref.at[slot, half] for ref in block.slots] for half in range(2))
        finish_slot(keys, values, start)
        if widens:
            keys, values = _widen(keys, values, block.shared["widened"].at[lax.axis_index("warpgroup")])
            ring.release(step)
        products, add_values = _multiply(k, queries, keys, values)
        products = scoring.cap(products * unit)
        runs = (work.position, work.position + work.queries - 1), (start, start + t.keys - 1)
        products = scoring.masked_if_needed(products, lambda: mask(products, start), *runs)
        softmax = softmax.add(products, scoring.scale_log2, add_values)
        warpgroup_barrier()
        if not widens:
            ring.release(step)
        return softmax

    part, layout = lax.fori_loop(0, steps, visit, with_sinks or Softmax.empty(k.dim)).result(unit), WGMMA
    if k.quantized and not k.wgmma:
        part, layout = part._replace(mean=warps.in_order(part.mean)), FOUR_COLUMNS
    if t.short:
        results.merge_and_store(block, part, layout, prefix)
    else:
        results.store(block, part, row, layout)


def _sinks(block: Block) -> Softmax | None:
    """Of all the blocks and warps that divide a row's keys, only the first counts its sink."""
    if block.operands.sinks is None:
        return None
    warp_split, row = block.warp_splits_and_rows()
    softmax = Softmax.of_sinks(block.kernel.dim, block.operands.sinks, block.token_and_head(row)[1])
    return softmax.only_in(warp_split + lax.axis_index("split") == 0)


def _ring(block: Block, steps: Index, planes: Callable[[Index], list[Index]]) -> TmaRing | CpAsyncRing:
    k = block.kernel

    def fetch_piece(key: Index, plane: Index, slot: Index, offset: int, copy: Copy) -> None:
        within = pl.ds(lax.rem(key, k.page_size) if k.piece < k.page_size else 0, k.piece)
        for half in range(2):
            for source, target in zip(block.operands.pool, block.slots, strict=True):
                copy(source.at[plane + half, within], target.at[slot, half, pl.ds(offset, k.piece)])

    def fetch(step: Index, slot: Index, copy: Copy) -> None:
        def skip(source: Ref, target: Ref) -> None:
            if k.backend == "hopper":  # The barrier counts copies.
                plgpu.barrier_arrive(block.shared["ready"].at[slot])

        for offset, plane in zip(range(0, k.tiling.keys, k.piece), planes(step), strict=True):
            key = block.first_key(step) + offset
            piece = functools.partial(fetch_piece, key, plane, slot, offset)
            pl.when(offset == 0 or key < block.work.end)(functools.partial(piece, copy))
            pl.when(offset > 0 and key >= block.work.end)(functools.partial(piece, skip))

    if k.backend == "hopper":
        barriers = block.shared["ready"], block.shared["free"]
        return TmaRing(fetch, steps, k.tiling.stages, *barriers, read_once=k.tiling.short)
    return CpAsyncRing(fetch, steps, k.tiling.stages)


def _widen(keys: list[Ref], values: list[Ref], widened: Ref) -> tuple[list[Ref], list[Ref]]:
    for half, (entries, scales) in enumerate((keys, values)):
        widen_matrix(entries, scales, widened.at[half])
    plgpu.commit_smem()
    return [widened.at[0]], [widened.at[1]]


def _multiply(
    kernel: Kernel, queries: Ref, keys: list[Ref], values: list[Ref]
) -> tuple[Float32[Array, "64 keys"], Callable[[Array, Array], Array]]:
    """Queries times keys, and a function that adds weights times values to a total."""
    if not kernel.wgmma:
        return warps.times_keys(queries, keys), functools.partial(
            warps.add_values, values=values, rows=kernel.rows
        )
    products = add_product(zeros(kernel.tiling.keys), queries, keys[0].transpose((1, 0)), kernel.backend)
    return products, functools.partial(add_product, right=values[0], backend=kernel.backend)


def _prepare(block: Block) -> tuple[Ref, Callable[[list[Ref], list[Ref], Index], None]]:
    """The queries, and what must be done to a slot's keys and values once they arrive."""
    k, work, tokens, layout = block.kernel, block.work, block.operands.tokens, warp_rows(block.kernel.dim)
    row, queries = row_numbers(k.rows, layout), block.shared["queries"].at[lax.axis_index("warpgroup")]
    publish = plgpu.commit_smem if k.wgmma else warpgroup_barrier
    token, head = block.token_and_head(block.first_row() + row)
    prepared = tokens.queries(work.row + token, head)
    if k.writes:
        new = jnp.minimum(row_numbers(round_up(k.tiling.tokens, WARPS), layout), work.queries - 1)
        stored = tokens.keys_and_values(work.row + new, lax.axis_index("head"), k.kv_heads, k.quantized)
        last_split = lax.axis_index("split") == k.tiling.splits - 1
        tokens.store(block.operands.pool, stored, work.row + new, lax.axis_index("head"), last_split)
    # Not kept in registers: they are scarce, and ptxas 13 reuses them for the second wgmma's operand.
    reorder = warps.query_column if k.quantized and not k.wgmma else None
    scatter_rows(queries, row, prepared, layout, tiled=True, reorder=reorder)
    publish()

    def finish_slot(keys: list[Ref], values: list[Ref], start: Index) -> None:
        @pl.when(start + k.tiling.keys > (work.position if k.writes else work.end))
        def _() -> None:
            if k.writes:  # The copy may have come before the write.
                for half, arrays in zip((keys, values), stored, strict=True):
                    set_rows(half, work.position + new - start, arrays)
            clear_from(values, work.end - start)
            publish()

    return queries, finish_slot


def _pick(index: Index, values: tuple[Index, ...]) -> Index:
    return functools.reduce(
        lambda found, i: jnp.where(index == i, values[i], found), range(1, len(values)), values[0]
    )
