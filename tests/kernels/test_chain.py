import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import ACTIVATIONS, in_float64, packed, relative_error
from kernel_cases import CHAINS, Product

from pallas_kernels.matmul import Normed
from pallas_kernels.matmul.adapter import Adapter
from pallas_kernels.matmul.chain import chain, takes_one_launch
from pallas_kernels.matmul.links import Link

BACKENDS = ["xla", pytest.param("hopper", marks=pytest.mark.gpu)]
SMALL = CHAINS["sizes that fill no tile"]


def for_backend(links, backend):
    def pack_link(link):
        return dataclasses.replace(link, weights=tuple(packed(link.weights, backend)))

    return jax.jit(lambda links: list(map(pack_link, links)))(links)


def rms_norm(x, scale, eps):
    return x / np.sqrt(np.square(x).mean(1, keepdims=True) + eps) * scale


def product(x, weight, adapter, chosen):
    y = x @ in_float64(weight).T
    if adapter is None:
        return y
    kept = 1 if chosen is None else chosen.repeat(len(adapter.a) // chosen.shape[1], axis=1)
    return y + adapter.scale * (x @ adapter.a.T * kept) @ adapter.b.T


def exactly(x, links, residual):
    x = x.astype(np.float64)
    for link in links:
        products = [product(x, *pair, link.chosen) for pair in zip(link.weights, link.adapters, strict=True)]
        x = ACTIVATIONS["silu"](products[0]) * products[1] if link.gate else np.hstack(products)
        if link.biases:
            x = x + np.hstack(link.biases)
        if link.branch_scale is not None:
            x = rms_norm(x, link.branch_scale, link.branch_eps)
        if link.scale is not None:
            residual = residual + x
            x = rms_norm(residual, link.scale, link.eps)
    return residual, x


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_matches_float64_for_one_input_after_another(name, backend):
    x, residual, codes = CHAINS[name].arguments()
    links = for_backend(codes, backend)
    assert takes_one_launch(x, links, residual, backend) == (backend == "hopper")
    run = jax.jit(
        lambda x, links, zero: chain(
            x, links, backend=backend, residual=residual, upcoming=links[0].weights, zero=zero
        )
    )
    seen, zero = {}, np.zeros(1, np.int32)
    # A block that read too early would find what the call before left there.
    for sign in (1, -1) * 3:
        stream, products, zero = run(sign * x, links, zero)
        if sign not in seen:
            total, expected = exactly(sign * x, codes, residual)
            # Each link rounds its weights and its result to bfloat16, and a gate compounds that.
            assert relative_error(np.hstack(products), expected, axis=1) < 1e-2
            assert stream is None if residual is None else relative_error(stream.x, total, axis=1) < 1e-2
        np.testing.assert_array_equal(np.hstack(products), seen.setdefault(sign, np.hstack(products)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_chain_may_start_with_a_norm(backend):
    x, _, codes = CHAINS["between two all-reduces"].arguments()
    scale = np.linspace(0.5, 2, x.shape[1], dtype=np.float32)
    run = jax.jit(lambda x, links: chain(Normed.of(x, scale, 2.0, x.dtype, backend), links, backend=backend))
    _, expected = exactly(rms_norm(x.astype(np.float64), scale, 2.0), codes, None)
    assert relative_error(*run(x, for_backend(codes, backend)).products, expected, axis=1) < 1e-2


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_chain_works_under_vmap_and_scan(backend):
    x, residual, codes = SMALL.arguments()
    links, xs = for_backend(codes, backend), np.stack([x, -x, x[::-1]])

    def run(x):
        return chain(x, links, backend=backend, residual=residual).products[0]

    for results in jax.jit(jax.vmap(run))(xs), jax.lax.map(run, xs):
        for x, result in zip(xs, results, strict=True):
            assert relative_error(result, exactly(x, codes, residual)[1][:, :100], axis=1) < 1e-2


@pytest.mark.parametrize("backend", ["xla", pytest.param("hopper", marks=pytest.mark.cuda_compiler)])
def test_a_chains_gradient_is_its_slope_in_float64(backend):
    """No kernel runs under `grad`, so this needs no GPU."""
    x, residual, codes = SMALL.arguments()
    links = for_backend(codes, backend)

    def total(x):
        return (
            jnp.hstack(chain(x, links, backend=backend, residual=residual).products).astype(jnp.float32).sum()
        )

    nudges = 1e-6 * np.eye(x.shape[1])[:20]
    sums = [exactly(x.astype(np.float64) + nudge, codes, residual)[1].sum(1) for nudge in (0, *nudges)]
    slopes = (np.array(sums[1:]) - sums[0]).T / 1e-6
    assert relative_error(jax.jit(jax.grad(total))(x)[:, :20], slopes) < 2e-2


@pytest.mark.parametrize("backend", ["xla", pytest.param("hopper", marks=pytest.mark.cuda_compiler)])
def test_links_that_do_not_fit_together_are_refused(backend):
    x, (wide,), _ = Product(8, 64, (128,)).arguments()
    (wide,), scale = packed([wide], backend), np.ones(128, np.float32)
    for links, residual, message in [
        ([], None, "at least one link"),
        ([Link((wide,)), Link((wide,))], None, "x has 128 inputs, but a weight has 64"),
        ([Link((wide, wide)), Link((wide,))], None, "only the last link"),
        ([Link((wide,), jax.nn.silu)], None, "a gate needs two weights"),
        ([Link((wide,), scale=scale)], None, "needs a residual"),
        ([Link((wide, wide), jax.nn.silu, biases=(scale, scale))], None, "takes no biases"),
        ([Link((wide, wide), biases=(scale,))], None, "each weight needs a bias"),
        ([Link((wide,), branch_scale=scale)], None, "needs a scale too"),
        ([Link((wide, wide), adapters=(None,))], None, "each weight needs None, or an adapter"),
        ([Link((wide,), adapters=(Adapter(x, x),))], None, "each weight needs None, or an adapter"),
        ([Link((wide,), scale=scale)], x, "the shape of the product"),
    ]:
        with pytest.raises(ValueError, match=message):
            chain(x, links, backend=backend, residual=residual)
    with pytest.raises(ValueError, match="zero must be that of an earlier chain"):
        chain(x, [Link((wide,))], backend=backend, zero=np.zeros(1, np.int8))
