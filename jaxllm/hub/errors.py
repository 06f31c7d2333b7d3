"""The failures of the hub's client, as errors that give the cause and what to do."""

import contextlib
from collections.abc import Iterator
from typing import Any

_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_AGAIN = "files that came whole are kept"


@contextlib.contextmanager
def explained(hub_id: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A transfer fails with the classes of whichever library carried it.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # The disk's own, such as a full one.
        raise _explanation(error, hub_id, revision) from error


def _explanation(error: BaseException, hub_id: str, revision: str | None) -> Exception:
    from huggingface_hub import errors

    uncached = isinstance(error, errors.LocalEntryNotFoundError)
    if uncached and error.__cause__:  # The client looked in its cache because a request had failed.
        error = error.__cause__
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    absent = f"there is no folder {hub_id}, and"
    if isinstance(error, errors.GatedRepoError):
        return ValueError(f"{hub_id} is gated: accept its terms on the hub, then {_LOG_IN}")
    if isinstance(error, errors.RevisionNotFoundError):
        return ValueError(f"{hub_id} has no revision {revision!r}")
    if isinstance(error, errors.RepositoryNotFoundError):
        return FileNotFoundError(
            f"{absent} the hub shows no such model ({error.response.status_code}). Check the name; if the "
            f"model is private, {_LOG_IN}"
        )
    if isinstance(error, errors.HFValidationError):
        return FileNotFoundError(f"{absent} it is no hub id: {reason}")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return FileNotFoundError(
            f"{absent} no whole copy in the hub's cache; unset HF_HUB_OFFLINE to get one"
        )
    if (response := getattr(error, "response", None)) is not None:
        return _refusal(response, hub_id, getattr(error, "server_message", None))
    if uncached:
        return FileNotFoundError(
            f"{absent} no whole copy in the cache, and the hub cannot be reached ({reason}). Check the name "
            "and the connection"
        )
    return ConnectionError(f"the download of {hub_id} was cut off ({reason}). Try again; {_AGAIN}")


def _refusal(response: Any, hub_id: str, message: str | None) -> Exception:
    status = response.status_code
    answer = f"the hub answered {status} for {hub_id}" + (f" ({message[:200]})" if message else "")
    if status == 401:
        return PermissionError(f"{answer}: the token is missing, wrong or expired; {_LOG_IN}")
    if status == 403:
        return PermissionError(
            f"{answer}: access is forbidden. Give the token permission to read this repository, or see "
            "whether a proxy blocks it"
        )
    if status == 429:
        seconds = response.headers.get("Retry-After", "")
        wait = f"{seconds} seconds" if seconds.isdigit() else "a few minutes"
        return ConnectionError(f"{answer}: too many requests. Wait {wait}, or {_LOG_IN} for a higher limit")
    if status >= 500:
        return ConnectionError(f"{answer}: it is down or overloaded. Try again later; {_AGAIN}")
    return FileNotFoundError(f"there is no folder {hub_id}, and {answer}")
