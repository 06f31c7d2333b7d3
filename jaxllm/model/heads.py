"""What an embedding, reward or value model has in the place of a head over the vocabulary."""

import jax.numpy as jnp
from jaxtyping import Array, Float32

from jaxllm.model.part import Part, parameter, register


@register("jaxllm.Classifier")
class Classifier(Part):
    """Some outputs for each token. It is no Linear, so it stays float32 and is never quantised or adapted."""

    weight: Float32[Array, "labels hidden"] = parameter()
    bias: Float32[Array, " labels"] | None = parameter(initial="zeros", default=None)

    def __call__(self, states: Float32[Array, "rows hidden"]) -> Float32[Array, "rows labels"]:
        if self.weight.shape[1:] != states.shape[1:]:
            raise ValueError(
                f"a Classifier's weight must be [labels, {states.shape[1]}], not {list(self.weight.shape)}"
            )
        outputs = jnp.matmul(states, self.weight.T, precision="highest")
        return outputs if self.bias is None else outputs + self.bias


@register("jaxllm.NoHead")
class NoHead(Part):
    """The model ends at its hidden states. A head of None would be tied to the embedding."""


def check_predicts_tokens(head: object) -> None:
    if isinstance(head, Classifier):
        raise ValueError(
            "this model has a classifier's head, so it predicts no tokens; forward gives its outputs"
        )
    if isinstance(head, NoHead):
        raise ValueError("this model has no head, so it predicts no tokens: it gives only embeddings")
