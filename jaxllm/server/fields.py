"""What all objects in a request share: strict types, and no field that is silently ignored."""

from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from jaxllm.checks import suggestion
from jaxllm.server.errors import ApiError

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # One error, and not one for each item.
ANY_VALUE: tuple[Any, ...] = ()


class Fields(BaseModel):
    model_config = ConfigDict(strict=True)

    # Fields that are not implemented, and the values with which they ask for nothing.
    without_effect: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _keep_what_has_an_effect(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for name, value in given.items():
            if value is None or name in known:
                continue
            if name not in cls.without_effect:
                hint = suggestion(name, known)
                raise ApiError(400, f"the field {name!r} is not supported{hint}", param=name[:100])
            if cls.without_effect[name] is not ANY_VALUE and value not in cls.without_effect[name]:
                raise ApiError(400, f"the field {name!r} is not implemented; leave it out", param=name)
        return {name: given[name] for name in known if given.get(name) is not None}


class Request(Fields):
    """A whole body."""

    model: str | None = None

    _size: int = 0

    @classmethod
    def parse(cls, text: bytes) -> Self:
        try:
            body = cls.model_validate_json(text)
        except ValidationError as invalid:
            # Of the types that a field may have, the one that was followed furthest says most.
            error = max(invalid.errors(include_url=False), key=lambda each: len(each["loc"]))
            path = [str(part) for part in error["loc"] if "[" not in str(part) and part != "str"]
            message = f"{'.'.join(path) or 'the body'}: {error['msg']}"
            raise ApiError(400, message, param=path[0] if path else None) from None
        body._size = len(text)
        return body

    @property
    def size(self) -> int:
        """In bytes, as it was sent."""
        return self._size
