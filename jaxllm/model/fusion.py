"""The projections from one attention to the next as a chain, where the back end has one launch for it."""

from collections.abc import Sequence

from jax import lax
from jaxtyping import Array, Float

from jaxllm.model.layers import Entrance, add_bias, before, project_into, weights_of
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
    if layer.gate is None or not _is_plain(layer, following):
        return None
    mlp, backend = Entrance(layer.mlp_norm, (layer.gate, layer.up), layer.down), placement.kernels
    gated, down = Link(weights_of(mlp.linears), activation), weights_of([layer.down])
    if "mlp" in placement.split_axes:  # Only the MLP lies between two all-reduces.
        if not takes_one_launch(stream, links := [gated, Link(down)], None, backend):
            return None
        stream = project_into(stream, attended, layer.o, "heads", placement, mlp)
        (y,) = chain(stream, links, backend=backend, upcoming=weights_of(following.linears)).products
        return before(
            stream.x + lax.psum(y, placement.model_axis), following.norm, stream.eps, placement
        ), None
    links = [
        Link(weights_of([layer.o]), scale=mlp.norm.scale, eps=stream.eps),
        gated,
        Link(down, scale=following.norm.scale, eps=stream.eps),
        Link(weights_of(following.linears)),
    ]
    if "heads" in placement.split_axes or not takes_one_launch(attended, links, stream.x, backend):
        return None
    after, products = chain(
        attended, links, backend=backend, residual=stream.x, upcoming=weights_of([following.then])
    )
    assert after
    return after, tuple(map(add_bias, products, following.linears))


def _is_plain(layer: Layer, following: Entrance) -> bool:
    inner = layer.o, layer.gate, layer.up, layer.down
    extras: Sequence[object] = [
        *(linear.bias for linear in inner if linear),
        *(
            extra
            for linear in (*inner, *following.linears)
            if linear
            for extra in (linear.lora, linear.order)
        ),
        *(layer.mlp_norm.bias, following.norm.bias, layer.attention_out_norm, layer.mlp_out_norm),
    ]
    return all(extra is None for extra in extras)
