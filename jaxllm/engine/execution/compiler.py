"""Lowering and compiling the engine's programs, from the shapes of their arguments."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxllm.cache.pages import Pages
from jaxllm.engine.execution import programs
from jaxllm.engine.execution.compile_queue import CompileQueue
from jaxllm.engine.execution.layer_groups import GroupedLayers, count_layer_groups, layer_group
from jaxllm.engine.execution.packing import DRAW, ForwardShape
from jaxllm.engine.execution.penalties import clear, empty_history, write
from jaxllm.engine.execution.shapes import MultiStepShape, PoolShape, Program, SampleShape, ScoreShape
from jaxllm.engine.limits import Limits
from jaxllm.engine.options import Features
from jaxllm.model.sharding import no_context_mesh
from jaxllm.model.transformer import Model
from pallas_kernels.backend import GPU_BACKENDS
from pallas_kernels.padding import cdiv

# Steps of one launch are a loop, and so is XLA's attention. By default a GPU asks the host at each turn.
_IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
# What the kernels leave to XLA, cuBLAS does as fast without being timed.
_NO_AUTOTUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def describe_arrays(tree: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(map(_describe, jax.tree.leaves(tree)))


def _describe(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)


class Compiler(CompileQueue):
    """Holds executables and the shapes of their arguments, but no arrays."""

    def __init__(self, model: Model, pages: Pages, limits: Limits, vocab: int) -> None:
        super().__init__()
        self._placement = model.placement
        on_gpu = model.mesh.devices.flat[0].platform == "gpu"
        self._options: dict[str, Any] = {"xla_gpu_enable_command_buffer": _IN_GRAPHS} if on_gpu else {}
        if model.kernels in GPU_BACKENDS:
            self._options |= _NO_AUTOTUNING
        self.by_replica = NamedSharding(model.mesh, PartitionSpec(model.placement.data_axes))
        self._model, self._pages = jax.tree.map(_describe, (model, pages))
        self._adapted = self._model
        self._layer_groups = count_layer_groups(model, limits.groups)
        rest = programs.without_layers(model)
        self._without_layers = jax.tree.structure(rest), describe_arrays(rest)
        self._states = (limits.max_batch_tokens, model.config.hidden_size), model.placement.stream_dtype
        self._max_batch, self._vocab, self._first_slot = limits.max_batch, vocab, limits.pool_size

    def hidden(self, make: Callable[[tuple[int, ...], Any], Any]) -> programs.Hidden:
        """Of arrays that `make` gives for one replica's shape and a dtype."""
        return programs.Hidden(make(*self._states), make(self._states[0][:1], np.int32))

    def expect_adapters(self, adapted: Model) -> None:
        self._adapted = jax.tree.map(_describe, adapted)

    def _model_of(self, shape: ForwardShape) -> Model:
        return self._adapted if shape.adapters else self._model

    def _in_layer_groups(self, program: ForwardShape) -> bool:
        """Not for decoding, whose launch the step before hides: layer groups take the host longer in all."""
        return self._layer_groups > 1 and not (program.decode or program.short)

    def _finish(self, program: Program, lowered: jax.stages.Lowered) -> Callable[..., Any]:
        compiled = lowered.compile(self._options)
        if isinstance(program, ForwardShape) and self._in_layer_groups(program):
            return GroupedLayers(compiled, self._model_of(program), self._pages, self._layer_groups)
        return compiled

    @no_context_mesh()
    def _lower(self, program: Program) -> jax.stages.Lowered:
        def array(shape: tuple[int, ...], dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
            whole = (self._placement.replicas * shape[0], *shape[1:])
            return jax.ShapeDtypeStruct(whole, dtype, sharding=self.by_replica)

        def drawing(sample: SampleShape) -> tuple[Any, jax.ShapeDtypeStruct]:
            tables = history if sample.features == Features.ALL else None
            return tables, array((sample.rows, DRAW.itemsize // 4))

        hidden, previous = self.hidden(array), array((self._max_batch, 2))
        history = empty_history(self._max_batch, self._vocab, zeros=array)
        match program:
            case ForwardShape():
                inputs = hidden, previous, array((1, program.size))
                run, count = (
                    (programs.forward_layer_group, self._layer_groups)
                    if self._in_layer_groups(program)
                    else (programs.forward, 1)
                )
                own = layer_group(self._model_of(program), self._pages, 0, count)
                trees = tuple(map(jax.tree.structure, own))
                return run.lower(program, trees, *map(describe_arrays, own), *inputs)
            case SampleShape():
                tables, draws = drawing(program)
                masks = array((program.rows, cdiv(program.vocab, 32))) if program.masked else None
                return programs.sample.lower(program, *self._without_layers, tables, hidden, draws, masks)
            case MultiStepShape(forward, sample):
                (tables, draws), own = drawing(sample), (self._model_of(forward), self._pages)
                given = *map(describe_arrays, own), tables, previous, array((1, forward.size)), draws
                return programs.multi_step.lower(program, tuple(map(jax.tree.structure, own)), *given)
            case ScoreShape(rows, top):
                return programs.score.lower(top, *self._without_layers, hidden, array((rows, 2)))
            case PoolShape(rows, sequences):
                return programs.sum_states.lower(rows, *self._without_layers, hidden, array((sequences, 2)))
            case "copy":
                pairs = array((programs.COPIES_AT_ONCE, 2))
                static = self._placement, jax.tree.structure(self._pages), self._first_slot
                return programs.copy.lower(*static, describe_arrays(self._pages), pairs)
            case "clear_history":
                slots = array((programs.SLOTS_AT_ONCE,))
                return programs.change_history.lower(clear, self._placement, history, slots)
            case "write_history":
                entries = array((programs.ENTRIES_AT_ONCE, 4), np.float32)
                return programs.change_history.lower(write, self._placement, history, entries)
