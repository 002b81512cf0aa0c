"""The base class and the value types of a recipe's sections."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo


class InvalidValue(ValueError):
    """A validator's error about `key`, which is dotted and relative to the section that raises it."""

    def __init__(self, key: str, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.key, self.hint = key, hint


@dataclass(frozen=True)
class OnlyIf:
    """An annotation for a key that applies only under a condition. `effect.py` and the reference read it."""

    when: str  # completes "It applies only if"
    holds: Callable[[Any, Any], object]  # It takes the key's section and the whole recipe.

    @staticmethod
    def of(field: FieldInfo) -> "list[OnlyIf]":
        return [item for item in field.metadata if isinstance(item, OnlyIf)]


def only_for(*tasks: str) -> OnlyIf:
    return OnlyIf(f"`task` is {' or '.join(tasks)}", lambda _, recipe: recipe.task in tasks)


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Whole = Annotated[int, BeforeValidator(_refuse_bool), Field(lt=2**31)]
Number = Annotated[float, BeforeValidator(_refuse_bool)]
Count = Annotated[Whole, Field(gt=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Label = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]  # used in run and metric names


def check_unique_names(names: list[str], noun: str) -> None:
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InvalidValue("", f"two {noun} are named '{twice}'", "Rename one.")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True)

    @classmethod
    def fields_by_key(cls) -> dict[str, FieldInfo]:
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Accept a recipe's keys as well as the fields' names, such as `remat` for `given_remat`."""
        names = _names_by_key(type(self))
        update = {names.get(key, key): value for key, value in (update or {}).items()}
        return super().model_copy(update=update, deep=deep)


@functools.cache
def _names_by_key(section: type[Section]) -> dict[str, str]:
    return {field.alias: name for name, field in section.model_fields.items() if field.alias}
