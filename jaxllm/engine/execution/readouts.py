"""Launches the programs that score or pool a step's hidden states, for requests that draw nothing."""

from collections.abc import Callable
from typing import cast

import numpy as np
from jaxtyping import Array, Int32

from jaxllm.engine.execution.launched import Readout
from jaxllm.engine.execution.shapes import Program, Shapes
from jaxllm.engine.request import EmbedRequest, ScoreRequest
from jaxllm.engine.scheduling.plan import Chunk

Run = Callable[[Program, Int32[np.ndarray, "rows 2"]], Array]


def launch_readouts(wanted: list[list[Chunk]], shapes: Shapes, run: Run) -> list[Readout]:
    """`wanted` has each replica's chunks."""
    readouts = []
    for kind, launch in ((ScoreRequest, _score), (EmbedRequest, _pool)):
        if any(own := [[chunk for chunk in chunks if isinstance(chunk.request, kind)] for chunks in wanted]):
            readouts.append(launch(own, shapes, run))
    return readouts


def _score(wanted: list[list[Chunk]], shapes: Shapes, run: Run) -> Readout:
    top = max(cast(ScoreRequest, chunk.request).top for chunks in wanted for chunk in chunks)
    shape = shapes.score(max(sum(chunk.size for chunk in chunks) for chunks in wanted), top)
    packed, parts = np.zeros((len(wanted) * shape.rows, 2), np.int32), []
    for replica, chunks in enumerate(wanted):
        place = replica * shape.rows
        for request, start, size, row in chunks:
            scoring, rows = cast(ScoreRequest, request), slice(place, place := place + size)
            packed[rows].T[:] = range(row, row + size), scoring.targets(start, size)
            parts.append((scoring, start, size, rows))
    return Readout("logits", run(shape, packed), parts)


def _pool(wanted: list[list[Chunk]], shapes: Shapes, run: Run) -> Readout:
    shape = shapes.pool(max(chunk.row + chunk.size for chunks in wanted for chunk in chunks))
    spans, parts = np.zeros((len(wanted) * shape.sequences, 2), np.int32), []
    for replica, chunks in enumerate(wanted):
        for place, (request, start, size, row) in enumerate(chunks, replica * shape.sequences):
            spans[place] = row, row + size
            parts.append((cast(EmbedRequest, request), start, size, slice(place, place + 1)))
    return Readout("hidden states", run(shape, spans), parts)
