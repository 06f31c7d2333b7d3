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
from jaxtyping import Array

from jaxllm.checkpoint.files import MANIFEST, ORBAX_FOLDER, in_pieces, read_json
from jaxllm.checkpoint.transfer import convert, fitting_sharding
from jaxllm.checkpoint.words import Words, row_words
from jaxllm.lora import adapters
from jaxllm.model.assembly import assemble, disassemble, specs_by_path, unpack_linear
from jaxllm.model.config import Config
from jaxllm.model.parameters import Linear, LinearSpec, Lora, Model, Norm, NormSpec, Spec, TableSpec
from jaxllm.model.placement import Placement
from jaxllm.progress import progress
from jaxllm.quantization.rounding import ALREADY_QUANTIZED, Rounding
from pallas_kernels.matmul import PackedWeight

FORMAT_VERSION = 1

Arrays = dict[str, Array]

_ONE_WRITER = threading.Lock()  # Orbax numbers its saves with one counter for the whole process.


@contextlib.contextmanager
def _orbax(folder: Path) -> Iterator[tuple[Any, Path]]:
    """A checkpointer, and a plain name for the folder of the pieces: Orbax reads patterns into a path."""
    import orbax.checkpoint as ocp  # Half a second that other formats need not wait for.

    with tempfile.TemporaryDirectory(prefix="jaxllm-") as links, ocp.StandardCheckpointer() as checkpointer:
        (link := Path(links, "checkpoint")).symlink_to(folder.absolute())
        yield checkpointer, link / ORBAX_FOLDER


def write_weights(model: Model, folder: Path) -> dict[str, Any]:
    """Returns the manifest."""
    parts = disassemble(model)
    saved = ((path, _to_arrays(*parts[path], model.placement)) for path in progress(parts, "Saving"))
    pieces = 0
    with _ONE_WRITER, _orbax(folder) as (checkpointer, root):
        for pieces, piece in enumerate(in_pieces(saved), 1):
            checkpointer.save(root / str(pieces), piece)
            checkpointer.wait_until_finished()
    quantized = {
        path: {"bits": part.weight.bits, "group_size": part.group_size}
        for path, (_, part) in parts.items()
        if isinstance(part, Linear) and isinstance(part.weight, PackedWeight)
    }
    scales = {path: linear.lora.scale for path, (_, linear) in adapters(model).items() if linear.lora}
    return {"format_version": FORMAT_VERSION, "pieces": pieces, "quantized": quantized, "lora_scales": scales}


def _to_arrays(spec: Spec, part: Any, placement: Placement) -> Arrays:
    if isinstance(spec, TableSpec):
        return {"weight": part}
    if isinstance(spec, NormSpec):
        arrays = {"scale": part.scale}
    elif isinstance(part.weight, PackedWeight):
        arrays = _to_words(part, spec, placement) | {"order": part.order}
    else:
        arrays = {"weight": part.weight}
    if isinstance(spec, LinearSpec) and part.lora:
        arrays |= {"lora_a": part.lora.a, "lora_b": part.lora.b}
    return {name: array for name, array in (arrays | {"bias": part.bias}).items() if array is not None}


@functools.partial(jax.jit, static_argnums=(1, 2))
def _to_words(linear: Linear, spec: LinearSpec, placement: Placement) -> dict[str, Any]:
    codes = unpack_linear(linear, spec, placement)
    return {"words": row_words(codes.values, codes.bits), "scales": codes.scales, "zeros": codes.zeros}


def read_model(folder: Path, config: Config, placement: Placement, rounding: Rounding | None) -> Model:
    manifest = _read_manifest(folder)
    quantized, specs, parts = manifest["quantized"], specs_by_path(config, placement), {}
    if quantized and rounding:
        raise ValueError(ALREADY_QUANTIZED)
    with _open_pieces(folder, config, placement) as pieces:
        for restore in progress(pieces, "Loading"):
            for path, arrays in restore().items():
                rounds = rounding if path.startswith("layers.") else None
                parts[path] = _from_arrays(arrays, specs[path], quantized.get(path), placement, rounds)
                if "lora_a" in arrays:
                    if path not in (scales := manifest.get("lora_scales", {})):
                        raise ValueError(f"{folder / MANIFEST} is damaged")
                    lora = Lora(arrays["lora_a"], arrays["lora_b"], scales[path])
                    parts[path] = parts[path].replace(lora=lora)
    return assemble(config, placement, lambda path, _: parts[path])


def check_weights(folder: Path, config: Config, placement: Placement) -> None:
    with _open_pieces(folder, config, placement):
        pass


def _read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"{folder} has format version {version}, but this jaxllm reads {FORMAT_VERSION}")
    if not {"pieces", "quantized"} <= manifest.keys():
        raise ValueError(f"{folder / MANIFEST} is damaged")
    return manifest


@contextlib.contextmanager
def _open_pieces(
    folder: Path, config: Config, placement: Placement
) -> Iterator[Sequence[Callable[[], dict[str, Arrays]]]]:
    """Opens every array and checks its shape. Gives the function that restores each piece."""
    missing, pieces = specs_by_path(config, placement), []

    def read(operation: Any, piece: Path, *arguments: Any) -> Any:
        try:
            return operation(piece, *arguments)
        except Exception as error:  # TensorStore's failures reach here as plain Exceptions.
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            name = folder / ORBAX_FOLDER / piece.name
            raise ValueError(f"{name} is missing, cut off or damaged: {str(error)[:200]}") from error

    with _orbax(folder) as (checkpointer, root):
        for number in range(1, _read_manifest(folder)["pieces"] + 1):
            stored = read(lambda piece: checkpointer.metadata(piece).item_metadata.tree, root / str(number))
            targets = {
                path: _targets(path, arrays, missing.pop(path, None), placement)
                for path, arrays in stored.items()
            }
            pieces.append(functools.partial(read, checkpointer.restore, root / str(number), targets))
        if missing:
            raise ValueError(f"the checkpoint has no {next(iter(missing))}")
        yield pieces


def _targets(path: str, stored: dict[str, Any], spec: Spec | None, placement: Placement) -> dict[str, Any]:
    """Where each of a part's arrays is to be restored."""
    if spec is None:
        raise ValueError(f"the checkpoint has {path}, for which its configuration has no place")
    shape, axes = ((spec.size,), (None,)) if isinstance(spec, NormSpec) else (spec.shape, spec.axes)
    targets = {}
    for name, array in stored.items():
        wanted = {"weight": shape, "order": shape[1:], "lora_a": (array.shape[0], *shape[1:])}.get(
            name, shape[:1]
        )
        if tuple(array.shape[: len(wanted)]) != wanted:
            raise ValueError(
                f"{path}.{name} has shape {list(array.shape)}, but the configuration needs {list(shape)}"
            )
        along = {"weight": axes, "words": axes, "order": axes[1:], "lora_a": (None, *axes[1:])}
        sharding = fitting_sharding(array.shape, placement, *along.get(name, axes[:1]))
        targets[name] = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
    return targets


def _from_arrays(
    arrays: Arrays,
    spec: Spec,
    quantized: dict[str, int] | None,
    placement: Placement,
    rounding: Rounding | None,
) -> Any:
    if isinstance(spec, NormSpec):
        return Norm(**arrays)
    stored: Any = (
        Words(
            arrays["words"],
            arrays["scales"],
            arrays["zeros"],
            "rows",
            quantized["bits"],
            quantized["group_size"],
        )
        if quantized
        else [arrays["weight"]]
    )
    part = convert(stored, spec, placement, rounding)
    return (
        part
        if isinstance(spec, TableSpec)
        else part.replace(bias=arrays.get("bias"), order=arrays.get("order"))
    )
