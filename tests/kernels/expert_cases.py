"""Mixtures of experts that every back end must get right, random inputs for them, and results in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from exact import ACTIVATIONS, in_float64
from kernel_cases import Product

from pallas_kernels.experts import ExpertWeights, Glu, Projection, Router, Routes
from pallas_kernels.experts import mixture as kernels
from pallas_kernels.experts.chain import chain_with_experts
from pallas_kernels.matmul import Codes, Normed, pack
from pallas_kernels.matmul.adapter import Adapter
from pallas_kernels.matmul.links import Link


@dataclasses.dataclass
class Mixture:
    tokens: int
    experts: int = 6
    top_k: int = 2
    hidden: int = 256
    width: int = 128
    bits: int = 4  # 16 is a float weight.
    group: int = 128
    encoding: str = "int"
    scale_dtype: str = "bfloat16"
    among: tuple[int, ...] = ()  # The only experts that are chosen. They need not be in the stack.
    real_every: int = 1  # The other tokens hold NaN and choose nothing.
    biased: bool = False
    activation: str = "silu"
    limit: float | None = None
    up_offset: float = 0.0
    rank: int = 0
    ordered: bool = False

    def projection(self, rng, outputs, inputs):
        product = Product(0, inputs, (), self.bits, self.group, self.scale_dtype, encoding=self.encoding)
        weights = [product.weight(rng, outputs) for _ in range(self.experts)]

        def normal(deviation, *shape):
            return rng.normal(0, deviation, (self.experts, *shape)).astype(np.float32)

        rank, orders = self.rank, np.stack([rng.permutation(inputs) for _ in weights]).astype(np.int32)
        return Projection(
            jax.tree.map(lambda *arrays: np.stack(arrays), *weights),
            normal(0.5, outputs) if self.biased else None,
            Adapter(normal(inputs**-0.5, rank, inputs), normal(0.3, outputs, rank), 0.7) if rank else None,
            orders if self.ordered else None,
        )

    def arguments(self):
        """x, the routes, and the experts with their weights as codes."""
        rng = np.random.default_rng(0)
        x = rng.normal(size=(self.tokens, self.hidden)).astype(jnp.bfloat16)
        chosen = np.stack([rng.permutation(self.among or self.experts)[: self.top_k] for _ in x])
        weights = rng.uniform(0.1, 1, chosen.shape).astype(np.float32)
        absent = np.arange(self.tokens) % self.real_every != 0
        x[absent], chosen[absent], weights[absent] = np.nan, -1, np.nan
        shapes = (self.width, self.hidden), (self.width, self.hidden), (self.hidden, self.width)
        glu = Glu(getattr(jax.nn, self.activation), self.limit, self.up_offset)
        experts = ExpertWeights(*(self.projection(rng, *shape) for shape in shapes), glu)
        return x, Routes(chosen.astype(np.int32), weights), experts

    def in_float64(self, x, routes, experts):
        def project(x, projection, expert):
            weight, bias, adapter, order = jax.tree.map(lambda stack: stack[expert], projection)
            y = (x if order is None else x[:, order]) @ in_float64(weight).T
            y += x @ adapter.a.T @ adapter.b.T * adapter.scale if adapter else 0
            return y if bias is None else y + bias

        total, limit = np.zeros(x.shape), self.limit or np.inf
        for expert in set(routes.experts.ravel()) & set(range(self.experts)):
            tokens, places = np.nonzero(routes.experts == expert)
            gate, up = (project(in_float64(x[tokens]), each, expert) for each in (experts.gate, experts.up))
            gate, up = ACTIVATIONS[self.activation](gate.clip(None, limit)), up.clip(-limit, limit)
            y = project(gate * (up + self.up_offset), experts.down, expert)
            total[tokens] += y * routes.weights[tokens, places, None]
        return total


def packed_experts(experts, backend):
    def is_codes(node):
        return isinstance(node, Codes)

    return jax.tree.map(lambda w: pack(w, backend) if is_codes(w) else w, experts, is_leaf=is_codes)


MXFP4 = {"group": 32, "encoding": "mxfp4"}
CLAMPED = {"biased": True, "limit": 1.0, "up_offset": 1.0}
MIXTURES = {
    "one token": Mixture(1, experts=10, top_k=8, hidden=1024, width=768),
    "a few tokens, some not real": Mixture(8, experts=16, top_k=4, real_every=3, scale_dtype="float16"),
    "empty experts": Mixture(45, experts=8, among=(1, 2, 4, 6), activation="gelu"),
    "all tokens to one": Mixture(300, top_k=1, among=(3,)),
    "experts outside the stack": Mixture(16, experts=4, top_k=3, among=tuple(range(-4, 8))),
    "no expert in the stack": Mixture(8, among=(-1, 6, 7)),
    "prefill, many experts": Mixture(523, experts=40, top_k=4, real_every=2, width=256),
    "prefill, groups of 128 rows": Mixture(700, experts=5, hidden=384, width=320, group=64),
    "width 704": Mixture(24, experts=3, hidden=512, width=704, group=64),
    "int8": Mixture(16, bits=8, width=192, group=32, scale_dtype="float16", biased=True),
    "floats, a few tokens": Mixture(3, bits=16, width=704),
    "floats, prefill": Mixture(270, bits=16, hidden=320, **CLAMPED),
    "mxfp4, width 2,880": Mixture(2, experts=3, hidden=320, width=2880, **MXFP4, **CLAMPED),
    "mxfp4, prefill of 2,880 inputs": Mixture(260, experts=3, hidden=2880, width=192, **MXFP4, **CLAMPED),
    "mxfp4 in groups of 16": Mixture(8, experts=3, hidden=320, width=720, group=16, encoding="mxfp4"),
    "fp8": Mixture(8, experts=3, bits=8, encoding="fp8"),
    "nvfp4": Mixture(8, experts=3, width=176, group=16, encoding="nvfp4"),
    "adapters": Mixture(40, rank=8, biased=True),
    "an order of inputs": Mixture(9, group=32, ordered=True, rank=4),
    "groups too small for the kernel": Mixture(5, hidden=96, width=40, group=8),
}
FOR_MMA = ["one token", "prefill, many experts", "int8", "mxfp4, width 2,880"]


@dataclasses.dataclass
class ChainedMixture:
    mixture: Mixture
    linked: bool = True  # Between two matmuls, with biases and norms.
    normed: bool = False  # Otherwise, whether it reads a norm.
    normalize: bool = True
    routed_among: int = 0  # The router's experts, if the stack has only some.
    first_expert: int = 0
    favoured: tuple[int, ...] = ()  # Every token takes these.

    @property
    def scale(self):
        return np.linspace(0.5, 1.5, self.mixture.hidden, dtype=np.float32) if self.normed else None

    def arguments(self):
        case, rng = self.mixture, np.random.default_rng(1)
        (x, routes, experts), count = case.arguments(), self.routed_among or case.experts

        def normal(mean, deviation, *shape):
            return rng.normal(mean, deviation, shape).astype(np.float32)

        def link(outputs, **fields):
            weight = Product(0, case.hidden, (), 16 if case.encoding == "mxfp4" else case.bits).weight(
                rng, outputs
            )
            return (Link((weight,), biases=(normal(0, 0.3, outputs),), **fields),)

        bias = normal(0, 0.3, count) + 20 * np.isin(np.arange(count), self.favoured).astype(np.float32)
        router = Router(normal(0, case.hidden**-0.5, count, case.hidden), bias, case.top_k, self.normalize)
        first = np.int32(self.first_expert) if self.routed_among else None
        mixture = kernels.Mixture(router, experts, routes.experts[:, 0] >= 0, first)
        if not self.linked:
            return x, (), mixture, (), None
        mixture = dataclasses.replace(mixture, scale=normal(1, 0.2, case.hidden), eps=0.3)
        before = link(case.hidden, scale=normal(1, 0.2, case.hidden), eps=0.1)
        return x, before, mixture, link(192), normal(0, 1, *x.shape).astype(jnp.bfloat16)

    def run(self, x, before, mixture, after, residual, backend, zero=None):
        x = Normed.of(x, self.scale, 0.5, x.dtype, backend) if self.normed else x
        return chain_with_experts(x, before, mixture, after, backend=backend, residual=residual, zero=zero)


CHAINED_MIXTURES = {
    "one token": ChainedMixture(Mixture(8, experts=40, top_k=8, hidden=1024, real_every=8)),
    "sixteen tokens, all to one expert": ChainedMixture(Mixture(16, top_k=1, width=704), favoured=(4,)),
    "empty experts, and a softmax over all": ChainedMixture(
        Mixture(40, experts=70, top_k=3, real_every=2, bits=8), normalize=False, favoured=(0, 33)
    ),
    "mxfp4 of 2,880 inputs": ChainedMixture(Mixture(64, hidden=2880, width=192, **MXFP4, **CLAMPED)),
    "wide": ChainedMixture(Mixture(16, experts=4, hidden=4096)),
    "floats": ChainedMixture(Mixture(8, experts=9, top_k=3, hidden=320, width=704, bits=16)),
    "alone, with no norm": ChainedMixture(Mixture(24, experts=128, top_k=8, width=64), linked=False),
    "alone, 256 tokens and a part of the experts": ChainedMixture(
        Mixture(256, experts=4, top_k=4, real_every=3), False, True, routed_among=12, first_expert=4
    ),
}
