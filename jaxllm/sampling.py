"""Drawing tokens from logits, with exact filters and no sort of the vocabulary."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, UInt32

from jaxllm.checks import check_number, check_positive, must_be
from jaxllm.errors import InputError
from jaxllm.inputs import check_key, on_device
from jaxllm.model.sharding import with_auto_axes

PerRow = ArrayLike | list[float] | list[int] | tuple[float, ...]
"""One value for all rows, or one for each."""

_CHUNK = 256  # Tokens in one chunk of the vocabulary.
_SEARCH_BITS = 4  # Bits of a threshold that one pass over the vocabulary settles.
_GREEDY_BELOW = 1e-30  # Dividing by a smaller temperature could overflow.

FILTERS = ("temperature", "top_k", "top_p", "min_p")


def check_filter(name: str, value: Any) -> None:
    """One value of one of `FILTERS`, for the pure functions and the engine alike."""
    if name == "temperature":
        check_number(name, value, 0, 1e30)
    elif value is None:
        return
    elif name == "top_k":
        check_number(name, value, -1, 2**31 - 1)
        if value % 1:
            raise must_be(name, "an integer", value)
    elif name == "top_p":
        check_positive(name, value, 1)
    else:
        check_number(name, value, 0, 1)


def traced_options(rows: int, *options: PerRow | None) -> tuple[Any, ...]:
    """The values of `FILTERS`, checked, though those on a device are not read."""
    return tuple(_traced(name, value, rows) for name, value in zip(FILTERS, options, strict=True))


def _traced(name: str, value: Any, rows: int) -> Any:
    if value is None:
        check_filter(name, value)
        return None
    values: Any = jnp.asarray(value) if on_device(value) else np.asarray(value)
    if values.shape not in ((), (rows,)):
        raise InputError.of_option(
            name, f"must be one value or one for each of {rows} rows, not of shape {values.shape}"
        )
    if on_device(values):
        return values
    for each in values.ravel().tolist():
        check_filter(name, math.nan if each is None else each)  # None cannot turn off a single row's.
    return np.full(rows, values, np.float32)  # One type, or 0 and 0.7 would each compile.


def sample(
    logits: Float[Array, "B V"],
    key: Key[Array, ""],
    *,
    temperature: PerRow = 1.0,
    top_k: PerRow | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
) -> Int[Array, " B"]:
    """Draw one token for each row of `logits`.

    Each option is one value or one per row, and is traced: a new value compiles nothing. Temperature 0 takes
    the best token. The filters apply after it in the order `min_p`, `top_k`, `top_p`, and keep every token
    that ties with the last one kept. A `top_k` of 0 or -1 is off, and a filter left at None costs nothing.
    """
    logits = jnp.asarray(logits)
    if logits.ndim != 2:
        raise InputError.of_option("logits", f"must have shape [batch, vocabulary], not {logits.shape}")
    check_key(key)
    return _sample(logits, key, *traced_options(logits.shape[0], temperature, top_k, top_p, min_p))


@jax.jit
def _sample(logits: Float[Array, "B V"], key: Key[Array, ""], *options: Any) -> Int[Array, " B"]:
    rows = jax.typeof(logits).sharding
    tokens = with_auto_axes(lambda *arguments: draw(*arguments)[0], rows.mesh, PartitionSpec(rows.spec[0]))
    return tokens(logits, jax.random.split(key, logits.shape[0]), *options)


def draw(
    logits: Float[Array, "B V"],
    keys: Key[Array, " B"],
    temperature: PerRow = 1.0,
    top_k: PerRow | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    vocab: int | None = None,
) -> tuple[Int[Array, " B"], Float[Array, " B"], Float[Array, " B"]]:
    """Return tokens, their logprobs under `logits`, and their logprobs under the distribution drawn from.

    A row's draw depends only on its own key, and is below `vocab` if that is given. A row with a NaN, a +inf
    or no finite logit gives a valid id and NaN logprobs.
    """
    rows, vocab = len(logits), vocab or logits.shape[1]

    def column(value: PerRow) -> Float[Array, "B 1"]:
        return jnp.broadcast_to(jnp.asarray(value, jnp.float32), (rows,))[:, None]

    # The barriers make every pass read the same bits, where XLA might recompute them with other rounding.
    logits = lax.optimization_barrier(logits.astype(jnp.float32))
    allowed = jnp.where(jnp.arange(logits.shape[1]) < vocab, logits, -jnp.inf)
    # One barrier for both, so that this is one pass, and the next also sums for the logprobs.
    peaks, all_peaks = lax.optimization_barrier([_chunks(each).max(-1) for each in (allowed, logits)])
    best = peaks.max(-1, keepdims=True)
    greedy = column(temperature) < _GREEDY_BELOW
    scores = (allowed - best) / jnp.where(greedy, 1.0, column(temperature))
    if min_p is not None:
        scores = jnp.where(scores >= jnp.log(column(min_p)), scores, -jnp.inf)
    if top_k is not None:
        kept = _leading(_ordered_bits(allowed), jnp.ones_like(scores), column(top_k), column(top_k) < 1)
        scores = jnp.where(kept, scores, -jnp.inf)
    if top_p is not None:
        weights = lax.optimization_barrier(jnp.exp(scores))
        # The best token weighs 1, so a target of at least 1 keeps it however small top_p is.
        target = jnp.maximum(column(top_p) * weights.sum(-1, keepdims=True), 1.0)
        kept = _leading(lax.bitcast_convert_type(weights, jnp.uint32), weights, target, column(top_p) >= 1)
        scores = jnp.where(kept, scores, -jnp.inf)

    # Gumbel-max twice, for a chunk and then a token in it: exact, with far less noise to generate.
    masses = _per_chunk(_sum_exp, scores)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (_CHUNK + peaks.shape[1],), jnp.float32, "high"))(
        keys
    )
    chunk = jnp.where(greedy, peaks, jnp.log(masses) + noise[:, _CHUNK:]).argmax(-1)
    inside = _chunks(scores)[jnp.arange(rows), chunk]
    place = (inside + jnp.where(greedy, 0.0, noise[:, :_CHUNK])).argmax(-1)
    tokens = jnp.minimum(chunk * _CHUNK + place, vocab - 1).astype(jnp.int32)
    logprobs = token_logprobs(logits, tokens, all_peaks)
    sampling_logprobs = jnp.where(
        greedy[:, 0], 0.0, inside[jnp.arange(rows), place] - jnp.log(masses.sum(-1))
    )
    return (
        tokens,
        logprobs,
        jnp.where(jnp.isnan(logprobs) | jnp.isinf(best[:, 0]), jnp.nan, sampling_logprobs),
    )


def token_logprobs(
    logits: Float[Array, "B V"], tokens: Int[Array, " B"], peaks: Float[Array, "B chunks"] | None = None
) -> Float[Array, " B"]:
    """The log-softmax of each row at one token. `peaks` are the chunks' maxima, if they are known."""
    best = (_per_chunk(jnp.max, logits) if peaks is None else peaks).max(-1, keepdims=True)
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=-1) - best
    return chosen[:, 0] - jnp.log(_per_chunk(_sum_exp, logits - best).sum(-1))


def best_tokens(logits: Float[Array, "B V"], count: int) -> tuple[Int[Array, "B K"], Float[Array, "B K"]]:
    """The `count` likeliest tokens of each row and their logits, best first.

    They lie in the `count` chunks with the greatest maxima, so only those chunks are ranked.
    """
    chunks = _chunks(logits)
    _, leading = lax.top_k(chunks.max(-1), min(count, chunks.shape[1]))
    candidates = jnp.take_along_axis(chunks, leading[:, :, None], axis=1)
    values, places = lax.top_k(candidates.reshape(len(logits), -1), count)
    tokens = jnp.take_along_axis(leading, places // _CHUNK, axis=1) * _CHUNK + places % _CHUNK
    return tokens, values


def _chunks(scores: Float[Array, "B V"]) -> Float[Array, "B chunks chunk"]:
    padded = jnp.pad(scores, ((0, 0), (0, -scores.shape[1] % _CHUNK)), constant_values=-jnp.inf)
    return padded.reshape(len(scores), -1, _CHUNK)


def _per_chunk(reduce: Callable, scores: Float[Array, "B V"]) -> Float[Array, "B chunks"]:
    """The barrier keeps XLA from replacing a later reduction of the result by another pass over `scores`."""
    return lax.optimization_barrier(reduce(_chunks(scores), -1))


def _sum_exp(values: Array, axis: int) -> Array:
    return jnp.exp(values).sum(axis)


def _ordered_bits(values: Float[Array, "B V"]) -> UInt32[Array, "B V"]:
    """Integers in the same order as the floats."""
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    return jnp.where(values < 0, ~bits, bits | np.uint32(1 << 31))


def _leading(
    ranks: UInt32[Array, "B V"],
    weights: Float[Array, "B V"],
    target: Float[Array, "B 1"],
    off: Bool[Array, "B 1"],
) -> Bool[Array, "B V"]:
    """The fewest top ranks that weigh `target` together, or all. The last is found from its top bits down."""
    lowest = jnp.zeros(target.shape, jnp.uint32)

    def search(bits: int, add_up: Callable[[list[Array]], list[Array]]) -> UInt32[Array, "B 1"]:
        def refine(floor: UInt32[Array, "B 1"], step: UInt32[Array, ""]) -> tuple[UInt32[Array, "B 1"], None]:
            totals = add_up(
                [jnp.where(ranks >= floor + digit * step, weights, 0.0) for digit in range(1, 2**bits)]
            )
            digit = (jnp.stack(totals, axis=-1) >= target).sum(-1, keepdims=True, dtype=jnp.uint32)
            return floor + digit * step, None

        # The number of passes is fixed, so a GPU runs them without asking the host whether to go on.
        steps = (1 << np.arange(32 - bits, -1, -bits)).astype(np.uint32)
        return lax.scan(refine, lowest, jnp.asarray(steps))[0]

    def together(above: list[Array]) -> list[Array]:
        """One reduction with many operands reads the row once."""
        return lax.reduce(above, [np.float32(0)] * len(above), lambda a, b: list(map(lax.add, a, b)), (1,))

    def on_cpu() -> Array:
        """It would not vectorise that reduction, and a branch costs it nothing."""
        return lax.cond(off.all(), lambda: lowest, lambda: search(1, lambda above: [above[0].sum(-1)]))

    return (ranks >= lax.platform_dependent(cpu=on_cpu, default=lambda: search(_SEARCH_BITS, together))) | off
