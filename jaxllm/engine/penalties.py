"""Logit bias, `min_tokens` and the three penalties, from tables that stay on the device."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from jaxllm.engine.guesses import guesses_above
from jaxllm.engine.request import Generation


class History(NamedTuple):
    """A row over the vocabulary for each request that needs one."""

    bias: Float32[Array, "*slots vocab"]
    stops: Bool[Array, "*slots vocab"]
    in_prompt: Bool[Array, "*slots vocab"]
    counts: Int32[Array, "*slots vocab"]  # Of the tokens drawn so far.


def empty_history(*shape: int, zeros: Any = np.zeros) -> History:
    return History(*(zeros(shape, dtype) for dtype in (np.float32, np.bool_, np.bool_, np.int32)))


def history_of(request: Generation, vocab: int) -> History:
    """The request's row, on the host. Ids that can never be drawn are left out."""
    row: Any = empty_history(vocab)
    for token, bias in (request.sampling.logit_bias or {}).items():
        row.bias[token] = bias
    row.stops[[token for token in request.stop_ids if token < vocab]] = True
    row.in_prompt[[token for token in request.prompt if token < vocab]] = True
    np.add.at(row.counts, request.tokens[len(request.prompt) :], 1)
    return row


def adjust(
    logits: Float32[Array, "rows vocab"], history: History, draws: dict[str, Array], checks: bool
) -> Float32[Array, "rows vocab"]:
    """Applies each row's options, in vLLM's order. A row whose slot is out of range is left as it is."""
    rows = History(*(table.at[draws["slot"]].get(mode="fill", fill_value=0) for table in history))
    if checks:
        above, guessed = guesses_above(draws["guess"])
        index = jnp.arange(len(logits))[:, None], draws["guess"][above]
        rows = rows._replace(counts=rows.counts.at[index].add(guessed.astype(jnp.int32)))
    too_early = draws["position"] < draws["min_length"]
    logits = jnp.where(rows.stops & too_early[:, None], -jnp.inf, logits + rows.bias)
    drawn = rows.counts > 0
    repetition = jnp.where(rows.in_prompt | drawn, draws["repetition_penalty"][:, None], 1.0)
    logits = jnp.where(logits > 0, logits / repetition, logits * repetition)
    return (
        logits
        - draws["frequency_penalty"][:, None] * rows.counts
        - draws["presence_penalty"][:, None] * drawn
    )


def record(
    history: History,
    slots: Int32[Array, " rows"],
    tokens: Int32[Array, " rows"],
    stands: Bool[Array, " rows"],
) -> History:
    return history._replace(
        counts=history.counts.at[slots, tokens].add(stands.astype(jnp.int32), mode="drop")
    )
