"""The order in which each back end reads a quantised weight. Nothing here imports Pallas."""

from pallas_kernels.backend import GPU_BACKENDS, Backend
from pallas_kernels.matmul.layouts import affine, gpu, tpu, xla
from pallas_kernels.matmul.weight import Codes, PackedWeight


def pack(codes: Codes, backend: Backend) -> PackedWeight:
    """Lays a quantised matrix out for the back end that will multiply it."""
    if codes.bits not in (4, 8):
        raise ValueError(f"weights must have 4 or 8 bits, not {codes.bits}")
    group = affine.stored_group(codes.group_size, codes.values.shape[1])
    if backend in GPU_BACKENDS and group >= affine.SMALLEST_GROUP:
        return gpu.pack(codes)
    if backend == "tpu" and group >= affine.SMALLEST_GROUP:
        return tpu.pack(codes)
    return xla.pack(codes)


def unpack(weight: PackedWeight) -> Codes:
    """The inverse of packing, for any layout."""
    return {"hopper": gpu, "tpu": tpu, "xla": xla}[weight.layout].unpack(weight)
