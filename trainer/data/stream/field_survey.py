"""Try a source's filter and its names of fields on its first records, before any step depends on them."""

import itertools
import math
from collections.abc import Iterator, Sized

from trainer.data.formats.reader import BadRecord, Record
from trainer.data.sources.data_file import Piece
from trainer.data.stream.corpus import Corpus
from trainer.data.stream.encoding import Encoding
from trainer.data.stream.text_field import shown
from trainer.spec.errors import RequestError, UserError
from trainer.spec.sources.comparing import WhereError, as_compared
from trainer.spec.sources.fields import MISSING, field_names, look_up, meaning, no_such_field, path_name
from trainer.spec.sources.where import Comparison

_FILES_SAMPLED, _RECORDS_SAMPLED = 8, 1000
_RECORDS_FOR_COLUMNS = 200
_VALUES_SHOWN = 5


class _Trial:
    """What one comparison has given so far."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        names = map(path_name, comparison.fields)
        labels = (f"len({name})" if f"len({name})" in comparison.text else name for name in names)
        self._values: dict[str, dict[str, None]] = {label: {} for label in labels}
        self.results: set[bool] = set()

    def take(self, record: Record) -> None:
        try:
            self.results.add(self._comparison.test(record))
        except WhereError:  # The lanes report it, unless an earlier comparison guards this one.
            return
        for path, (label, seen) in zip(self._comparison.fields, self._values.items(), strict=False):
            if len(seen) <= _VALUES_SHOWN:
                value = None if (found := look_up(record, path)) is MISSING else as_compared(found)
                seen[
                    shown(len(value) if label.startswith("len(") and isinstance(value, Sized) else value)
                ] = None

    def note(self, records: int) -> str:
        values = "; ".join(
            f"{name} is {', '.join([*seen][:_VALUES_SHOWN])}{' and others' * (len(seen) > _VALUES_SHOWN)}"
            for name, seen in self._values.items()
        )
        verdict = f"holds for {'all' if True in self.results else 'none'} of the first {records:,} records"
        return f"`{self._comparison.text}` {verdict}, in which {values}."


def survey_fields(key: str, corpus: Corpus) -> list[str]:
    """A field that all records lack is treated as a typo. A comparison that never varies gets a note."""
    where, is_joined = corpus.where, corpus.text.is_joined and not corpus.make_example
    unseen = dict.fromkeys(corpus.text.paths if is_joined else (), "text")
    unseen |= {
        path: "where" for path in (where.fields if where else ()) if where and path not in where.optional
    }
    trials = list(map(_Trial, where.comparisons)) if where else []
    found: dict[str, None] = {}
    records = 0
    for record, unread in _sample(corpus) if unseen or trials else ():
        records += 1
        for trial in trials:
            trial.take(record)
        trials = [trial for trial in trials if len(trial.results) < 2]
        if unseen := {path: use for path, use in unseen.items() if look_up(record, path) is MISSING}:
            found |= dict.fromkeys([*field_names(record), *unread])
        elif not trials:
            break
    for path, use in unseen.items() if found else ():
        name = path_name(path)
        rare = f"Text needs 'quotes'. If the field is only rare, add `{name} != null` to the filter."
        raise RequestError(
            f"{key}.{use}: in {corpus.source.label}, {no_such_field(name, list(found))}.",
            hint=rare if use == "where" else "Correct the name, or remove it from the list.",
        )
    return [f"{key}.where: {trial.note(records)}" for trial in trials if trial.results]


def columns_note(key: str, corpus: Corpus, encoding: Encoding) -> list[str]:
    """Say which columns reach the model, since post-training chooses them by their names."""
    read, found = set[str](), dict[str, None]()
    for record, _ in itertools.islice(_sample(corpus), _RECORDS_FOR_COLUMNS) if corpus.make_example else ():
        read |= encoding.columns_read(record)
        found |= {name: None for name, value in record.items() if meaning(value) not in (None, "", [])}
    seen, unseen = (
        ", ".join(f"{name!s:.60}" for name in found if (name in read) == is_read) for is_read in (True, False)
    )
    noun = "column" if len(read & found.keys()) == 1 else "columns"
    return (
        [f"{key}: the model reads the {noun} {seen}{f', and not {unseen}' * bool(unseen)}."] if read else []
    )


def _sample(corpus: Corpus) -> Iterator[tuple[Record, list[str]]]:
    """Faults are left to the lanes, which know whether to skip them."""
    for file in corpus.files[:: math.ceil(len(corpus.files) / _FILES_SAMPLED)]:
        reader = corpus.reader(Piece.whole(file))
        try:
            for number, _, record in itertools.islice(corpus.entries(reader, None), _RECORDS_SAMPLED):
                if not isinstance(record, BadRecord):
                    yield from (
                        (made, reader.unread_fields) for made in corpus.transformed(record, reader, number)
                    )
        except UserError:
            raise
        except Exception:
            continue
