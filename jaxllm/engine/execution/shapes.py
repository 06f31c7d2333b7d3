"""The few shapes that programs are compiled for, and which of them a step uses."""

import bisect
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

from jaxllm.engine.execution.packing import ForwardShape
from jaxllm.engine.limits import BUCKETS, MAX_DRAFTS, Limits, verify_sizes
from jaxllm.engine.options import MAX_TOP_LOGPROBS, Features
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling.multi_step import may_share_launch
from jaxllm.engine.scheduling.plan import Step

_SMALLEST_MIXED = 32
# Reading shared pages together takes one more launch a layer, which fewer sequences or tokens do not repay.
_FEWEST_SHARERS, _SHORTEST_SHARED = 32, 256
# A copy within the program arrives 0.4 ms sooner, but the next step waits for it. Few rows gain by that.
_MOST_ROWS_TO_HOST = 8
_FEWEST_RANKED = 32  # One program then serves all that the server allows.


class SampleShape(NamedTuple):
    """The shape of a draw. Only ids below `vocab` are drawn, and `top` of the likeliest are reported."""

    rows: int
    features: Features
    top: int
    vocab: int
    max_batch: int
    verifies: bool = False  # Some of its rows follow drafts.
    to_host: bool = False  # The program itself copies its results there.
    masked: bool = False  # The host says which tokens each row may take.


class MultiStepShape(NamedTuple):
    """Of several decoding steps in one program."""

    forward: ForwardShape
    sample: SampleShape


class ScoreShape(NamedTuple):
    rows: int
    top: int = 1


class PoolShape(NamedTuple):
    """Sums over the first `rows` of a step's hidden states, one for each of `sequences`."""

    rows: int
    sequences: int


Chore = Literal["copy", "clear_history", "write_history"]
Program = ForwardShape | SampleShape | MultiStepShape | ScoreShape | PoolShape | Chore


class Shapes:
    """Shapes depend on a step's plans, never on what is compiled, so a call always gives the same bits."""

    def __init__(
        self,
        limits: Limits,
        vocab: int,
        can_share: bool,
        one_gpu: bool = False,
        multi_step: bool = False,
    ) -> None:
        def forwards(smallest: int, largest: int, decode: bool) -> list[ForwardShape]:
            sizes = [size for size in BUCKETS if smallest <= size < largest] + [largest]
            return [ForwardShape.of(limits, size, decode) for size in sizes]

        sizes = verify_sizes(limits.max_batch, limits.max_batch_tokens) if limits.speculates else {}
        self.verifying = [ForwardShape.of(limits, size, short_batch=batch) for size, batch in sizes.items()]
        self._decode = forwards(1, limits.max_batch, decode=True)
        self._mixed = forwards(_SMALLEST_MIXED, limits.max_batch_tokens, decode=False)
        self._sharing = {
            shape: shape._replace(shares_pages=True)
            for shape in self._decode
            if can_share and not limits.groups[0].window and shape.tokens >= _FEWEST_SHARERS
        }
        self._one_gpu, self._loops = one_gpu, multi_step
        self._vocab = vocab
        self.adapter_slots = 0  # Until there has been an adapter.
        self._shared_column = (_SHORTEST_SHARED - 1) // limits.page_size * limits.groups[0].tables

    def forward(self, step: Step) -> ForwardShape:
        """The smallest that holds each replica's plan."""
        tokens, shapes = 0, self._decode
        for plan in step:
            tokens = max(tokens, plan.tokens)
            shapes = shapes if plan.only_decodes else self._mixed
        speculative = shapes is self._mixed and any(plan.speculative for plan in step)
        if speculative and all(plan.only_short_runs for plan in step):
            sequences = max(len(plan.chunks) for plan in step)
            shapes = [shape for shape in self.verifying if shape.holds(sequences, tokens)] or shapes
        shape = _smallest(shapes, max(tokens, step[0].fewest_rows) if shapes is self._decode else tokens)
        if shape in self._sharing and any(plan.shares_page(self._shared_column) for plan in step):
            shape = self._sharing[shape]
        return self._for_requests_of(step, shape)

    def sample(self, step: Step) -> SampleShape | None:
        drawn: list[GenerationRequest] = []
        rows = step[0].fewest_rows
        for plan in step:
            drawn += plan.draws
            rows = max(rows, len(plan.draws))
        if not drawn:
            return None
        features = max([request.features for request in drawn])
        top = max([request.top_count for request in drawn]) if features == Features.ALL else 0
        verifies = any(plan.drafts for plan in step)
        shape = self.forward(step) if verifies else _smallest(self._decode, rows)
        return self._sample(shape.tokens, features, top, verifies, any([each.constraint for each in drawn]))

    def score(self, rows: int, top: int) -> ScoreShape:
        ranked = 1 if top <= 1 else max(_FEWEST_RANKED, 1 << (top - 1).bit_length())
        return ScoreShape(_smallest(self._mixed, rows).tokens, min(ranked, self._vocab))

    def pool(self, rows: int) -> PoolShape:
        shape = _smallest(self._mixed, rows)
        return PoolShape(shape.tokens, shape.sequences)

    def multi_step(self, step: Step) -> MultiStepShape | None:
        sample = self.sample(step) if any(plan.counts for plan in step) else None
        return sample and self._multi_step(self.forward(step), sample)

    def needed(self, step: Step) -> list[Program]:
        multi_step = self.multi_step(step)
        needed: list[Program] = [multi_step] if multi_step else [self.forward(step)]
        if not multi_step and (sample := self.sample(step)):
            needed.append(sample)
        if any(plan.copies for plan in step):
            needed.append("copy")
        if any(request.sampling.adjusts_logits for plan in step for request in plan.draws):
            needed += ["clear_history", "write_history"]
        return needed

    def needed_next(self, step: Step) -> list[Program]:
        """The decode pass that is likely to follow, to be compiled beside this step's and not after it."""
        continuing = [[r for r in plan.draws if r.length < r.max_length] for plan in step]
        if not any(continuing):
            return []
        return [self._for_requests_of(step, _smallest(self._decode, max(map(len, continuing))))]

    def smaller(self, step: Step) -> Iterator[Program]:
        """What the sequences of a decoding step need as they stop one by one."""
        size, sample = self.forward(step).tokens, self.sample(step)
        for plain in reversed(self._decode):
            shape = self._for_requests_of(step, plain)
            if sample and shape.tokens < size:
                own = self._sample(shape.tokens, sample.features, masked=sample.masked)
                if self._loops and not own.masked and may_share_launch(shape.tokens):
                    yield self._multi_step(shape, own)
                else:
                    yield from (shape, own)

    def all(self) -> list[Program]:
        return [
            *self.generating(Features, masked=True),
            *self._also_adapted(self._multi_steps()),
            *(ScoreShape(shape.tokens) for shape in self._mixed),
            *self.embedding(),
        ]

    def embedding(self) -> list[Program]:
        """All that a model with no head can run. A step of one token a prompt has a decoding shape."""
        forwards = self._also_adapted([*self._decode, *self._mixed, *self._sharing.values()])
        return [*forwards, *(self.pool(shape.tokens) for shape in self._mixed)]

    def _multi_steps(self) -> list[MultiStepShape]:
        return [
            self._multi_step(shape, self._sample(shape.tokens, kind))
            for shape in (*self._decode, *self._sharing.values())
            if self._loops and may_share_launch(shape.tokens)
            for kind in Features
        ]

    def generating(
        self,
        kinds: Iterable[Features],
        sequences: int = sys.maxsize,
        tokens: int = sys.maxsize,
        *,
        masked: bool = False,
        routes: Iterable[bool] = (False,),
    ) -> list[Program]:
        """Whatever these kinds of draws can need, with no more sequences and tokens than these."""

        def leading(shapes: list[ForwardShape], tokens: int) -> list[ForwardShape]:
            return shapes[: bisect.bisect_left(shapes, (tokens,)) + 1]

        decode, verifying = (
            leading(self._decode, sequences),
            leading(self.verifying, sequences * (MAX_DRAFTS + 1)),
        )
        sharing = [self._sharing[shape] for shape in decode if shape in self._sharing]
        samples = [
            self._sample(shape.tokens, kind, verifies=shape.short, masked=masks)
            for kind in kinds
            for masks in {False, masked}
            for shape in decode + verifying
        ]
        plain = [*decode, *leading(self._mixed, tokens), *verifying, *sharing]
        forwards = self._also_adapted([shape._replace(routes=wanted) for wanted in routes for shape in plain])
        return [*forwards, *samples, *get_args(Chore)]

    def _for_requests_of(self, step: Step, shape: ForwardShape) -> ForwardShape:
        if self.adapter_slots and any(chunk.request.adapter for plan in step for chunk in plan.chunks):
            shape = shape._replace(adapters=self.adapter_slots)
        for plan in step:
            if plan.spans:
                return shape._replace(routes=True)
        return shape

    def _also_adapted(self, shapes: Sequence[ForwardShape | MultiStepShape]) -> list[Program]:
        def adapted(shape: Any) -> Any:
            if isinstance(shape, MultiStepShape):
                return shape._replace(forward=adapted(shape.forward))
            return shape._replace(adapters=self.adapter_slots)

        return [*shapes, *map(adapted, shapes if self.adapter_slots else ())]

    def _multi_step(self, forward: ForwardShape, sample: SampleShape) -> MultiStepShape:
        """Results in a new array on the device would move the loop's scratch space at every launch."""
        return MultiStepShape(forward, sample._replace(to_host=self._one_gpu))

    def _sample(
        self, rows: int, features: Features, top: int = 0, verifies: bool = False, masked: bool = False
    ) -> SampleShape:
        features = Features.ALL if masked and features else features  # For fewer programs.
        top = min(max(top, MAX_TOP_LOGPROBS), self._vocab) if features == Features.ALL else 0
        to_host = self._one_gpu and rows <= _MOST_ROWS_TO_HOST
        return SampleShape(
            rows, features, top, self._vocab, self._decode[-1].max_batch, verifies, to_host, masked
        )


def _smallest(shapes: list[ForwardShape], tokens: int) -> ForwardShape:
    return shapes[bisect.bisect_left(shapes, (tokens,))]
