"""The matmul in Pallas Mosaic GPU: padding the operands, and launching `kernel`."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.matmul.epilogue import Activation, finish
from pallas_kernels.matmul.gpu.kernel import Kernel, Operands
from pallas_kernels.matmul.gpu.tiling import MOST_TOKENS_TO_PREFETCH, Problem, choose_tiling
from pallas_kernels.matmul.layouts.affine import DEPTH
from pallas_kernels.matmul.layouts.gpu import ROWS, split_outputs
from pallas_kernels.matmul.norm import Normed, PartialNorm
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.mosaic import launcher
from pallas_kernels.padding import cdiv, pad_to, round_up


@functools.partial(jax.jit, static_argnames=("gate", "out_dtype", "backend"))
def matmul(
    x: BFloat16[Array, "tokens inputs"] | Normed,
    weights: tuple[Weight, ...],
    residual: Float[Array, "tokens outputs"] | None,
    scale: Float32[Array, " outputs"] | None,
    upcoming: tuple[Weight, ...],
    gate: Activation | None,
    out_dtype: DTypeLike,
    backend: Backend,
) -> tuple[tuple[Float[Array, "tokens _"], ...], PartialNorm | None]:
    """The products; and with the `scale` of a norm that follows the only one, its PartialNorm."""
    (tokens, inputs), eps = x.shape, x.eps if isinstance(x, Normed) else None
    t = choose_tiling(Problem.of(tokens, weights, gate is not None), backend)
    kernel = Kernel.of(weights, gate if backend == "hopper" else None, eps, backend, t)
    grid = {"tokens": cdiv(tokens, t.tokens), "tiles": blocks_of(kernel), "split": t.split}
    padded_tokens = grid["tokens"] * t.tokens

    def launch(operands: Operands, outputs: list[jax.ShapeDtypeStruct]) -> list[Array]:
        name = f"matmul_{kernel.packed.name}" if kernel.packed else "matmul_bf16"
        run = launcher(kernel, name, grid, kernel.clustered, t.warpgroups, kernel.shared_memory(), [outputs])
        return run(operands)[0]

    if backend == "mma":
        assert not isinstance(x, Normed)
        (parts,) = launch(
            Operands(pad_to(x, padded_tokens, round_up(inputs, DEPTH)), streamed(weights)),
            [jax.ShapeDtypeStruct((t.split, padded_tokens, kernel.first_tiles[-1] * ROWS), jnp.float32)],
        )
        # Added one by one, so that XLA fuses the sum into what follows.
        products = split_outputs(functools.reduce(jnp.add, parts)[:tokens], weights)
        return tuple(y.astype(out_dtype) for y in finish(products, residual, gate)), None

    outputs = output_shapes(kernel.out_tiles, padded_tokens, out_dtype, scale is not None)
    padded, squares = first_operands(x)
    operands = Operands(
        padded,
        streamed(weights),
        squares,
        None if residual is None else pad_to(residual, *outputs[0].shape[1:]),
        None if scale is None else scale.astype(jnp.float32),
        streamed(upcoming) if tokens <= MOST_TOKENS_TO_PREFETCH else [],
    )
    out, *partial_norm = launch(operands, outputs)
    products = split_outputs(out[0, :tokens], weights[:1] if gate else weights)
    return products, PartialNorm(*partial_norm) if partial_norm else None


def first_operands(x: Array | Normed) -> tuple[Array, Array | None]:
    """On Hopper: the tokens, and their squares if they come with a PartialNorm."""
    if isinstance(x, Normed):
        assert x.partial_norm
        return x.partial_norm
    return pad_to(x, round_up(len(x), 8), round_up(x.shape[1], 64)), None  # Copies read zeros beyond the end.


def blocks_of(kernel: Kernel) -> int:
    """Along the outputs."""
    return cdiv(kernel.out_tiles, kernel.tiling.out_tiles)


def output_shapes(tiles: int, tokens: int, dtype: DTypeLike, normalizes: bool) -> list[jax.ShapeDtypeStruct]:
    """On Hopper: the result, and with a norm its `PartialNorm`."""
    result = jax.ShapeDtypeStruct((1, tokens, tiles * ROWS), dtype)
    scaled = jax.ShapeDtypeStruct(result.shape[1:], jnp.bfloat16)
    squares = jax.ShapeDtypeStruct((round_up(tiles, ROWS), tokens), jnp.float32)
    return [result, scaled, squares] if normalizes else [result]


def streamed(weights: tuple[Weight, ...]) -> list[Array]:
    return [w.arrays[0].reshape(len(w.arrays[0]), -1) if isinstance(w, PackedWeight) else w for w in weights]
