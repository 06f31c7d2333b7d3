"""The projections from one attention to the next as a chain, where the back end has one launch for it."""

from jax import lax
from jaxtyping import Array, Float

from jaxllm.model.layers import Entrance, before, project_into, weights_of
from jaxllm.model.parameters import Layer
from jaxllm.model.placement import Placement
from pallas_kernels.matmul import Normed
from pallas_kernels.matmul.chain import chain, takes_one_launch
from pallas_kernels.matmul.links import Link
from pallas_kernels.matmul.reference import Activation

Ahead = tuple[Float[Array, "tokens _"], ...] | None  # The projections of the next entrance.


def after_attention(
    stream: Normed,
    attended: Float[Array, "tokens inputs"],
    layer: Layer,
    activation: Activation,
    following: Entrance,
    placement: Placement,
) -> tuple[Normed, Ahead] | None:
    """The stream after the block, or None if the block must take its projections one by one."""
    if layer.gate is None or _has_extras(layer, following):
        return None
    mlp, backend = Entrance(layer.mlp_norm, (layer.gate, layer.up), layer.down), placement.kernels
    gated, down, entered = (
        Link(weights_of(mlp.linears), activation),
        (layer.down.weight,),
        weights_of(following.linears),
    )

    if "mlp" in placement.split_axes:  # Only the MLP lies between two all-reduces.
        if not takes_one_launch(stream, links := [gated, Link(down)], None, backend):
            return None
        stream = project_into(stream, attended, layer.o, "heads", placement, mlp)
        (y,) = chain(stream, links, backend=backend, upcoming=entered).products
        total = stream.x + lax.psum(y, placement.model_axis)
        return before(total, following.norm, stream.eps, placement), None

    links = [
        Link((layer.o.weight,), scale=mlp.norm.scale, eps=stream.eps),
        gated,
        Link(down, scale=following.norm.scale, eps=stream.eps),
        Link(entered, biases=tuple(linear.bias for linear in following.linears if linear.bias is not None)),
    ]
    if "heads" in placement.split_axes or not takes_one_launch(attended, links, stream.x, backend):
        return None
    after, ahead = chain(
        attended, links, backend=backend, residual=stream.x, upcoming=[following.then.weight]
    )
    assert after
    return after, ahead


def _has_extras(layer: Layer, following: Entrance) -> bool:
    """That a link has no place for."""
    inner = [linear for linear in (layer.o, layer.gate, layer.up, layer.down) if linear]
    extras = [
        *(linear.bias for linear in inner),
        *(extra for linear in (*inner, *following.linears) for extra in (linear.lora, linear.order)),
        *(layer.mlp_norm.bias, following.norm.bias, layer.attention_out_norm, layer.mlp_out_norm),
    ]
    return any(extra is not None for extra in extras)
