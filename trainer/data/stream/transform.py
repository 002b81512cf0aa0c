"""Call the user's own function on a record."""

from collections.abc import Iterable, Mapping
from typing import Any

from trainer.data.formats.reader import BadRecord, Record, Unconfirmed
from trainer.data.sources.storage import Storage
from trainer.data.stream.user_function import UserFunction, seeded

MAX_OUTPUTS = 1_000_000


class Transform:
    def __init__(self, name: str, text_field: str, storage: Storage) -> None:
        self._function, self._text_field = UserFunction(name, "transform", storage), text_field

    def __call__(self, record: Record, seed: int) -> list[Record]:
        with seeded(seed):
            try:
                return self._records(self._function.call(record))
            except BadRecord:
                raise
            except (Exception, SystemExit) as error:
                raise Unconfirmed(
                    f"the transform failed on this record, {self._function.describe(error)}",
                    "Fix the transform.",
                ) from None

    def _records(self, result: Any) -> list[Record]:
        is_several = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
        records = []
        for item in result if is_several else [result]:
            if isinstance(item, str | Mapping):
                records.append({self._text_field: item} if isinstance(item, str) else dict(item))
            elif item is not None:
                raise BadRecord(
                    f"{self._function.name}() gave {item!r:.40} for this record",
                    "Return a dict or a string, None to drop the record, or a list or generator of them.",
                )
            if len(records) > MAX_OUTPUTS:
                raise BadRecord(
                    f"{self._function.name}() gave more than the limit of {MAX_OUTPUTS:,} records for it"
                )
        return records
