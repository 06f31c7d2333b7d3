"""Norms. They compute in float32, and return their input's dtype."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from jaxllm.model.part import Part, parameter, register, static
from pallas_kernels.rms import rms_norm


@register("jaxllm.RMSNorm")
class RMSNorm(Part):
    scale: Float32[Array, " size"] = parameter(initial="ones")
    eps: float = static(1e-6)

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        return rms_norm(x, self.scale, self.eps).astype(x.dtype)


@register("jaxllm.LayerNorm")
class LayerNorm(Part):
    scale: Float32[Array, " size"] = parameter(initial="ones")
    bias: Float32[Array, " size"] = parameter(initial="zeros")
    eps: float = static(1e-5)

    def __call__(self, x: Float[Array, "... size"]) -> Float[Array, "... size"]:
        wide = x.astype(jnp.float32)
        return (rms_norm(wide - wide.mean(-1, keepdims=True), self.scale, self.eps) + self.bias).astype(
            x.dtype
        )
