"""The matmul in Pallas Mosaic GPU: padding the operands, and launching `kernel`."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.matmul.kernel import Kernel, Operands
from pallas_kernels.matmul.norm import Halfway, Normed
from pallas_kernels.matmul.records import DEPTH, ROWS, first_tiles, split_outputs
from pallas_kernels.matmul.reference import Activation, finish
from pallas_kernels.matmul.tiling import MOST_TOKENS_TO_PREFETCH, Problem, choose_tiling
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.mosaic import launcher
from pallas_kernels.padding import pad_to, round_up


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
) -> tuple[tuple[Float[Array, "tokens _"], ...], Halfway | None]:
    """The products; and with the `scale` of a norm that follows the only one, that norm's first half."""
    squares = eps = None
    if isinstance(x, Normed):
        assert x.halfway
        eps, (x, squares) = x.eps, x.halfway
    (tokens, inputs), tiles = x.shape, first_tiles(weights)
    t = choose_tiling(Problem.of(tokens, weights, gate is not None), backend)
    packed = weights[0] if isinstance(weights[0], PackedWeight) else None
    grid = {
        "tokens": pl.cdiv(tokens, t.tokens),
        "tiles": pl.cdiv(tiles[-1] // t.sides, t.out_tiles),
        "split": t.split,
    }
    padded_tokens, columns = grid["tokens"] * t.tokens, tiles[-1] * ROWS

    def launch(kernel: Kernel, operands: Operands, *outputs: jax.ShapeDtypeStruct) -> list[Array]:
        name = f"matmul_int{packed.bits}" if packed else "matmul_bf16"
        run = launcher(
            kernel, name, grid, kernel.clustered, t.warpgroups, kernel.shared_memory(), [list(outputs)]
        )
        return run(operands)[0]

    if backend == "mma":
        (parts,) = launch(
            Kernel(tiles, packed, None, None, backend, t),
            Operands(pad_to(x, padded_tokens, round_up(inputs, DEPTH)), _arrays(weights)),
            jax.ShapeDtypeStruct((t.split, padded_tokens, columns), jnp.float32),
        )
        # Added one by one, so that XLA fuses the sum into what follows.
        products = split_outputs(functools.reduce(jnp.add, parts)[:tokens], weights)
        return tuple(y.astype(out_dtype) for y in finish(products, residual, gate)), None

    shape = padded_tokens, columns // 2 if gate else columns
    outputs = [jax.ShapeDtypeStruct((1, *shape), out_dtype)]
    if scale is not None:
        outputs.append(jax.ShapeDtypeStruct(shape, jnp.bfloat16))
        outputs.append(jax.ShapeDtypeStruct((round_up(tiles[-1], ROWS), tokens), jnp.float32))
    operands = Operands(
        pad_to(x, round_up(tokens, 8), round_up(inputs, 64)),  # Hopper's copies read zeros beyond the end.
        _arrays(weights),
        squares,
        None if residual is None else pad_to(residual, *shape),
        None if scale is None else scale.astype(jnp.float32),
        _arrays(upcoming) if tokens <= MOST_TOKENS_TO_PREFETCH else [],
    )
    out, *halfway = launch(Kernel(tiles, packed, gate, eps, backend, t), operands, *outputs)
    products = split_outputs(out[0, :tokens], weights[:1] if gate else weights)
    return products, Halfway(*halfway) if halfway else None


def _arrays(weights: tuple[Weight, ...]) -> list[Array]:
    return [w.arrays[0].reshape(len(w.arrays[0]), -1) if isinstance(w, PackedWeight) else w for w in weights]
