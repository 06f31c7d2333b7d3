"""Hooks inside the blocks, and hooks that work row by row."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import CHECKPOINTS, DATA, assert_close, on_mesh
from hooked import CASES, MASKED, TOKENS, every_other_key, write_case
from jax.sharding import AxisType

import jaxllm
from jaxllm.model import Block, fusion
from jaxllm.model.hooks import RowState

KEY = jax.random.key(0)
ROWS, LENGTHS = np.random.default_rng(0).integers(256, size=(4, 10)), np.array([10, 4, 7, 1])
REAL = np.arange(10) < LENGTHS[:, None]
slow = pytest.mark.slow


def load(folder, **sizes):
    if jax.device_count() < np.prod([*sizes.values()]):
        pytest.skip("needs more devices")
    return jaxllm.load(CHECKPOINTS / folder, mesh=jaxllm.make_mesh(**sizes or {"model": 1}), dtype="float32")


def reading(*places):
    def keep(place):
        return lambda state, layer, x, positions: (x, state | {f"{place}/{layer}": x})

    return {"hook": {place: keep(place) for place in places}, "hook_state": {}}


def scaling(factors):
    """In the first layer, or before it."""
    return lambda state, layer, x, positions: (x * factors if layer <= 0 else x, state)


def with_first(model, change):
    return model.replace(layers=(change(model.layers[0]), *model.layers[1:]))


def scaled(part, path, factors):
    name, _, rest = path.partition(".")
    own = getattr(part, name)
    return part.replace(**{name: scaled(own, rest, factors) if rest else own * factors})


def assert_same(actual, desired):
    np.testing.assert_allclose(actual, desired, atol=1e-4, rtol=0, equal_nan=False)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gpt-oss", {"expert": 2, "model": 2}),
        (MASKED, {"model": 2}),
        *(pytest.param(name, {}, marks=slow) for name in CASES),
        pytest.param("gemma2", {"model": 8}, marks=slow),  # Each device has half a head.
        pytest.param("olmo3", {"fsdp": 2, "model": 2}, marks=slow),
    ],
    ids=str,
)
def test_every_place_has_what_transformers_has_there(name, sizes, tmp_path):
    model = load(write_case(tmp_path, name), **sizes)
    if name == MASKED:
        masked = [each.replace(mixer=each.mixer.replace(mask=every_other_key)) for each in model.layers]
        model = model.replace(layers=masked)
    with np.load(DATA / "hooks.npz") as file:
        recorded = {key.partition("/")[2]: file[key] for key in file if key.startswith(f"{name}/")}
    places = {key.partition("/")[0] for key in recorded}
    assert places >= {"probabilities", "mixer", "ffn"} and places & {"router", "activations"}
    logits, seen = jaxllm.forward(model, TOKENS, **reading("embedding", *places))
    for key, desired in recorded.items():
        assert_close(seen[key], desired)
    assert_same(seen["embedding/-1"], jaxllm.embed(model, TOKENS))
    assert_same(logits, jaxllm.forward(model, TOKENS))


def equivalent(place, model):
    """Factors for a hook at `place`; from them, that hook; and from them, a model that needs none."""
    first = model.layers[0]

    def edit(path, shape=lambda factors: factors[:, None]):
        return lambda factors: with_first(model, lambda layer: scaled(layer, path, shape(factors)))

    size, hook = model.config.hidden_size, scaling
    if place == "embedding":
        edited = lambda factors: scaled(model, "embedding", factors)  # noqa: E731
    elif place == "probabilities":
        size, hook = first.mixer.heads, lambda factors: scaling(factors[:, None, None])
        edited = edit("mixer.o.weight", lambda factors: factors.repeat(first.mixer.head_dim))
    elif place == "activations":
        *experts, _, width = first.ffn.down.weight.shape
        size = math.prod(experts) * width
        edited = edit("ffn.down.weight", lambda factors: factors.reshape(*experts, 1, width))
    elif place == "router":
        size, edited = len(first.ffn.router.weight), edit("ffn.router.weight")
    else:
        edited = edit("mixer.o.weight" if place == "mixer" else "ffn.down.weight")
    factors = np.random.default_rng(1).uniform(0, 2, size).astype(np.float32)
    return factors, lambda factors: {place: hook(factors)}, edited


@pytest.mark.parametrize(
    ("place", "name", "sizes"),
    [
        ("probabilities", "llama3-rope", {"data": 2, "model": 2}),
        pytest.param("probabilities", "gemma3", {"model": 8}, marks=slow),
        pytest.param("activations", "llama3-rope", {"fsdp": 2, "model": 2}, marks=slow),
        pytest.param("activations", "mixtral", {"fsdp": 2, "expert": 2, "model": 2}, marks=slow),
        pytest.param("router", "mixtral", {"fsdp": 2, "expert": 2, "model": 2}, marks=slow),
        pytest.param("ffn", "mixtral", {"data": 2, "expert": 2}, marks=slow),
        pytest.param("mixer", "llama3-rope", {"model": 2}, marks=slow),
        pytest.param("embedding", "llama3-rope", {"fsdp": 2}, marks=slow),
    ],
    ids=str,
)
def test_a_change_and_its_gradient_equal_those_of_changed_weights(place, name, sizes):
    factors, hook, edited = equivalent(place, on_mesh(name))
    model = load(name, **sizes)

    def hooked(factors):
        return jaxllm.score(model, ROWS, LENGTHS, hook=hook(factors))[0].mean()

    def plain(factors):
        return jaxllm.score(edited(factors), ROWS, LENGTHS).mean()

    actual, desired = (jax.jit(jax.value_and_grad(function))(factors) for function in (hooked, plain))
    assert np.abs(desired[1]).max() > 1e-3
    jax.tree.map(assert_same, actual, desired)


@slow
@pytest.mark.parametrize(("place", "name"), [("activations", "llama3-rope"), ("router", "mixtral")])
def test_generate_takes_hooks_inside_the_blocks(place, name):
    factors, hook, edited = equivalent(place, on_mesh(name))
    options = {"max_tokens": 4, "n": 2, "temperature": 0}
    out, _ = jaxllm.generate(on_mesh(name, (2, 2)), ROWS, LENGTHS, KEY, hook=hook(factors), **options)
    desired = jaxllm.generate(edited(factors), ROWS, LENGTHS, KEY, **options)
    assert out.tokens.tolist() == desired.tokens.tolist()
    assert_same(out.logprobs, desired.logprobs)


@slow
@pytest.mark.parametrize("remat", [False, True])
def test_a_loss_on_the_state_reaches_the_weights(remat):
    model = on_mesh("mixtral")

    def loss(model):
        _, seen = jaxllm.hidden(model, ROWS, LENGTHS, remat=remat, **reading("router"))
        return (seen["router/0"] ** 2).mean(), seen["router/0"]

    gradients, logits = jax.grad(loss, has_aux=True)(model)
    router = model.layers[0].ffn.router
    # The logits are linear in the weight, so by Euler's theorem each row's share of the loss counts twice.
    desired = 2 * (np.asarray(logits) ** 2).sum((0, 1)) / logits.size
    assert_same((gradients.layers[0].ffn.router.weight * router.weight).sum(1), desired)
    assert not np.asarray(logits)[~REAL].any()


@slow
def test_a_router_hook_decides_the_routes_unless_they_are_replayed():
    def ban_the_first(state, layer, logits, positions):
        return logits.at[..., 0].set(-jnp.inf), state

    model, options = on_mesh("mixtral", (2, 1)), {"return_routes": True}
    scores, free = jaxllm.score(model, ROWS, LENGTHS, **options)
    _, banned, _ = jaxllm.score(model, ROWS, LENGTHS, hook={"router": ban_the_first}, **options)
    assert (free == 0).any() and (np.asarray(banned)[REAL] > 0).all()
    desired, _ = jaxllm.score(model, ROWS, LENGTHS, routes=banned, **options)
    actual, taken, _ = jaxllm.score(model, ROWS, LENGTHS, routes=banned, **options, **reading("router"))
    assert taken.tolist() == banned.tolist() and np.abs(desired - scores).max() > 0.01
    assert_same(actual, desired)


@slow
def test_packed_rows_attend_within_their_segments(tmp_path):
    model, hook = load(write_case(tmp_path, "gpt-oss")), reading("probabilities")
    _, packed = jaxllm.hidden(model, ROWS[:1], [9], segment_ids=[[0] * 3 + [1] * 7], **hook)
    _, apart = jaxllm.hidden(model, [ROWS[0, :6], ROWS[0, 3:9]], [3, 6], **hook)
    for key, separate in apart.items():
        desired = np.zeros((4, 10, 10))
        desired[:, :3, :3], desired[:, 3:9, 3:9] = separate[0, :, :3, :3], separate[1]
        assert_same(packed[key][0], desired)


@slow
def test_only_the_experts_that_a_token_takes_have_activations():
    model = on_mesh("gpt-oss-mxfp4", (1, 1, 2))
    logits, routes, seen = jaxllm.forward(model, TOKENS, return_routes=True, **reading("activations"))
    experts = model.layers[0].ffn.down.experts
    active = np.asarray(seen["activations/0"]).reshape(10, experts, -1).any(-1)
    assert active.tolist() == (np.asarray(routes)[0, :, 0, :, None] == np.arange(experts)).any(1).tolist()
    assert_same(logits, jaxllm.forward(model, TOKENS))


def blocks_of(function, *arguments):
    return re.findall(r"name=(\w+_block)\b", str(jax.make_jaxpr(function)(*arguments)))


def test_a_layer_that_the_hook_leaves_alone_is_not_opened():
    def only_the_second(state, layer, x, positions):
        return x, x if layer == 1 else state

    def run(tokens):
        return jaxllm.hidden(on_mesh("llama3-rope"), tokens, hook={"probabilities": only_the_second})

    assert blocks_of(run, ROWS) == ["plain_block", "_hooked_block"]


@slow
def test_layers_around_one_with_a_hook_inside_stay_fused(monkeypatch):
    def halve(state, layer, x, positions):
        return x / 2 if layer == 2 else x, state

    def run(model):
        return jaxllm.hidden(model, ROWS, hook={"activations": halve})[0]

    model = on_mesh("gemma3")
    desired = run(model)
    monkeypatch.setattr(fusion, "takes", lambda *_: True)
    unseen = model.replace(config=dataclasses.replace(model.config, max_len=499))  # So it is traced anew.
    assert blocks_of(run, unseen) == ["fused_block"] * 2 + ["_hooked_block"] + ["fused_block"] * 3
    assert_same(run(unseen), desired)


def test_the_state_has_the_names_that_the_hook_gives_now():
    for name in "ab":
        hook = {"embedding": lambda state, layer, x, positions, name=name: (x, {name: x})}
        assert list(jaxllm.hidden(on_mesh("llama3-rope"), ROWS, hook=hook)[1]) == [name]


def steer_and_count(state, layer, x, positions):
    if layer == 0:
        x = x + state.rows["strength"][:, None, None] * state.shared
        state = state._replace(rows=state.rows | {"seen": state.rows["seen"] + (positions >= 0).sum(1)})
    return x, state


STRENGTHS = np.array([0, 1, -1, 2], np.float32)
DIRECTION = np.random.default_rng(1).normal(size=128).astype(np.float32)
BY_ROW = RowState({"strength": STRENGTHS, "seen": np.zeros(4, np.int32)}, DIRECTION)


def steer_all_rows(state, layer, x, positions):
    return x + (layer == 0) * STRENGTHS.repeat(len(x) // 4)[:, None, None] * DIRECTION, state


@slow
@pytest.mark.parametrize("name", ["score", "prefill", "generate"])
def test_a_hook_that_works_row_by_row_exchanges_nothing_between_replicas(name):
    model = on_mesh("llama3-rope", (2, 1))
    cache = jaxllm.init_cache(model, 4, 16)

    def run(place, function, state):
        def call(model, cache, state):
            hook = {"hook": {place: function}, "hook_state": state}
            if name == "generate":
                out, state = jaxllm.generate(
                    model, ROWS, LENGTHS, KEY, max_tokens=3, n=2, ignore_eos=True, **hook
                )
                return out.logprobs, state
            if name == "prefill":
                return jaxllm.prefill(model, cache, ROWS, LENGTHS, **hook)[::2]
            return jaxllm.score(model, ROWS, LENGTHS, **hook)

        compiled = jax.jit(call).lower(model, cache, state).compile()
        kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
        return *compiled(model, cache, state), re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text())

    desired, _, gathers = run("block", steer_all_rows, None)
    for place in "block", "ffn":  # Both add to the stream at the first block's end.
        actual, state, collectives = run(place, steer_and_count, BY_ROW)
        assert "all-gather" in gathers and not collectives
        assert_same(actual, desired)
        assert (
            state.rows["seen"].tolist() == (LENGTHS.repeat(2) + 2 if name == "generate" else LENGTHS).tolist()
        )


@slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_gradients_reach_both_sides_of_a_row_state(axis_type):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices()[:4])
    model = jaxllm.load(CHECKPOINTS / "llama3-rope", mesh=mesh, dtype="float32")

    def by_row(strengths, direction):
        state = RowState(BY_ROW.rows | {"strength": strengths}, direction)
        return jaxllm.score(model, ROWS, LENGTHS, hook={"ffn": steer_and_count}, hook_state=state)[0].mean()

    def at_once(strengths, direction):
        def hook(state, layer, x, positions):
            return x + (layer == 0) * strengths[:, None, None] * direction, state

        return jaxllm.score(on_mesh("llama3-rope"), ROWS, LENGTHS, hook=hook)[0].mean()

    with jax.set_mesh(mesh):
        actual = jax.jit(jax.grad(by_row, (0, 1)))(STRENGTHS, DIRECTION)
    jax.tree.map(assert_same, actual, jax.jit(jax.grad(at_once, (0, 1)))(STRENGTHS, DIRECTION))


class WithoutFfn(Block):
    def __call__(self, x, cache, context):
        y, cache = self.mixer(self.mixer_norm(x), cache, context)
        return x + y / self.mixer.heads, cache


def test_what_cannot_be_hooked_is_named():
    dense, keep = on_mesh("llama3-rope"), scaling(2)

    def count(state, layer, x, positions):
        return x, state._replace(shared=state.shared + 1)

    for model, hook, state, message in (
        (dense, {"router": keep}, None, "at 'router' needs an ffn whose router"),
        (dense, {"mixers": keep}, None, "did you mean 'mixer'"),
        (dense, {"mixer": 3}, None, "hook must be a function"),
        (dense, {}, None, "hook must be a function"),
        (dense, {"ffn": lambda *given: given[2]}, None, r"hook at 'ffn' must return \(x, state\)"),
        (dense, keep, RowState({"a": np.zeros(3)}), r"rows\['a'\] must have a first axis of 4"),
        (dense, count, RowState(shared=0), "not what is shared"),
        (
            with_first(dense, lambda layer: WithoutFfn(**vars(layer))),
            {"mixer": keep, "ffn": keep},
            None,
            "at 'ffn' cannot run: layer 0 never calls",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            jaxllm.forward(model, ROWS, hook=hook, hook_state=state)
    with pytest.raises(ValueError, match="'probabilities' needs whole sequences"):
        jaxllm.generate(dense, ROWS, LENGTHS, KEY, hook={"probabilities": keep})
    with pytest.raises(ValueError, match="'probabilities' needs whole sequences"):
        jaxllm.prefill(dense, jaxllm.init_cache(dense, 4, 16), ROWS, hook={"probabilities": keep})
