"""What the sections of a recipe are made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo


class InvalidValue(ValueError):
    """A validator's complaint about `key`, which is dotted and relative to the section that raises it."""

    def __init__(self, key: str, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.key, self.hint = key, hint


@dataclass(frozen=True)
class OnlyIf:
    """Annotates a key that applies only under a condition. `effect.py` and the recipe reference read it."""

    when: str  # completes "It applies only if"
    holds: Callable[[Any, Any], object]  # of the key's own section, and the whole recipe

    @staticmethod
    def of(field: FieldInfo) -> "list[OnlyIf]":
        return [each for each in field.metadata if isinstance(each, OnlyIf)]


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
Label = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")
]  # part of a run's or a metric's name


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
    )

    @classmethod
    def fields_by_key(cls) -> dict[str, FieldInfo]:
        return {field.alias or name: field for name, field in cls.model_fields.items()}
