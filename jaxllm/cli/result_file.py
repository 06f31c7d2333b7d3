"""`generate --output`: a file of results that only grows, and only by the job that began it."""

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxllm.cli.job_record import JobRecord
from jaxllm.cli.text import json_line


class ResultFile:
    """Nothing is changed before `begin`, by when all that the results depend on has been compared."""

    def __init__(self, path: Path, file: BinaryIO, job: JobRecord) -> None:
        self.path, self.job = path, job
        self.done: set[tuple[int, int]] = set()  # The index and sample of each result.
        self._file, self._record = file, path.with_name(f"{path.name}.job")
        self._whole_bytes = 0
        with self._refusing():
            earlier = JobRecord.read(self._record)
            if file.seek(0, os.SEEK_END):
                if earlier is None:
                    raise ValueError(f"it is not empty, and there is no {self._record} to say what made it")
                self._read(earlier.tag)
                if self.done:
                    earlier.check_same_work(job)
                    self.job = earlier

    def begin(self, checkpoint: dict[str, str]) -> None:
        if self.done:
            with self._refusing():
                self.job.check_same_checkpoint(checkpoint)
        self._file.truncate(self._whole_bytes)
        if not self.done:
            self.job = dataclasses.replace(self.job, checkpoint=checkpoint)
            self.job.write(self._record)
        self._tag = self.job.tag

    def append(self, fields: dict[str, Any]) -> None:
        self._file.write(json_line({"job": self._tag, **fields}))
        self._file.flush()

    def _read(self, tag: str) -> None:
        opening = json_line({"job": tag}).removesuffix(b"}\n")
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            # Half written. After a power cut, what had not reached the disk reads as zeros.
            if not line.endswith(b"\n") and opening.startswith(line.rstrip(b"\0")[: len(opening)]):
                return
            if not line.startswith(opening):
                raise ValueError(f"its line {number} is not a result of the job in {self._record}")
            try:
                result = json.loads(line)
                self.done.add((result["index"], result["sample"]))
            except (ValueError, KeyError, TypeError):
                raise ValueError(f"its line {number} is damaged; without that line it can go on") from None
            self._whole_bytes += len(line)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise FileExistsError(
                f"{self.path} is left as it is, since {error}. To start afresh, name another --output"
            ) from None


@contextlib.contextmanager
def open_results(path: Path, job: JobRecord) -> Iterator[ResultFile]:
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise ValueError(f"--output must be a regular file, not {path}; leave it out for standard output")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"{path} is being written by another run") from None
        yield ResultFile(path, file, job)
        os.fsync(file.fileno())
