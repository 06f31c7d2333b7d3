"""The weights of jaxllm's own format: Orbax checkpoints that depend on neither the chip nor the mesh.

docs/saving.md describes the layout. It is written and read in pieces, since each piece of quantised weights
is held twice for a moment: in the saved order and in the kernel's.
"""

import contextlib
import functools
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxllm.checkpoint.formats.packed_ints import PackedInts, row_words
from jaxllm.checkpoint.orbax.manifest import Manifest
from jaxllm.checkpoint.tensors import in_pieces
from jaxllm.checkpoint.transfer import convert, fitting_sharding
from jaxllm.hub.files import MANIFEST, ORBAX_FOLDER
from jaxllm.lora import adapters
from jaxllm.model.assembly import unpack_linear
from jaxllm.model.linear import Linear, LinearSpec, Lora
from jaxllm.model.sharding import Axis, Placement
from jaxllm.model.specs import ArraySpec, Spec, describe, dimensions, weights, with_weights
from jaxllm.model.transformer import Model
from jaxllm.progress import progress
from jaxllm.quantization.rounding import ALREADY_QUANTIZED, Rounding, leaves_floats
from pallas_kernels.matmul import PackedWeight

Arrays = dict[str, Array]

_ONE_WRITER = threading.Lock()  # Orbax numbers its saves with one counter for the whole process.


@contextlib.contextmanager
def _orbax(folder: Path) -> Iterator[tuple[Any, Path]]:
    """A checkpointer, and a plain name for the folder of the pieces: Orbax reads patterns into a path."""
    import orbax.checkpoint as ocp  # Half a second that other formats need not wait for.

    with tempfile.TemporaryDirectory(prefix="jaxllm-") as links, ocp.StandardCheckpointer() as checkpointer:
        (link := Path(links, "checkpoint")).symlink_to(folder.absolute())
        yield checkpointer, link / ORBAX_FOLDER


def write_weights(model: Model, folder: Path) -> Manifest:
    own = weights(model)
    saved = ((path, _to_arrays(own[path], model.placement)) for path in progress(own, "Saving"))
    pieces = 0
    with _ONE_WRITER, _orbax(folder) as (checkpointer, root):
        for pieces, piece in enumerate(in_pieces(saved), 1):
            checkpointer.save(root / str(pieces), piece)
            checkpointer.wait_until_finished()
    quantized = {
        path: {"bits": each.weight.bits, "group_size": each.group_size}
        | ({} if each.weight.encoding == "int" else {"encoding": each.weight.encoding})
        for path, each in own.items()
        if isinstance(each, Linear) and isinstance(each.weight, PackedWeight) and each.group_size
    }
    return Manifest(
        pieces, quantized, {path: each.lora.scale for path, each in adapters(model).items() if each.lora}
    )


def _to_arrays(weight: Any, placement: Placement) -> Arrays:
    if not isinstance(weight, Linear):
        return {"weight": weight}
    arrays: dict[str, Any] = (
        _to_packed_ints(weight, placement) if weight.group_size else {"weight": weight.weight}
    )
    arrays |= {"bias": weight.bias, "order": weight.order}
    arrays |= {"lora_a": weight.lora.a, "lora_b": weight.lora.b} if weight.lora else {}
    return {name: array for name, array in arrays.items() if array is not None}


@functools.partial(jax.jit, static_argnums=1)
def _to_packed_ints(linear: Linear, placement: Placement) -> dict[str, Any]:
    codes = unpack_linear(linear, placement)
    words = jnp.vectorize(functools.partial(row_words, bits=codes.bits), signature="(o,i)->(o,w)")
    per_group = {"scales": codes.scales, "zeros": codes.zeros, "row_scales": codes.row_scales}
    return {"words": words(codes.values), **per_group}


def read_model(folder: Path, blueprint: Model, rounding: Rounding | None) -> Model:
    manifest, placement = Manifest.read(folder), blueprint.placement
    if rounding and not leaves_floats(manifest.roundings(blueprint)):
        raise ValueError(ALREADY_QUANTIZED)
    specs, restored = describe(blueprint, placement), {}
    with _open_pieces(folder, blueprint) as pieces:
        for restore in progress(pieces, "Loading"):
            for path, arrays in _by_path(restore(), manifest).items():
                weight = _from_arrays(arrays, specs[path], manifest.rounding(path), placement, rounding)
                if "lora_a" in arrays:
                    if path not in manifest.lora_scales:
                        raise ValueError(f"{folder / MANIFEST} is damaged")
                    weight = weight.replace(
                        lora=Lora(arrays["lora_a"], arrays["lora_b"], manifest.lora_scales[path])
                    )
                restored[path] = weight
    return with_weights(blueprint, restored)


def check_weights(folder: Path, blueprint: Model) -> None:
    with _open_pieces(folder, blueprint):
        pass


def _by_path(stored: dict[str, Arrays], manifest: Manifest) -> dict[str, Arrays]:
    found: dict[str, Arrays] = {}
    for key, arrays in stored.items():
        for name, array in arrays.items():
            path, name = manifest.locate(key, name)
            found.setdefault(path, {})[name] = array
    return found


@contextlib.contextmanager
def _open_pieces(folder: Path, blueprint: Model) -> Iterator[Sequence[Callable[[], dict[str, Arrays]]]]:
    """Opens every array and checks its shape. Gives the function that restores each piece."""
    manifest, placement = Manifest.read(folder), blueprint.placement
    specs = describe(blueprint, placement)
    missing, pieces = dict(specs), []

    def read(operation: Any, piece: Path, *arguments: Any) -> Any:
        try:
            return operation(piece, *arguments)
        except Exception as error:  # TensorStore's failures reach here as plain Exceptions.
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            name = folder / ORBAX_FOLDER / piece.name
            raise ValueError(f"{name} is missing, cut off or damaged: {str(error)[:200]}") from error

    with _orbax(folder) as (checkpointer, root):
        for number in range(1, manifest.pieces + 1):
            stored = read(lambda piece: checkpointer.metadata(piece).item_metadata.tree, root / str(number))
            targets = {
                key: {
                    name: _target(*manifest.locate(key, name), array, specs, placement)
                    for name, array in arrays.items()
                }
                for key, arrays in stored.items()
            }
            for path in _by_path(stored, manifest):
                missing.pop(path, None)
            pieces.append(functools.partial(read, checkpointer.restore, root / str(number), targets))
        if missing:
            raise ValueError(f"the checkpoint has no {next(iter(missing))}")
        yield pieces


def _target(
    path: str, name: str, stored: Any, specs: dict[str, Spec], placement: Placement
) -> jax.ShapeDtypeStruct:
    """Where one of a weight's arrays is to be restored."""
    if path not in specs:
        raise ValueError(f"the checkpoint has {path}, for which its configuration has no place")
    spec = specs[path]
    sizes, axes = dimensions(spec)[::-1] if isinstance(spec, ArraySpec) else _dimensions_of(name, spec)
    fits = (size in (None, found) for size, found in zip(sizes, stored.shape, strict=True))
    if len(sizes) != len(stored.shape) or not all(fits):
        needed = list(dimensions(spec)[1])
        raise ValueError(
            f"{path}.{name} has shape {list(stored.shape)}, but the configuration needs {needed}"
        )
    sharding = fitting_sharding(stored.shape, placement, *axes)
    return jax.ShapeDtypeStruct(stored.shape, stored.dtype, sharding=sharding)


def _dimensions_of(name: str, spec: LinearSpec) -> tuple[tuple[int | None, ...], tuple[Axis | None, ...]]:
    """The sizes of one of a projection's arrays, where the spec fixes them, and its logical axes."""
    (outputs, inputs), free = zip(spec.shape, spec.axes, strict=True), (None, None)
    known: dict[str, list[Any]] = {
        "weight": [outputs, inputs],
        "words": [outputs, (None, spec.axes[1])],
        "bias": [outputs],
        "order": [inputs],
        "lora_a": [free, inputs],
    }
    sizes, axes = zip(*known.get(name, [outputs, free]), strict=True)
    return spec.stacked(*sizes), spec.stacked_axes(*axes)


def _from_arrays(
    arrays: Arrays,
    spec: Spec,
    quantized: Rounding | None,
    placement: Placement,
    rounding: Rounding | None,
) -> Any:
    if isinstance(spec, ArraySpec):
        return convert([arrays["weight"]], spec, placement, None) if spec.table else arrays["weight"]
    if quantized:
        packed = arrays["words"], arrays["scales"], arrays.get("zeros")
        encoding, row_scales = quantized.encoding, arrays.get("row_scales")
        stored = PackedInts(*packed, "rows", quantized.bits, quantized.group_size, None, encoding, row_scales)
        linear = convert(stored, spec, placement, None)
    else:
        linear = convert([arrays["weight"]], spec, placement, None if spec.exact else rounding)
    return linear.replace(bias=arrays.get("bias"), order=arrays.get("order"))
