"""What the Mosaic GPU kernels share.

A kernel is written once for two back ends. "hopper" copies with the tensor memory accelerator and
multiplies with wgmma. "mma" uses cp.async and mma.sync, which every GPU since Ampere has. Both hold
a matrix in registers in the same layout.
"""

from typing import Any

import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Int32

Ref = Any  # Pallas has no one type for references, barriers and their slices.
Index = Int32[Array, ""] | int

MULTIPROCESSORS = 132  # An H100 SXM's. Tilings aim to fill them; nothing breaks with another number.
SHARED_MEMORY = {"hopper": 227 * 1024, "mma": 99 * 1024}  # A block's, on the back end's smallest chip.
WGMMA_ROWS = 64

WGMMA = plgpu.Layout.WGMMA
PER_ROW = WGMMA.reduce(1)
MANUAL_BARRIERS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    approx_math=True,
)


def tiles_of(dtype: DTypeLike) -> tuple[Any, ...]:
    """The tiling and swizzle of a matrix in shared memory."""
    columns = 8 if np.dtype(dtype).itemsize == 4 else 64
    swizzle = columns * np.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]


def tiled(dtype: DTypeLike, *shape: int) -> Ref:
    return plgpu.SMEM(shape, dtype, transforms=tiles_of(dtype))
