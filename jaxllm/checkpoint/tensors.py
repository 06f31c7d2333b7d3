"""A checkpoint's tensors, which are read only when asked for."""

import dataclasses
import functools
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike

from jaxllm.hub.files import INDEX, WEIGHTS
from jaxllm.hub.weight_files import entry_file, is_index, read_index, stored_files

BLOCK_BYTES = 64 * 2**20  # Read at once.
PIECE_BYTES = 2 * 2**30  # Written at once.
E4M3 = jnp.float8_e4m3fn
DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": E4M3,
    "F8_E8M0": np.uint8,  # An exponent, which is how a scale in a byte is read.
    "I64": np.int64,
    "I32": np.int32,
    "U32": np.uint32,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


def to_host(array: Any) -> np.ndarray:
    """Through a copy, since JAX keeps what is read from an array for as long as that array lives."""
    return np.asarray(jax.device_put(array, may_alias=False) if isinstance(array, jax.Array) else array)


@dataclasses.dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    read_rows: Callable[[int, int], np.ndarray]
    on_device: bool = False  # Reading any row then fetches them all.

    @classmethod
    def of(cls, array: Any) -> "Tensor":
        """Reading copies, so the model shares no memory with `array`."""
        return cls(
            tuple(array.shape),
            array.dtype,
            lambda start, stop: np.array(np.atleast_1d(to_host(array))[start:stop]),
            isinstance(array, jax.Array),
        )

    @classmethod
    def stack(cls, rows: Sequence["Tensor"]) -> "Tensor":
        dtype = np.dtype(jnp.result_type(*{row.dtype for row in rows}))

        def read_rows(start: int, stop: int) -> np.ndarray:
            return np.stack([row.read().astype(dtype, copy=False) for row in rows[start:stop]])

        return cls((len(rows), *rows[0].shape), dtype, read_rows)

    def blocks(self) -> list[tuple[int, int]]:
        """Ranges of rows, each of at most BLOCK_BYTES if they can be read apart."""
        if self.on_device:
            return [(0, self.shape[0])]
        rows, fit = self.shape[0], max(BLOCK_BYTES // (math.prod(self.shape[1:]) * self.dtype.itemsize), 1)
        step = rows if rows <= fit else 2 ** int(math.log2(fit))  # A power of two divides over the devices.
        return [(start, min(start + step, rows)) for start in range(0, rows, step)]

    def read(self) -> np.ndarray:
        return self.read_rows(0, self.shape[0]) if self.shape else self.read_rows(0, 1).reshape(())


class Tensors:
    """A checkpoint's tensors by name. It remembers which were taken, so that none is silently left out."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.by_name = dict(tensors)
        self.untaken = set(tensors)

    def __contains__(self, name: object) -> bool:
        return name in self.by_name

    def take_any(self, name: str) -> Tensor:
        if name not in self:
            raise ValueError(f"the checkpoint has no tensor {name}")
        self.untaken.discard(name)
        return self.by_name[name]

    def take(self, name: str, *shape: int | None, integer: bool = False) -> Tensor:
        """The tensor, which must have this shape; None stands for any size."""
        tensor = self._take_shaped(name, shape)
        if not jnp.issubdtype(tensor.dtype, jnp.integer if integer else jnp.floating):
            raise ValueError(f"{name} holds {tensor.dtype}, not {'integers' if integer else 'floats'}")
        if not integer and tensor.dtype.itemsize == 1:
            raise ValueError(
                f"{name} holds {tensor.dtype}, which is read only for a projection or a single expert, "
                "with its scales and a quantization_config that names their format"
            )
        return tensor

    def take_exactly(self, name: str, dtype: DTypeLike, *shape: int) -> Tensor:
        if (found := self.take_any(name).dtype) != dtype:
            raise ValueError(f"{name} holds {found}, not {np.dtype(dtype)}")
        return self._take_shaped(name, shape)

    def _take_shaped(self, name: str, shape: Sequence[int | None]) -> Tensor:
        tensor = self.take_any(name)
        if len(shape) != len(tensor.shape) or any(
            want not in (None, got) for want, got in zip(shape, tensor.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but the configuration needs [{wanted}]")
        return tensor

    def take_words(self, name: str, *shape: int | None) -> Tensor:
        """Packed values, as unsigned words."""
        tensor = self.take(name, *shape, integer=True)
        if tensor.dtype.itemsize != 4:
            raise ValueError(f"{name} holds {tensor.dtype}, not 32-bit words")
        return Tensor(
            tensor.shape, np.dtype(np.uint32), lambda *rows: tensor.read_rows(*rows).view(np.uint32)
        )


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library's file is its owner's alone.


def in_pieces(named: Iterable[tuple[str, Any]]) -> Iterator[dict[str, Any]]:
    """Named trees of arrays, gathered into dictionaries of about PIECE_BYTES."""
    piece, size = {}, 0
    for name, tree in named:
        piece[name] = tree
        size += sum(array.nbytes for array in jax.tree.leaves(tree))
        if size >= PIECE_BYTES:
            yield piece
            piece, size = {}, 0
    if piece:
        yield piece


def open_tensors(folder: Path) -> dict[str, Tensor]:
    entry, names = entry_file(folder), stored_files(folder)
    if not names:
        raise ValueError(
            f"{folder} has no .safetensors file; pickled (.bin, .pt) and GGUF weights are not read"
        )
    if entry is None and len(names) > 1:
        raise ValueError(f"{folder} has {len(names)} .safetensors files, but no {INDEX} to say which to read")
    if entry == WEIGHTS and any(folder.glob("model-*-of-*.safetensors")):
        warnings.warn(
            f"{folder} has both {WEIGHTS} and shards. As in transformers, the shards are not read; "
            f"if they are newer, remove {WEIGHTS}",
            stacklevel=2,
        )
    files = {name: open_file(folder / name) for name in names}
    index = read_index(folder / entry) if entry and is_index(entry) else {}
    # As in transformers, a tensor counts even if the index leaves it out.
    tensors = {name: tensor for file in files.values() for name, tensor in file.items()}
    return tensors | {name: files[file][name] for name, file in index.items() if name in files[file]}


def open_file(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise ValueError(f"the checkpoint is incomplete: {path} is missing")
    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from error
    # The library checks the file, but reads through a memory map, whose pages stay resident.
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{name} in {path} holds {entry['dtype']}, which is not supported")
        shape, dtype = tuple(entry["shape"]), np.dtype(DTYPES[entry["dtype"]])
        read = functools.partial(_read_rows, path, data_start + entry["data_offsets"][0], shape[1:], dtype)
        tensors[name] = Tensor(shape, dtype, read)
    return tensors


def _read_rows(
    path: Path, offset: int, row_shape: tuple[int, ...], dtype: np.dtype, start: int, stop: int
) -> np.ndarray:
    row_bytes = math.prod(row_shape) * dtype.itemsize
    size, offset = (stop - start) * row_bytes, offset + start * row_bytes
    if jax.process_count() > 1:  # Mapped, so that a host reads only the pages under its own shards.
        return np.memmap(path, dtype, "r", offset, (stop - start, *row_shape))
    data = np.fromfile(path, np.uint8, size, offset=offset)
    return data.view(dtype).reshape(stop - start, *row_shape)
