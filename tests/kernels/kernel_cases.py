"""Shapes that every back end must get right, and random inputs of those shapes."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import RaggedBatch, Scoring, empty_pages
from pallas_kernels.matmul import Codes
from pallas_kernels.matmul.adapter import Adapter
from pallas_kernels.matmul.links import Link

BACKENDS = [
    "xla",
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "mma")),
    pytest.param("tpu", marks=pytest.mark.tpu),
]


@dataclasses.dataclass
class Product:
    tokens: int
    inputs: int
    outputs: tuple[int, ...]
    bits: int = 4  # 16 is a float weight.
    group: int = 128
    scale_dtype: str = "bfloat16"
    gate: str | None = None
    residual: bool = False
    out_dtype: str = "bfloat16"
    encoding: str = "int"

    def weight(self, rng, outputs):
        if self.bits == 16:
            return rng.normal(0, self.inputs**-0.5, (outputs, self.inputs)).astype(jnp.bfloat16)
        groups, levels = (outputs, -(-self.inputs // self.group)), 2**self.bits
        if self.encoding != "int":
            return self._floats(rng, rng.integers(0, levels, (outputs, self.inputs), np.uint8), groups)
        return Codes(
            rng.integers(0, levels, (outputs, self.inputs), np.uint8),
            (rng.uniform(-3, 3, groups) / levels / self.inputs**0.5).astype(jnp.dtype(self.scale_dtype)),
            rng.integers(0, levels, groups, np.uint8),
            self.bits,
            self.group,
        )

    def _floats(self, rng, values, groups):
        row_scales = None
        if self.encoding == "mxfp4":
            scales = (2.0 ** (rng.integers(-4, 0, groups) - self.inputs.bit_length() // 2)).astype(
                jnp.bfloat16
            )
        elif self.encoding == "fp8":
            values[values & 0x7F == 0x7F] = 0  # NaN.
            scales = (rng.uniform(0.5, 2, groups) / 128 / self.inputs**0.5).astype(
                jnp.dtype(self.scale_dtype)
            )
        else:
            scales = rng.integers(0, 0x7F, groups, np.uint8).view(jnp.float8_e4m3fn)
            row_scales = (rng.uniform(0.5, 2, (len(values), 1)) / 400 / self.inputs**0.5).astype(np.float32)
        return Codes(values, scales, None, self.bits, self.group, self.encoding, row_scales)

    def arguments(self):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(self.tokens, self.inputs)).astype(jnp.bfloat16)
        residual = rng.normal(size=(self.tokens, self.outputs[0])).astype(jnp.dtype(self.out_dtype))
        return x, [self.weight(rng, outputs) for outputs in self.outputs], residual if self.residual else None

    @property
    def options(self):
        return {"gate": self.gate and getattr(jax.nn, self.gate), "out_dtype": jnp.dtype(self.out_dtype)}


PRODUCTS = {
    "one token, three weights": Product(1, 4096, (512, 128, 128)),
    "inputs and outputs that fill no tile": Product(3, 200, (72, 8, 100), group=32),
    "a short last group": Product(9, 576, (576, 192), scale_dtype="float16"),
    "four split-K groups with unequal steps": Product(32, 3200, (4608,)),
    "an odd number of records": Product(16, 29568, (128,), group=64, scale_dtype="float16", residual=True),
    "one record": Product(8, 64, (64,), group=64),
    "per channel": Product(24, 1000, (320,), group=1000, scale_dtype="float32"),
    "groups of 16": Product(40, 384, (192,), group=16),
    "groups of 256": Product(64, 1024, (9000,), group=256),
    "groups too small for the kernel": Product(5, 96, (64,), group=8),
    "gated decode": Product(2, 1024, (9024, 9024), gate="silu"),
    "gated, few outputs": Product(17, 2048, (200, 200), gate="gelu", scale_dtype="float16"),
    "gated chunk": Product(100, 896, (4864, 4864), gate="silu"),
    "gated prefill": Product(1100, 640, (1216, 1216), gate="silu", group=32),
    "gated, three tiles a block": Product(48, 4096, (12224, 12224), gate="silu"),
    "gated, a cluster that borrows": Product(128, 4096, (8512, 8512), gate="silu"),
    "a cluster that borrows": Product(96, 8192, (4096,), residual=True),
    "a chunk": Product(128, 2048, (1024, 64)),
    "a long chunk": Product(250, 1536, (576,), out_dtype="float32", residual=True),
    "prefill": Product(2051, 1152, (1088, 192), scale_dtype="float16"),
    "prefill with a residual": Product(777, 384, (200,), residual=True),
    "split-K groups in one block": Product(16, 4096, (4096, 1024, 1024)),
    "split-K groups in a cluster": Product(30, 4224, (3584,), residual=True, scale_dtype="float16"),
    "two split-K groups": Product(60, 2048, (4096,), residual=True),
    "a tiling that just misses shared memory": Product(88, 2048, (2048,)),
    "float with a residual": Product(7, 1536, (576,), bits=16, residual=True),
    "int8": Product(4, 1280, (192,), bits=8, scale_dtype="float16"),
    "int8 per channel, gated": Product(300, 576, (136, 136), bits=8, group=576, gate="silu"),
    "mxfp4": Product(2, 2880, (200, 64), group=32, encoding="mxfp4"),
    "mxfp4, gated prefill": Product(140, 704, (320, 320), group=32, encoding="mxfp4", gate="silu"),
    "fp8 by blocks": Product(2, 1344, (200, 64), bits=8, scale_dtype="float32", encoding="fp8"),
    "fp8 per channel, gated prefill": Product(140, 576, (320, 320), 8, 576, gate="silu", encoding="fp8"),
    "nvfp4": Product(2, 1344, (200, 64), group=16, encoding="nvfp4"),
    "nvfp4, gated prefill": Product(140, 704, (320, 320), group=16, encoding="nvfp4", gate="silu"),
    "float head": Product(1, 576, (49152 // 4 + 8,), bits=16, out_dtype="float32"),
    "float, three weights": Product(20, 2048, (256, 72, 72), bits=16),
    "float, gated": Product(64, 1024, (1536, 1536), bits=16, gate="silu"),
    "small floats, many tokens": Product(200, 1024, (1536, 1536), bits=16, gate="silu"),
    "a small float, many tokens": Product(256, 2048, (1024,), bits=16, residual=True),
    "float that fills no tile": Product(2, 100, (50,), bits=16),
}

# A product with a residual, and the one that reads its norm.
NORMED = {
    "gated": (Product(8, 1024, (576,), residual=True), Product(8, 576, (1536, 1536), gate="silu")),
    "more than 64 tiles": (Product(24, 256, (5120,), residual=True), Product(24, 5120, (256, 72, 72))),
    "float": (Product(16, 512, (256,), bits=16, residual=True), Product(16, 256, (640,), bits=16)),
    "a whole block's tokens": (Product(56, 256, (512,), residual=True), Product(56, 512, (1024,))),
    "shared out": (Product(64, 2048, (4096,), residual=True), Product(64, 4096, (8512, 8512), gate="silu")),
    "too many tokens to fuse": (Product(72, 256, (2048,), residual=True), Product(72, 2048, (1024,))),
}


@dataclasses.dataclass
class Chain:
    """A block's projections after attention; or with no `attended`, only those of its MLP."""

    tokens: int
    attended: int | None
    hidden: int
    mlp: int
    heads: tuple[int, ...] = ()
    biased: bool = False
    bits: tuple[int, ...] = (4, 4, 4, 4)  # Of each link.
    group: int = 128
    scale_dtype: str = "bfloat16"
    ranks: tuple[int, ...] = (0,) * 7  # Of each weight's adapter.
    branch_norms: bool = False
    slots: int = 0  # The adapters are stacks of so many. Each token takes one, or none.
    encodings: tuple[str, ...] = ("int",) * 4

    def arguments(self):
        """The input, the residual, and the links with their weights as codes."""
        rng, ranks = np.random.default_rng(0), iter(self.ranks)

        def adapter(inputs, outputs):
            if rank := next(ranks):
                shapes = (rank, inputs), (outputs, rank)
                a, b = (rng.normal(0, shape[1] ** -0.5, shape).astype(np.float32) for shape in shapes)
                return Adapter(a, b, rng.uniform(0.3, 0.9))
            return None

        def link(number, inputs, *outputs, **fields):
            bits, encoding = self.bits[number], self.encodings[number]
            group = 16 if encoding == "nvfp4" else self.group
            product = Product(self.tokens, inputs, outputs, bits, group, self.scale_dtype, encoding=encoding)
            weights = tuple(product.weight(rng, each) for each in outputs)
            chosen = np.arange(self.tokens)[:, None] % (self.slots + 1) == np.arange(self.slots)
            fields |= {"chosen": chosen} if self.slots else {}
            return Link(weights, adapters=tuple(adapter(inputs, each) for each in outputs), **fields)

        def normed(number, inputs, eps):
            scale, branch_scale = rng.normal(1, 0.3, (2, self.hidden)).astype(np.float32)
            own = {"branch_scale": branch_scale, "branch_eps": eps / 2} if self.branch_norms else {}
            return link(number, inputs, self.hidden, scale=scale, eps=eps, **own)

        x, residual = (
            rng.normal(size=(self.tokens, size)).astype(jnp.bfloat16)
            for size in (self.attended or self.hidden, self.hidden)
        )
        first = self.attended and normed(0, self.attended, 0.5)
        gated = link(1, self.hidden, self.mlp, self.mlp, gate=jax.nn.silu)
        if self.attended is None:
            return x, None, [gated, link(2, self.mlp, self.hidden)]
        biases = tuple(rng.normal(size=size).astype(np.float32) for size in self.heads if self.biased)
        links = [first, gated, normed(2, self.mlp, 3.0), link(3, self.hidden, *self.heads, biases=biases)]
        return x, residual, links


CHAINS = {
    "qwen2.5-0.5b": Chain(8, 896, 896, 4864, (896, 128, 128), biased=True, scale_dtype="float16"),
    "a spare warpgroup": Chain(16, 512, 4096, 12224, (256, 72, 72)),
    "spare warpgroups and no exchange": Chain(16, 128, 512, 1024, (128, 64)),
    "more blocks than fit at once": Chain(8, 256, 512, 40000, (128,)),
    "sizes that fill no tile": Chain(16, 200, 576, 1000, (100, 8), biased=True, group=32),
    "int8 among int4": Chain(8, 1024, 1024, 2048, (1024, 64), bits=(4, 4, 8, 8), group=64),
    "nvfp4 among fp8": Chain(
        8, 512, 512, 1024, (256, 64), bits=(8, 4, 4, 8), encodings=("fp8", "nvfp4", "nvfp4", "fp8")
    ),
    "between two all-reduces": Chain(8, None, 2048, 3696),
    "floats": Chain(8, 2048, 1024, 3072, (2048, 1024, 1024), bits=(16,) * 4),
    "wide floats": Chain(32, 256, 4352, 4352, (4352, 64), bits=(16,) * 4),
    "floats among int4, adapters": Chain(
        16, 576, 576, 1536, (576, 72, 72), biased=True, bits=(16, 16, 4, 16), ranks=(8, 4, 0, 20, 64, 0, 16)
    ),
    "adapters": Chain(8, 512, 4096, 12224, (256, 72, 72), ranks=(16,) * 7),
    "adapters, many tokens": Chain(64, 1024, 2048, 8512, (1024, 128, 128), ranks=(16, 0, 32, 16, 0, 8, 8)),
    "stacks of adapters": Chain(64, 1024, 2048, 8512, (1024, 72, 128), ranks=(128,) * 7, slots=8),
    "stacks of adapters on some floats": Chain(
        8, 256, 576, 1024, (256, 64, 64), bits=(16, 16, 4, 16), ranks=(24, 0, 24, 0, 24, 0, 300), slots=3
    ),
    "norms of branches": Chain(8, 512, 5376, 1024, (256, 64), branch_norms=True),
    "norms of branches, adapters": Chain(
        16, 256, 576, 1024, (256, 64), bits=(16, 4, 4, 4), ranks=(16,) * 6, branch_norms=True
    ),
}


@dataclasses.dataclass
class Sequences:
    lengths: list[tuple[int, int]]  # Cached and new tokens of each.
    heads: int = 8
    kv_heads: int = 2
    dim: int = 128
    page_size: int = 64
    window: int | None = None
    soft_cap: float | None = None
    kv_dtype: str = "bfloat16"
    normed: bool = False
    common_pages: tuple[int, ...] = ()  # How many each sequence has in common with the one before.
    mask: Callable | None = None
    has_sinks: bool = False

    @property
    def sinks(self):
        """From negligible to more than thousands of keys, so that one counted twice shows at any length."""
        logits = np.random.default_rng(0).permutation(np.linspace(-2, 11, self.heads, dtype=np.float32))
        return logits if self.has_sinks else None

    @property
    def scoring(self):
        return Scoring(2 * self.dim**-0.5, self.window, self.soft_cap, self.mask)

    def layout(self, backend):
        """Shuffled pages, and a gap of unused rows before each sequence unless they share pages."""
        cached, new = np.array(self.lengths, np.int32).T
        width = -(-(cached + new).max() // self.page_size)
        table = np.random.default_rng(0).permutation(len(new) * width).reshape(-1, width).astype(np.int32)
        for sequence, count in enumerate(self.common_pages):
            table[sequence, :count] = table[sequence - 1, :count]
        starts = (np.cumsum(new + (not self.common_pages)) - new).astype(np.int32)
        pages = empty_pages(
            table.size, self.kv_heads, self.page_size, self.dim, jnp.dtype(self.kv_dtype), backend
        )
        return (
            pages,
            RaggedBatch(table, starts, cached, new, int(new.max()), bool(self.common_pages)),
            int(starts[-1] + new[-1]),
        )


def sinks_and_chunks(query, key):
    """It leaves the corners of some blocks of keys and not their middles, and hides others whole."""
    return (key % 64 % 63 == 0) & (key < 128) | (query // 48 == key // 48)


def late_keys(query, key):
    """A query meets hidden blocks before any that it sees, and every 30th sees only itself."""
    return (key >= query - 70) & (query % 30 != 0)


def every_operation(query, key):
    """All that a kernel's mask may do, on negative numbers too."""
    pick = jnp.where(key > 2 * query // 3, (key - query) // 5, abs(-key) >> 1 << 2)
    return ~(jnp.clip(pick ^ query, -9, 400) % 3 == 1) != ((~key & 7 | 1) + (query <= 99) < 4)


def by_table(query, key):
    """No kernel takes it."""
    documents = jnp.asarray(np.arange(5000) // 37 % 3)
    return documents[query] == documents[key]


GPT_OSS = {"heads": 64, "kv_heads": 8, "dim": 64, "has_sinks": True}
MIXED = [(300, 1), (0, 200), (0, 0), (63, 1), (129, 70), (0, 1)]
SEQUENCES = {
    "decode": Sequences([(0, 1), (63, 1), (64, 1), (5, 0), (200, 1), (383, 1)]),
    "decode, many sequences": Sequences([(7 * i, 1) for i in range(40)], heads=32, kv_heads=8, dim=64),
    "decode, split": Sequences([(4100, 1)]),
    "decode, clusters of 16": Sequences([(4100, 1)], heads=32, kv_heads=4),
    "drafts, clusters of 16": Sequences([(4200, 5)], heads=28, kv_heads=7),
    "decode, splits left empty": Sequences([(3000, 1), (2, 1)], heads=7, kv_heads=1),
    "decode, split window": Sequences([(2500, 1)], window=700),
    "drafts": Sequences([(100, 5), (1030, 8), (60, 1)]),
    "prefill": Sequences([(0, 700)]),
    "a chunk, split": Sequences([(2200, 40)], kv_heads=1),
    "mixed": Sequences(MIXED),
    "seven heads a group": Sequences(MIXED, heads=14),
    "no groups": Sequences(MIXED, heads=3, kv_heads=3, dim=64),
    "a very large group": Sequences([(70, 1), (5, 3)], heads=71, kv_heads=1, dim=64),
    "head size 256, soft cap": Sequences(MIXED, heads=4, dim=256, soft_cap=3.0),
    "head size 256, decode": Sequences([(130, 1), (9, 1)], heads=4, dim=256),
    "head size 80, small pages": Sequences(MIXED, dim=80, page_size=16),
    "head size 32, large pages": Sequences(MIXED, dim=32, page_size=256),
    "a narrow window": Sequences(MIXED, window=16),
    "a wide window": Sequences([(0, 600), (500, 1)], window=257),
    "int8, decode": Sequences([(0, 1), (64, 1), (1500, 1)], kv_dtype="int8"),
    "int8, mixed": Sequences(MIXED, dim=64, page_size=32, kv_dtype="int8"),
    "int8, head size 256": Sequences(MIXED, heads=4, dim=256, page_size=128, kv_dtype="int8"),
    "a mask": Sequences(MIXED, mask=sinks_and_chunks),
    "a mask, hidden splits": Sequences([(2500, 1), (899, 2)], kv_heads=1, mask=late_keys),
    "a mask of every operation, a window": Sequences(MIXED, window=150, mask=every_operation),
    "a mask, int8": Sequences(MIXED, dim=64, page_size=32, kv_dtype="int8", mask=late_keys),
    "a mask for XLA": Sequences(MIXED, dim=80, page_size=16, mask=by_table),
    "a mask for XLA, int8": Sequences(MIXED, dim=64, page_size=32, kv_dtype="int8", mask=by_table),
    "sinks, gpt-oss, mixed, a window": Sequences(MIXED, window=128, **GPT_OSS),
    "sinks, int8, a chunk, split": Sequences([(2200, 40)], heads=14, kv_dtype="int8", has_sinks=True),
}
WHOLE_SEQUENCES = {
    "seven heads a group": Sequences([(0, 600)], heads=14),
    "an odd length, no groups": Sequences([(0, 513)], heads=3, kv_heads=3, dim=64),
    "a wide window": Sequences([(0, 600)], window=257),
    "a narrow window": Sequences([(0, 640)], heads=2, kv_heads=1, dim=64, window=5),
    "head size 256": Sequences([(0, 601)], heads=2, kv_heads=1, dim=256),
    "a window beyond the end": Sequences([(0, 520)], heads=2, kv_heads=1, dim=64, window=4096),
    "a soft cap": Sequences([(0, 520)], heads=2, soft_cap=3.0),
    "a mask": Sequences([(0, 600)], heads=2, kv_heads=1, dim=64, mask=sinks_and_chunks),
    "a mask that hides first blocks": Sequences([(0, 600)], heads=2, soft_cap=3.0, mask=late_keys),
    "a mask for XLA": Sequences([(0, 520)], heads=2, kv_heads=1, dim=64, mask=by_table),
    "sinks, gpt-oss, a window": Sequences([(0, 520)], window=128, **GPT_OSS),
}

_COMMON = (0, 3, 3, 1, 3, 3, 0, 0, 2, 3, *[2] * 20, 0, 1, 1)
_SAMPLES = [(192 + 5 * i, i != 12) for i in range(len(_COMMON))]
APPENDS = {
    "normed": Sequences([(0, 1), (63, 1), (64, 1), (5, 0), (200, 1)], normed=True),
    "one long sequence": Sequences([(4159, 1)], heads=32, kv_heads=8, normed=True),
    "splits left empty": Sequences([(4500, 1), (2, 1)], heads=28, kv_heads=4),
    "one KV head": Sequences([(9000, 1)], kv_heads=1, window=700),
    "head size 64, small pages": Sequences(
        [(2100, 1), (15, 1), (16, 1)], heads=9, kv_heads=3, dim=64, page_size=16
    ),
    "head size 256, large pages": Sequences(
        [(1100, 1), (70, 1)], heads=4, dim=256, page_size=256, normed=True
    ),
    "a very long sequence": Sequences([(8300, 1)], heads=8, kv_heads=8, dim=64),
    "very many sequences": Sequences([(i, 1) for i in range(135)], heads=8, kv_heads=8, dim=64),
    "head size 80": Sequences([(70, 1)], dim=80),
    "int8": Sequences([(0, 1), (63, 1), (64, 1), (5, 0), (1200, 1)], kv_dtype="int8", normed=True),
    "int8, very many sequences": Sequences(
        [(i, 1) for i in range(135)], heads=8, kv_heads=8, dim=64, kv_dtype="int8"
    ),
    "int8, head size 256": Sequences([(300, 1), (31, 1)], heads=4, dim=256, page_size=32, kv_dtype="int8"),
    "drafts": Sequences([(1020, 8), (0, 3), (9, 0), (63, 2)], normed=True),
    "drafts, many sequences": Sequences(
        [(9 * i, i % 5) for i in range(20)], heads=24, kv_heads=8, page_size=16
    ),
    "drafts, seven heads a group": Sequences([(700, 8), (125, 7)], heads=14, dim=64, window=300),
    "drafts, head size 256": Sequences([(507, 8)], dim=256, soft_cap=3.0),
    "int8 drafts": Sequences([(1020, 8), (0, 3), (60, 5)], kv_dtype="int8"),
    "drafts that fill two tiles": Sequences([(60, 8), (3, 2)], heads=32),
    "mixed": Sequences(MIXED, normed=True),
    "int8, mixed": Sequences(MIXED, heads=14, page_size=32, kv_dtype="int8"),
    "shared pages": Sequences(_SAMPLES, heads=32, kv_heads=8, normed=True, common_pages=_COMMON),
    "shared int8 pages": Sequences(
        _SAMPLES, heads=56, kv_heads=8, dim=64, kv_dtype="int8", common_pages=_COMMON
    ),
    "shared pages, a window": Sequences(
        _SAMPLES, heads=8, kv_heads=8, dim=64, window=99, common_pages=_COMMON
    ),
    "shared pages, a mask": Sequences(
        _SAMPLES, heads=8, kv_heads=8, dim=64, common_pages=_COMMON, mask=sinks_and_chunks
    ),
    "int8 drafts, a mask": Sequences([(1020, 8), (0, 3), (60, 5)], kv_dtype="int8", mask=every_operation),
    "a mask for XLA": Sequences([(200, 1), (60, 5)], normed=True, mask=by_table),
    "sinks, gpt-oss, decode, split": Sequences([(4159, 1)], **GPT_OSS),
    "sinks, gpt-oss, decode, split window": Sequences([(1100, 1), (0, 1)], window=128, **GPT_OSS),
    "sinks, gpt-oss, mixed": Sequences(MIXED, **GPT_OSS),
    "sinks, gpt-oss, shared int8 pages": Sequences(
        _SAMPLES, kv_dtype="int8", common_pages=_COMMON, **GPT_OSS
    ),
    "sinks, drafts, a soft cap": Sequences([(700, 4), (0, 3)], heads=14, soft_cap=3.0, has_sinks=True),
}
