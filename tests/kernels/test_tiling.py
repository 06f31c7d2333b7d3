"""Every product has a tiling whose buffers fit a block of the GPU kernel."""

import itertools
import math
import operator
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from kernel_cases import Product

from pallas_kernels.matmul import pack
from pallas_kernels.padding import round_up

pytestmark = pytest.mark.cuda_compiler
Shape = jax.ShapeDtypeStruct
TOKENS = [*range(8, 257, 8), 384, 1100, 8192]
TILES_AND_DEPTHS = [(2, 1), (32, 16), (64, 32), (96, 32), (56, 148), (264, 231), (4096, 7)]


def allocated(buffer):
    """As Pallas counts bytes."""
    if hasattr(buffer, "num_barriers"):
        return 8 * math.prod(buffer.get_ref_aval().shape)
    return round_up(math.prod(buffer.shape) * np.dtype(buffer.dtype).itemsize, 1024)


@pytest.mark.parametrize("backend", ["hopper", "mma"])
@pytest.mark.parametrize(
    ("bits", "group", "encoding"),
    [(*each, "int") for each in [(4, 128), (4, 64), (4, 16), (8, 128), (8, 32), (16, 128)]]
    + [(4, 16, "nvfp4")],
)
def test_every_tiling_fits_shared_memory(bits, group, encoding, backend):
    from pallas_kernels.matmul.gpu.kernel import Kernel  # Mosaic GPU is not importable everywhere.
    from pallas_kernels.matmul.gpu.tiling import Problem, choose_tiling
    from pallas_kernels.mosaic import SHARED_MEMORY

    codes = Product(0, 128, (), bits, group, "float16", encoding=encoding).weight(
        np.random.default_rng(0), 64
    )
    packed = None if bits == 16 else jax.eval_shape(lambda codes: pack(codes, backend), codes)
    one_record = Problem.of(1, (packed or Shape((64, 128), "bfloat16"),), False)
    ways = [(tokens, False) for tokens in TOKENS] + [(tokens, True) for tokens in range(8, 65, 8)]
    for (tokens, chained), (tiles, depth), gated in itertools.product(ways, TILES_AND_DEPTHS, (False, True)):
        problem = one_record._replace(tokens=tokens, tiles=tiles, depth=depth, gated=gated, chained=chained)
        gate = jax.nn.silu if gated and backend == "hopper" else None
        buffers = Kernel(
            [0, tiles], packed, gate, None, backend, choose_tiling(problem, backend)
        ).shared_memory()
        assert sum(map(allocated, jax.tree.leaves(buffers))) <= SHARED_MEMORY[backend], problem


def test_each_candidate_gives_every_part_of_both_sides_to_one_warpgroup_and_every_run_too(monkeypatch):
    from pallas_kernels.matmul.gpu.roles import Role
    from pallas_kernels.matmul.gpu.tiling import Problem, _candidates

    def role(t, split, **place):
        plain = SimpleNamespace(
            axis_index=place.get, axis_size=lambda _: 4, div=operator.floordiv, rem=operator.mod
        )
        monkeypatch.setattr("pallas_kernels.matmul.gpu.roles.lax", plain)
        return Role.of(t, split)

    for tokens, gated in itertools.product((8, 16, 48, 64, 128), (False, True)):
        for t in _candidates(Problem(tokens, 384, 32, 4352, 128, gated)):
            roles = [role(t, warpgroup=w, split=s) for w in range(4) for s in range(t.split)]
            work = itertools.product(range(t.out_tiles), range(t.sides), range(t.parts))
            assert sorted((r.out_tile, r.side, r.part) for r in roles if r.works) == list(work), t
            runs = itertools.product(range(t.out_tiles), range(t.runs))
            assert sorted((r.out_tile, r.run) for r in roles if r.run < t.runs) == list(runs), t
