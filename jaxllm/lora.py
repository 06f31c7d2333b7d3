"""Low-rank adapters on a float or quantised model, and the part of a model that is trained."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key

from jaxllm.checks import check_count, check_positive, must_be
from jaxllm.inputs import check_key
from jaxllm.model.assembly import place_linear, place_lora, unpack_linear
from jaxllm.model.linear import Linear, LinearSpec, Lora
from jaxllm.model.random_weights import salt_of
from jaxllm.model.sharding import Placement, with_auto_axes
from jaxllm.model.specs import describe, dimensions, weights, with_weights
from jaxllm.model.transformer import Model, check_whole
from pallas_kernels.matmul import PackedWeight


def add_lora(
    model: Model,
    key: Key[Array, ""],
    rank: int = 16,
    *,
    alpha: float | None = None,
    targets: Collection[str] | None = None,
) -> Model:
    """The same function and weights, with a float32 adapter beside each layer's projections.

    `targets` chooses among them by their fields' names, such as "q" or "down", or their parts', such as
    "mixer". In a mixture, each expert gets an adapter of its own, and the router never does.
    An adapter's product is multiplied by `alpha / rank`, which is 1 by default.
    """
    check_whole(model)
    check_key(key)
    check_count("rank", rank, model.config.hidden_size)
    if alpha is not None:
        check_positive("alpha", alpha)
    check_not_adapted(model)
    chosen = {
        path: spec for path, spec in adaptable(model).items() if not spec.exact and path.startswith("layers.")
    }
    own = list(dict.fromkeys(path.split(".")[-1] for path in chosen))
    names = own if targets is None else [targets] if isinstance(targets, str) else targets
    chosen = {path: spec for path, spec in chosen.items() if set(path.split(".")[2:]) & set(names)}
    known = {"gate", *(name for path in chosen for name in path.split("."))}  # An MLP may have no gate.
    if not chosen or not set(names) <= known:
        raise must_be("targets", f"some of {', '.join(own)}", names)
    scale = 1.0 if alpha is None else float(alpha / rank)
    loras = {
        path: _new_adapter(key, salt_of(path), spec, int(rank), scale, model.placement)
        for path, spec in chosen.items()
    }
    return with_adapters(model, loras)


def adaptable(model: Model) -> dict[str, LinearSpec]:
    """The projections that may have an adapter, by their paths. PEFT's may be on `exact` ones too."""
    return {
        path: spec
        for path, spec in describe(model, model.placement).items()
        if isinstance(spec, LinearSpec) and path.split(".")[0] != "head"
    }


def is_adapted(model: Model) -> bool:
    return bool(adapters(model) or model.config.origin.overwritten)


def check_not_adapted(model: Model) -> None:
    if is_adapted(model):
        raise ValueError("the model already has adapters; merge_lora(model) first")


def check_only_lora(model: Model, consequence: str) -> None:
    """That the base and the projections' adapters are all that there is to the model."""
    if paths := model.config.origin.overwritten:
        listed = ", ".join(paths[:3]) + ", ..." * (len(paths) > 3)
        raise ValueError(f"the adapter changes the base's own weights ({listed}), so {consequence}")


def with_adapters(model: Model, loras: Mapping[str, Lora]) -> Model:
    own = weights(model)
    return with_weights(model, {path: own[path].replace(lora=lora) for path, lora in loras.items()})


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _new_adapter(
    key: Key[Array, ""], salt: int, spec: LinearSpec, rank: int, scale: float, placement: Placement
) -> Lora:
    def make(key: Array) -> Lora:
        bound = spec.shape[1] ** -0.5  # As PEFT starts, so that its learning rates carry over.
        key = jax.random.fold_in(key, salt)
        a = jax.random.uniform(key, a_shape, jnp.float32, -bound, bound)
        return place_lora(Lora(a, jnp.zeros(b_shape), scale), spec, placement.automatic)

    a_shape, b_shape = spec.stacked(rank, spec.shape[1]), spec.stacked(spec.shape[0], rank)
    specs: Any = spec.lora_specs(placement, scale)
    specs = specs.replace(a=placement.stored(specs.a, a_shape), b=placement.stored(specs.b, b_shape))
    return with_auto_axes(make, placement.mesh, specs)(key)


def merge_lora(model: Model) -> Model:
    """The same function with no adapters. A quantised projection that had one comes out in floats."""
    check_whole(model)
    merged = {path: merge_linear(each, model.placement) for path, each in adapters(model).items()}
    origin = dataclasses.replace(model.config.origin, overwritten=())  # They are the new base's own.
    return with_weights(model, merged).replace(config=dataclasses.replace(model.config, origin=origin))


@functools.partial(jax.jit, static_argnums=1)
def merge_linear(linear: Linear, placement: Placement) -> Linear:
    spec = linear.spec(placement)

    def merge(linear: Linear) -> Array:
        weight: Any = linear.weight
        if isinstance(weight, PackedWeight):
            weight = unpack_linear(linear, placement.automatic).dequantize(jnp.float32)
        if linear.order is not None:
            weight = jnp.take_along_axis(weight, jnp.argsort(linear.order)[..., None, :], -1)
        assert linear.lora
        change = jnp.matmul(linear.lora.b, linear.lora.a, precision="highest") * linear.lora.scale
        return place_linear(weight + change, spec, placement.automatic).weight  # type: ignore[return-value]

    axes, shape = dimensions(spec)
    layout = placement.stored(placement.spec(*axes), shape)
    return spec.linear(with_auto_axes(merge, placement.mesh, layout)(linear), bias=linear.bias)


def adapters(model: Model) -> dict[str, Linear]:
    """The projections that have an adapter, by their paths."""
    return {path: each for path, each in weights(model).items() if isinstance(each, Linear) and each.lora}


def split(model: Model) -> tuple[Model, Model]:
    """The trainable arrays and the frozen ones: two models, each with None in the other's places.

    If the model has adapters, only they are trainable. Otherwise every float that is not quantised is.
    """
    adapted = bool(adapters(model))

    def side(trainable: bool) -> Model:
        def keep(node: Any) -> Any:
            is_float = not isinstance(node, Lora | PackedWeight) and jnp.issubdtype(
                jnp.result_type(node), jnp.floating
            )
            trains = isinstance(node, Lora) if adapted else is_float
            return node if trains == trainable else None

        return jax.tree.map(keep, model, is_leaf=lambda node: isinstance(node, Lora | PackedWeight))

    return side(True), side(False)


def combine(trainable: Model, frozen: Model) -> Model:
    """The inverse of `split`."""
    return jax.tree.map(
        lambda ours, theirs: theirs if ours is None else ours,
        trainable,
        frozen,
        is_leaf=lambda node: node is None or isinstance(node, Lora | PackedWeight),
    )
