"""Launches the scheduler's plans on the device."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from jaxllm.cache.groups import one_layer_a_pool
from jaxllm.cache.pages import Pages, allocate_pages, by_layer
from jaxllm.engine.execution.allocator_padding import AllocatorPadding
from jaxllm.engine.execution.compile_queue import background_has_these_settings
from jaxllm.engine.execution.compiler import Compiler
from jaxllm.engine.execution.foresight import foresee
from jaxllm.engine.execution.launched import Launched, Readout
from jaxllm.engine.execution.layer_groups import on_one_gpu
from jaxllm.engine.execution.masks import make_masks
from jaxllm.engine.execution.packing import Draw, pack_draws
from jaxllm.engine.execution.penalties import History, empty_history, entries_of
from jaxllm.engine.execution.programs import (
    COPIES_AT_ONCE,
    ENTRIES_AT_ONCE,
    SLOTS_AT_ONCE,
    Hidden,
    Leaves,
    without_layers,
)
from jaxllm.engine.execution.readouts import launch_readouts
from jaxllm.engine.execution.shapes import Program, SampleShape, Shapes
from jaxllm.engine.limits import MAX_DRAFTS, Limits
from jaxllm.engine.options import Features
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling.plan import Step
from jaxllm.engine.scheduling.rehearsal import can_rehearse
from jaxllm.engine.scheduling.replicas import Replicas
from jaxllm.lora import with_adapters
from jaxllm.model.assembly import with_rounded_adapters
from jaxllm.model.hooks.steering import Steer, unsteered
from jaxllm.model.linear import Lora
from jaxllm.model.sharding import no_context_mesh
from jaxllm.model.transformer import Model
from pallas_kernels.backend import GPU_BACKENDS


class Runner:
    """Owns the engine's device memory. No step waits for the device."""

    _hidden: Hidden | None

    def __init__(
        self,
        model: Model,
        limits: Limits,
        vocab: int,
        multi_step: bool = False,
        replicas: Replicas | None = None,
        steer: Steer = unsteered,
    ) -> None:
        """With the `replicas` that plan its steps, it compiles their programs ahead of need."""
        self._limits, self._vocab, self._mesh, self._replicas = limits, vocab, model.mesh, replicas
        self.shapes = Shapes(limits, vocab, model.kernels in GPU_BACKENDS, on_one_gpu(model), multi_step)
        self._stacked: Mapping[str, Lora] = {}
        self._steer = steer
        self.release()
        pages = self._allocate_pages(model)
        self.compiler = Compiler(self._take_weights(model), pages, limits, vocab)
        self._allocate_state()

    @property
    def ready(self) -> bool:
        return self._hidden is not None

    def borrow(self, model: Model) -> None:
        self._take_weights(model)
        if not self._pages:
            self._allocate_pages(model)
        if self._hidden is None:
            self._allocate_state()

    def use_adapters(self, stacked: Mapping[str, Lora], slots: int, model: Model | None) -> None:
        """For the steps whose requests choose any. Without a `model`, from the next `borrow` on."""
        self._stacked, self.shapes.adapter_slots = stacked, slots
        if model is not None:
            self._take_weights(model)

    def release(self) -> None:
        self._weights: Leaves = ()
        self._without_layers: Leaves = ()
        self._adapted: Leaves = ()
        self._copied: Leaves = ()
        self._pages: Leaves = ()
        self._hidden, self._padding = None, AllocatorPadding(self._mesh)
        self._history: History | None = None
        # For each replica, the previous draw's requests, in the order of its rows.
        self._draws: list[dict[GenerationRequest, Draw]] = [{} for _ in range(self._limits.replicas)]

    def allocate_history(self) -> History:
        if self._history is None:
            self._history = empty_history(self._limits.max_batch, self._vocab, zeros=self._zeros)
        return self._history

    def launch(self, step: Step) -> Launched:
        if any(array.is_deleted() for array in self._copied):  # Or a trainer would sample from stale copies.
            raise ValueError("an adapter was donated or deleted")
        multi_step = self.shapes.multi_step(step)
        forward, sample = multi_step or (self.shapes.forward(step), self.shapes.sample(step))
        if (multi_step or forward) not in self.compiler:
            self._start_compiling(step)
        packed, weights = (
            forward.pack(step, self._draws),
            self._adapted if forward.adapters else self._weights,
        )
        self._padding.keep(packed[0].nbytes)
        for pairs in _in_rounds([plan.copies for plan in step], COPIES_AT_ONCE, (0, -1)):
            self._pages = self.compiler["copy"](self._pages, pairs)
        if multi_step:
            history, draws = self._before_drawing(step, multi_step.sample)
            program = self.compiler[multi_step]
            self._pages, *drawn, own = program(weights, self._pages, history, self._previous, packed, draws)
            results = self._after_drawing(multi_step.sample, *drawn)
            return Launched(step, results, (), jax.copy_to_host_async([own]) if forward.routes else ())
        state = self._pages, self._hidden, self._previous
        self._pages, self._hidden, *by_group = self.compiler[forward](weights, *state, packed)
        routed = jax.copy_to_host_async(by_group) if forward.routes else ()
        if sample and sample.masked:
            return Launched(
                step, None, self._read_out(step), routed, functools.partial(self._draw, step, sample)
            )
        return Launched(step, self._draw(step, sample) if sample else None, self._read_out(step), routed)

    @no_context_mesh()
    def _take_weights(self, model: Model) -> Model:
        """Gives the model as its programs see it."""
        launched = self._steer(rounded := with_rounded_adapters(model))
        self._weights = tuple(jax.tree.leaves(launched))
        self._without_layers = tuple(jax.tree.leaves(without_layers(launched)))
        pairs = zip(jax.tree.leaves(model), jax.tree.leaves(rounded), strict=True)
        self._copied = tuple(given for given, own in pairs if given is not own)
        if self._stacked:
            self.compiler.expect_adapters(adapted := self._steer(with_adapters(model, self._stacked)))
            self._adapted = tuple(jax.tree.leaves(adapted))
        return launched

    def _allocate_state(self) -> None:
        self._hidden = self.compiler.hidden(self._zeros)
        # Anew, since the result of a failed step would fail every step that takes it.
        nothing_drawn = np.zeros((self._limits.replicas * self._limits.max_batch, 2), np.int32)
        self._previous = jax.device_put(nothing_drawn, self.compiler.by_replica)

    def _start_compiling(self, step: Step) -> None:
        """What it needs now, and what later steps will."""
        self.compiler.start(self.shapes.needed(step))
        if self._replicas and can_rehearse(self._replicas) and background_has_these_settings():
            self.compiler.start_in_background(foresee(step, self._replicas, self.shapes))
        else:
            self.compiler.start(self.shapes.needed_next(step))

    @no_context_mesh()
    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """With a part of this shape on each replica."""
        return jnp.zeros(
            (self._limits.replicas * shape[0], *shape[1:]), dtype, device=self.compiler.by_replica
        )

    @no_context_mesh()
    def _allocate_pages(self, model: Model) -> Pages:
        limits, axes = self._limits, model.placement.data_axes
        owners = one_layer_a_pool(model, limits.groups)
        counts = by_layer(owners, limits.replicas * limits.pool_size, limits.replicas * limits.state_slots)
        drafts = MAX_DRAFTS * limits.speculates
        pages = allocate_pages(owners, counts, limits.page_size, limits.kv_dtype, axes, drafts)
        self._pages = tuple(jax.tree.leaves(jax.block_until_ready(pages)))  # It raises if memory ran out.
        return pages

    def _prepare_draws(
        self, replica: int, requests: Collection[GenerationRequest]
    ) -> dict[GenerationRequest, int]:
        """A request keeps its slot of the history while it is in every draw. Returns those newly given."""
        before, nowhere = self._draws[replica], self._limits.max_batch
        kept, given = {request: before[request] for request in requests if request in before}, {}
        if len(kept) < len(requests):
            taken = {draw.slot for draw in kept.values()}
            free = (slot for slot in range(nowhere) if slot not in taken)
            given = {r: next(free) for r in requests if r not in kept and r.sampling.adjusts_logits}
            kept = {r: kept.get(r) or Draw.of(r, given.get(r, nowhere)) for r in requests}
        self._draws[replica] = kept
        return given

    def _start_histories(self, given: list[dict[GenerationRequest, int]]) -> None:
        nowhere = self._limits.max_batch
        for slots in _in_rounds([list(own.values()) for own in given], SLOTS_AT_ONCE, nowhere):
            self._history = self.compiler["clear_history"](self.allocate_history(), slots)
        entries = [
            np.vstack([np.empty((0, 4), np.float32), *map(entries_of, own, own.values())]) for own in given
        ]
        for some in _in_rounds(entries, ENTRIES_AT_ONCE, (nowhere, 0, 0, 0), np.float32):
            self._history = self.compiler["write_history"](self._history, some)

    def _draw(self, step: Step, sample: SampleShape) -> Int32[Array, "rows columns"]:
        (history, packed), masks = self._before_drawing(step, sample), None
        if sample.masked:
            masks = make_masks(step, sample.rows, sample.vocab)
            self._padding.keep(masks.nbytes // len(step))
        drawn = self.compiler[sample](self._without_layers, history, self._hidden, packed, masks)
        return self._after_drawing(sample, *drawn)

    def _before_drawing(
        self, step: Step, sample: SampleShape
    ) -> tuple[History | None, Int32[np.ndarray, "rows fields"]]:
        if any(given := [self._prepare_draws(replica, plan.draws) for replica, plan in enumerate(step)]):
            self._start_histories(given)
        packed = pack_draws(step, self._draws, sample.rows, self._limits.max_batch)
        self._padding.keep(packed.nbytes // len(step))
        return self.allocate_history() if sample.features == Features.ALL else None, packed

    def _after_drawing(
        self, sample: SampleShape, history: History | None, previous: Array, results: Array
    ) -> Array:
        self._history, self._previous = history or self._history, previous
        if not sample.to_host:
            results.copy_to_host_async()
        return results

    def _read_out(self, step: Step) -> Sequence[Readout]:
        wanted = [plan.read_out() for plan in step]
        return launch_readouts(wanted, self.shapes, self._run_on_states) if any(wanted) else ()

    def _run_on_states(self, program: Program, packed: Int32[np.ndarray, "rows 2"]) -> Array:
        results = self.compiler[program](self._without_layers, self._hidden, packed)
        results.copy_to_host_async()
        return results


def _in_rounds(parts: list[Any], size: int, filler: Any, dtype: Any = np.int32) -> Iterator[np.ndarray]:
    """Arrays that have `size` rows of each replica's part."""
    for first in range(0, max(map(len, parts)), size):
        rows = np.full((len(parts), size, *np.shape(filler)), filler, dtype)
        for own, part in zip(rows, parts, strict=True):
            if len(some := part[first : first + size]):
                own[: len(some)] = some
        yield np.concatenate(rows)
