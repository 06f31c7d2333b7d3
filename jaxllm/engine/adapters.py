"""The adapters that requests choose among. Each has a slot in one stacked adapter on every projection."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxllm.checks import check_count, must_be
from jaxllm.errors import InputError
from jaxllm.lora import adaptable, adapters, check_only_lora, is_adapted
from jaxllm.model.linear import Lora
from jaxllm.model.sharding import no_context_mesh
from jaxllm.model.transformer import Model, check_whole

MOST_ADAPTERS = 256

Factors = tuple[Float[np.ndarray, "rank inputs"], Float[np.ndarray, "outputs rank"]]


@dataclasses.dataclass(eq=False)
class LoadedAdapter:
    name: str
    slot: int
    salt: bytes  # For its pages' names. No other has it, even under the same name or in the same slot.
    factors: dict[str, Factors]  # On the host, by the projections' paths, with the scale in the second.
    replaced: bool = False  # It was removed, and its slot has gone to another.


class AdapterSlots:
    """Their number and rank are fixed, so that no program depends on which adapters they hold."""

    def __init__(self, model: Model, count: int, rank: int) -> None:
        check_count("max_adapters", count, MOST_ADAPTERS)
        check_count("max_adapter_rank", rank, 1024)
        self.count, self._rank = count, rank
        self.named: dict[str, LoadedAdapter] = {}
        self.stacked: dict[str, Lora] = {}  # On the device, once there has been an adapter.
        self._placement, self._has_own = model.placement, is_adapted(model)
        self._specs = {path: spec for path, spec in adaptable(model).items() if not spec.experts}
        self._slots: list[LoadedAdapter | None] = [None] * count
        self._serials = itertools.count()

    def find(self, name: str | None) -> LoadedAdapter | None:
        named = self.named
        if name is not None and not (isinstance(name, str) and name in named):
            raise must_be(
                "adapter", f"None or one that was added ({', '.join(named) or 'there are none'})", name
            )
        return None if name is None else named[name]

    def read(self, adapted: Model) -> dict[str, Factors]:
        check_whole(adapted)
        if self._has_own:
            raise ValueError(
                "the model has an adapter of its own; to choose among several, start from its base"
            )
        check_only_lora(adapted, "requests cannot choose it: load it alone, with adapter=")
        if not (linears := adapters(adapted)):
            raise ValueError("this model has no adapters")
        factors = {}
        for path, linear in linears.items():
            if linear.experts:
                raise ValueError(
                    f"the adapter is on experts ({path}), so requests cannot choose it: give LLM the model "
                    "that has it, as load(adapter=) returns it, or adapt only attention"
                )
            lora: Any = linear.lora
            a, b = np.asarray(lora.a, np.float32), np.asarray(lora.b, np.float32) * lora.scale
            if path not in self._specs or (len(b), a.shape[1]) != self._specs[path].shape:
                raise ValueError(f"the adapter is for another model: its {path} does not fit")
            if len(a) > self._rank:
                raise InputError.of_option(
                    "max_adapter_rank", f"is {self._rank}, but {path} has rank {len(a)}"
                )
            with np.errstate(over="ignore"):
                factors[path] = a.astype(self._placement.dtype), b.astype(self._placement.dtype)
            # Other requests multiply it by zero, which would not hide a NaN.
            if not all(np.isfinite(each).all() for each in factors[path]):
                raise ValueError(f"the adapter's {path} is not finite in {self._placement.dtype.name}")
        return factors

    def place(self, name: str, factors: dict[str, Factors], in_use: Collection[Any]) -> LoadedAdapter:
        """Gives it a slot: an empty one, or else that of a removed adapter which is not `in_use`."""
        if not (isinstance(name, str) and name) or name in self.named:
            raise must_be("name", "a string that no other adapter has", name)
        taken = {*self.named.values(), *in_use} - {None}
        free = [slot for slot, held in enumerate(self._slots) if held not in taken]
        if not free:
            advice = "remove an adapter, and let its requests end"
            raise InputError.of_option("max_adapters", f"is {self.count}, and that many are in use; {advice}")
        slot = min(free, key=lambda slot: self._slots[slot] is not None)
        if old := self._slots[slot]:
            old.replaced = True
        adapter = self._slots[slot] = LoadedAdapter(name, slot, b" adapter %d" % next(self._serials), factors)
        return adapter

    @no_context_mesh()
    def stack(self) -> dict[str, Lora]:
        """On the host, so that nothing is compiled."""
        placement, stacked = self._placement, {}
        for path, spec in self._specs.items():
            (outputs, inputs), ranks = spec.shape, self.count * self._rank
            a, b = np.zeros((ranks, inputs), placement.dtype), np.zeros((outputs, ranks), placement.dtype)
            for adapter in self._slots:
                if adapter and (own := adapter.factors.get(path)):
                    rows = slice(first := adapter.slot * self._rank, first + len(own[0]))
                    a[rows], b[:, rows] = own
            shardings = jax.tree.map(
                lambda axes: jax.NamedSharding(placement.mesh, axes), spec.lora_specs(placement, 1.0)
            )
            stacked[path] = jax.device_put(Lora(a, b, 1.0), shardings)  # type: ignore[arg-type]
        return jax.block_until_ready(stacked)


def greatest_rank(models: Mapping[str, Model]) -> int:
    linears = (linear for model in models.values() for linear in adapters(model).values())
    return max((linear.lora.a.shape[-2] for linear in linears if linear.lora), default=0)
