"""The base of the models of Google's JSON.

Google adds fields, enum values and `Any` types without notice, and its generated clients raise on some of
them, even after a request has taken effect. These models ignore whatever they do not name.
"""

from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict
from pydantic.alias_generators import to_camel

UNKNOWN = "UNKNOWN"


def open_enum(*names: str) -> BeforeValidator:
    """A value that is newer than this list arrives as a name or as a bare number."""
    return BeforeValidator(lambda value: value if value in names else UNKNOWN)


class Message(BaseModel):
    """As in proto3's JSON, a field has a camelCase and a snake_case name, and is left out at its default."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, defer_build=True)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_defaults=True)


class Entry(Message):
    key: str = ""
    value: str = ""


class GuestAttributeValues(Message):
    items: list[Entry] = []


class GuestAttributes(Message):
    """What one VM has published about itself."""

    query_value: GuestAttributeValues = GuestAttributeValues.model_construct()

    @property
    def by_key(self) -> dict[str, str]:
        return {item.key: item.value for item in self.query_value.items}

    @property
    def host_keys(self) -> tuple[str, ...]:
        keys = (f"{kind} {key}" for kind, key in self.by_key.items() if kind.startswith(("ssh-", "ecdsa-")))
        return tuple(sorted(keys))
