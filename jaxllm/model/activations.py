"""The activations that checkpoints name."""

import jax
from jaxtyping import Array

from jaxllm.model.part import register

silu = register("jaxllm.silu")(jax.nn.silu)
relu = register("jaxllm.relu")(jax.nn.relu)
gelu_tanh = register("jaxllm.gelu_tanh")(jax.nn.gelu)


@register("jaxllm.gelu")
def gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


@register("jaxllm.quick_gelu")
def quick_gelu(x: Array) -> Array:
    return x * jax.nn.sigmoid(1.702 * x)


# The matmul kernels compute these themselves. Any other is applied to their result.
IN_KERNELS = (silu, gelu_tanh, quick_gelu)
