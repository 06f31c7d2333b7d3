"""The order in which each back end reads a quantised weight. Nothing here imports Pallas."""

import jax

from pallas_kernels.backend import GPU_BACKENDS, Backend
from pallas_kernels.matmul.layouts import affine, gpu, tpu, xla
from pallas_kernels.matmul.weight import Codes, PackedWeight


def pack(codes: Codes, backend: Backend) -> PackedWeight:
    """Lays a quantised matrix out for the back end that will multiply it."""
    if codes.bits not in (4, 8):
        raise ValueError(f"weights must have 4 or 8 bits, not {codes.bits}")
    if (codes.zeros is None) == (codes.encoding == "int"):
        raise ValueError("integers must have zero points, and floats must not")
    if (codes.row_scales is None) == (codes.encoding == "nvfp4"):
        raise ValueError("NVFP4 must have row_scales, and other encodings must not")
    if codes.values.ndim > 2:
        return jax.vmap(lambda one: pack(one, backend))(codes)
    group = affine.stored_group(codes.group_size, codes.values.shape[1])
    if backend in GPU_BACKENDS and group >= affine.SMALLEST_GROUP:
        return gpu.pack(codes)
    if backend == "tpu" and group >= affine.SMALLEST_GROUP:
        return tpu.pack(codes)
    return xla.pack(codes)


def unpack(weight: PackedWeight) -> Codes:
    """The inverse of packing, for any layout."""
    if weight.arrays[0].ndim > (4 if weight.layout == "xla" else 3):
        return jax.vmap(unpack)(weight)
    return {"hopper": gpu, "tpu": tpu, "xla": xla}[weight.layout].unpack(weight)
