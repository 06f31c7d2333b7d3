"""What the Mosaic GPU kernels share.

A kernel is written once for two back ends. "hopper" copies with the tensor memory accelerator and
multiplies with wgmma. "mma" uses cp.async and mma.sync, which every GPU since Ampere has. Both hold
a matrix in registers in the same layout.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic.gpu import fragmented_array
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
READ_ONLY = plgpu.RefType()  # For a reference that inline code only reads.

# Mosaic starts ptxas at each conversion of a narrow type, only to ask its version: half of all lowering.
if fragmented_array.mgpu_lib is not None:  # None without a CUDA plugin.
    _plugin = fragmented_array.mgpu_lib._mosaic_gpu_ext
    _plugin._get_ptxas_isa_version = functools.cache(_plugin._get_ptxas_isa_version)


def launcher(
    kernel: Callable[..., None],
    name: str,
    grid: dict[str, int],
    clustered: bool,
    warpgroups: int,
    shared_memory: dict[str, Ref],
    out_type: Any,
) -> Callable[..., Any]:
    """A kernel that places its own barriers. With `clustered`, the grid's last axis is a cluster."""
    if not clustered:  # CUDA allows more than 65,535 blocks only along the last axis.
        grid = dict(sorted(grid.items(), key=lambda axis: axis[1] > 65535))
    names, sizes, split = tuple(grid), tuple(grid.values()), len(grid) - clustered
    launch = plgpu.kernel(
        kernel,
        out_type=out_type,
        scratch_types=shared_memory,
        grid=sizes[:split],
        grid_names=names[:split],
        cluster=sizes[split:],
        cluster_names=names[split:],
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
            approx_math=True,
        ),
    )

    def in_32_bits(*operands: Any) -> Any:
        """Also in a program that has turned on `jax_enable_x64`."""
        operands = jax.tree.map(lambda x: x.astype(np.int32) if x.dtype == np.int64 else x, operands)
        with jax.enable_x64(False):
            return launch(*operands)

    return in_32_bits


def tiles_of(dtype: DTypeLike, width: int) -> tuple[Any, ...]:
    """The tiling and swizzle of a matrix in shared memory."""
    columns = {1: min(width, 128), 2: 64, 4: 8}[np.dtype(dtype).itemsize]
    swizzle = columns * np.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, columns)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]


def tiled(dtype: DTypeLike, *shape: int) -> Ref:
    return plgpu.SMEM(shape, dtype, transforms=tiles_of(dtype, shape[-1]))
