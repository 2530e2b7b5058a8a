"""The base of every part of the schema, and the value types that they share."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

type Json = dict[str, Any]

INT32_MAX = 2**31 - 1

Count = Annotated[int, Field(ge=1, le=INT32_MAX)]
CountOrZero = Annotated[int, Field(ge=0, le=INT32_MAX)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]


class Section(BaseModel):
    """A frozen, strictly typed part of a spec, whose fields are written in camel case.

    A field's docstring is what `kubectl explain` and the field reference show.
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        allow_inf_nan=False,
        extra="forbid",
        frozen=True,
        strict=True,  # the API server does not turn "8" into 8, so neither may the command
        use_attribute_docstrings=True,
    )

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def differences(before: Any, after: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted path and both values of each field that differs."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from differences(
                before.get(key, "unset"), after.get(key, "unset"), f"{path}.{key}".lstrip(".")
            )
    elif before != after:
        yield path, before, after
