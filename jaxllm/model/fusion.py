"""The projections from one attention to the next as a chain, where the back end has one launch for it."""

from typing import NamedTuple

from jax import lax
from jaxtyping import Array, Float

from jaxllm.model.layers import Entrance, before, mlp_entrance, project_into, weights_of
from jaxllm.model.parameters import Layer
from jaxllm.model.placement import Placement
from pallas_kernels.matmul import Normed
from pallas_kernels.matmul.chain import chain, takes_one_launch
from pallas_kernels.matmul.links import Link, Zero
from pallas_kernels.matmul.reference import Activation


class Ahead(NamedTuple):
    """What a block's chain has made for the next block."""

    queries_keys_values: tuple[Float[Array, "tokens _"], ...] = ()
    zero: Zero | None = None


def after_attention(
    stream: Normed,
    ahead: Ahead,
    attended: Float[Array, "tokens inputs"],
    layer: Layer,
    activation: Activation,
    following: Entrance,
    placement: Placement,
) -> tuple[Normed, Ahead] | None:
    """The stream after the block, or None if the block must take its projections one by one."""
    if not _fits_links(layer, following):
        return None
    mlp, backend = mlp_entrance(layer), placement.kernels
    gated = Link(weights_of(mlp.linears), activation)
    next_weights = weights_of(following.linears)

    if "mlp" in placement.split_axes:  # Only the MLP lies between two all-reduces.
        if not takes_one_launch(stream, links := [gated, Link((layer.down.weight,))], None, backend):
            return None
        stream = project_into(stream, attended, layer.o, "heads", placement, mlp)
        _, (y,), zero = chain(stream, links, backend=backend, upcoming=next_weights, zero=ahead.zero)
        total = stream.x + lax.psum(y, placement.model_axis)
        return before(total, following.norm, stream.eps, placement), Ahead(zero=zero)

    links = [
        Link((layer.o.weight,), scale=mlp.norm.scale, eps=stream.eps),
        gated,
        Link((layer.down.weight,), scale=following.norm.scale, eps=stream.eps),
        Link(next_weights, biases=tuple(each.bias for each in following.linears if each.bias is not None)),
    ]
    if "heads" in placement.split_axes or not takes_one_launch(attended, links, stream.x, backend):
        return None
    after, products, zero = chain(
        attended, links, backend=backend, residual=stream.x, upcoming=[following.then.weight], zero=ahead.zero
    )
    assert after
    return after, Ahead(products, zero)


def _fits_links(layer: Layer, following: Entrance) -> bool:
    if layer.gate is None or len({linear.bias is None for linear in following.linears}) > 1:
        return False
    inner = layer.o, layer.gate, layer.up, layer.down
    extras = [
        *(linear.bias for linear in inner),
        *(extra for linear in (*inner, *following.linears) for extra in (linear.lora, linear.order)),
        *(layer.mlp_norm.bias, following.norm.bias, layer.attention_out_norm, layer.mlp_out_norm),
    ]
    return all(extra is None for extra in extras)
