"""GPUs that are only descriptions: enough to compile for, down to machine code."""

import jax
from jax.experimental import topologies

# Compute capability -> the shared memory of a block, in KB.
SHARED_MEMORY = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA sm_{capability}"
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared} shared_memory_per_core: {per_core}
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
}}
"""


def devices(capability=90, count=1):
    description = DESCRIPTION.format(
        capability=capability,
        major=capability // 10,
        minor=capability % 10,
        extension="feature_extension: ACCELERATED_FEATURES" if capability >= 100 else "",
        shared=SHARED_MEMORY[capability] * 1024,
        per_core=SHARED_MEMORY[capability] * 1024 + 1024,
    )
    name = f"sm_{capability}"
    return topologies.get_topology_desc(
        name, "cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


def compile_for(capability, function, *arguments):
    (device,) = devices(capability)
    sharding = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments)
    with jax.default_device(device):
        return jax.jit(function).lower(*shapes).compile()
