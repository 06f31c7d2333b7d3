"""Errors that say which option or prompt they are about, so that no caller has to read their messages."""

import contextlib
from collections.abc import Iterator
from typing import Self


class LocatedError(Exception):
    """`field` is an option's keyword, and `index` a prompt's place in its call. Either may be None.

    `unnumbered` is the message without the index, for a caller that has its own name for the prompt.
    """

    # `copy` and `pickle` call this with the message alone, and then restore the attributes.
    def __init__(
        self, message: str, field: str | None = None, index: int | None = None, unnumbered: str | None = None
    ) -> None:
        super().__init__(message)
        self.field, self.index, self.unnumbered = field, index, unnumbered or message

    @classmethod
    def of_option(cls, name: str, complaint: str, field: str | None = None) -> Self:
        """`name` is the field, unless it is a phrase, such as "a string in stop"."""
        return cls(f"{name} {complaint}", name if name.isidentifier() else field)

    @classmethod
    def of_prompt(
        cls, index: int, after: str = "", *, before: str = "", noun: str = "prompt", field: str | None = None
    ) -> Self:
        """A sentence with the prompt's name, such as "prompt 3", between `before` and `after`."""
        head, tail = before and f"{before} ", f" {after}" if after[:1].isalpha() else after
        return cls(f"{head}{noun} {index}{tail}", field, int(index), f"{head}the {noun}{tail}")

    @classmethod
    def in_prompt(cls, index: int, reason: str, field: str | None = None) -> Self:
        """For a `reason` that is a sentence by itself."""
        return cls(f"prompt {index}: {reason}", field, index, reason)


class InputError(LocatedError, ValueError):
    """An option or a prompt is refused."""


class ContextLengthError(InputError):
    """A prompt is too long, alone or with its completion."""


class NotFiniteError(LocatedError, FloatingPointError):
    """A prompt's logits are not finite."""


@contextlib.contextmanager
def attributed_to(field: str) -> Iterator[None]:
    """Gives a `field` to the refusals of code that does not know which option it serves."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        vars(error)["field"] = field_of(error) or field
        raise


def field_of(error: BaseException) -> str | None:
    return getattr(error, "field", None)
