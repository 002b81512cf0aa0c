"""One source of a recipe's data: where its files are, how they are read, and its share of the mix."""

import codecs
import io
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from trainer.spec.recipe.section import (
    Count,
    InvalidValue,
    Label,
    Name,
    Number,
    OnlyIf,
    Section,
    Whole,
    check_unique_names,
)
from trainer.spec.recipe.user_code import FunctionName
from trainer.spec.sources.where import WhereError, parse_where

_KINDS = ("hf", "files", "tfds", "builtin")
_KEYS_OF_KINDS = {
    "config": ("hf", "files", "tfds"),
    "split": ("hf", "files", "tfds"),
    "revision": ("hf",),
    "data_files": ("hf",),
    **dict.fromkeys(("encoding", "delimiter", "quoting"), ("hf", "files")),
}

Weight = Annotated[Number, Field(ge=0)]
WeightsByStep = dict[Annotated[Whole, Field(ge=0)], Weight]


def _is_trained_on(source: "Source", recipe: Any) -> bool:
    return any(source is other for other in recipe.data.sources)


def _is_mixed(source: "Source", recipe: Any) -> bool:
    data = recipe.data
    if _is_trained_on(source, recipe):
        return len(data.sources) > 1
    return not source.weight or (len(data.held_out.sources) > 1 and not data.held_out.tokens)


_TRAINED_ON = OnlyIf("the source is trained on", _is_trained_on)
_MIXED = OnlyIf("the source is mixed with others", _is_mixed)
_RUNS_OUT = OnlyIf("`when_exhausted` is not repeat", lambda source, _: source.when_exhausted != "repeat")


class Source(Section):
    name: Label | None = None
    """The source's name in the metrics, as in `held_out/NAME/loss`. Null names it after its file or data
    set.
    """
    hf: Name | None = None
    """A data set on the Hugging Face Hub. Give exactly one of `hf`, `files`, `tfds` and `builtin`.

    Its files are streamed, and must have one of the formats of `files`. A data set that is a loading script
    is refused. A gated one needs `HF_TOKEN` where you run podctl.
    """
    files: Name | None = None
    """A file, folder, glob or URL, such as `gs://bucket/corpus/*.jsonl`. A relative path starts at the
    recipe.

    `launch` sends a local source to the workers if it has at most 256 MiB and 10,000 files. The run keeps
    that copy, so later edits do not reach it. A larger source must be at the same absolute path on every
    worker. If it changes, or a source in a bucket does, the run refuses to go on. podctl compares the list of
    files, their sizes and a bucket's checksums, but only the first and last 64 KiB of a local file.

    podctl recognizes these kinds of folder, at any depth, and prints a note about the files that it leaves
    out:

    - A downloaded or cloned Hub repository: it reads the files that `datasets` resolves for `config` and
      `split`. The download may be partial.
    - The output of `save_to_disk`, `download_and_prepare` or TFDS: it reads the shards of the split, and no
      cache files. A missing shard of `save_to_disk` is refused.
    - A Spark, Hive or pyarrow table: it reads the split's files, except names that start with `_` or `.`.
      Partition folders such as `lang=no` become fields of each record. A `where` on those still reads every
      file, so use a glob. Delta and Hudi tables are refused, because their files also hold deleted rows.
    - The output of `podctl data prepare`: it reads the shards in the manifest. It refuses an unfinished
      folder, and a shard that is missing, changed or not listed.
    - Any other folder: it reads every file of the source's `split`. If a `README.md` lies beside data
      that is not Markdown, the README, the licence and any code are left out.
    """
    tfds: Name | None = None
    """The folder or URL of a prepared TFDS data set. Its newest version is read, without TensorFlow."""
    builtin: Literal["python-docs"] | None = None
    """About 1 MB of text that needs no network: the help topics and docstrings of the trainer's Python."""
    config: Name | None = None
    """Which configuration to read, if the data set has several."""
    split: Name = "train"
    """Which split to read. A source never mixes splits, so to train on two, list two sources.

    If nothing in a folder lists its splits, the names of its files and subfolders do, in any letter case:

    - A name with the word `train`, `test`, `eval`, `valid` or `validation` belongs to that split, as do
      `wiki_test_v2.jsonl`, `TestSet.csv` and `valid/`. `eval` means `test`.
    - So does a name that ends in `training`, `testing`, `evaluation`, `dev` or `val`. Elsewhere in a name, as
      in `dev-docs.txt`, these words count only beside a training split, or if every file names a split.
    - A partition such as `split=test` belongs to that split, unless `where` mentions `split`.
    - Any other file belongs to `train`. It is left out if it lies among files that are mostly named after
      splits, as `all.jsonl` does beside `train.jsonl` and `test.jsonl`.

    If the files have only one split, that one is read. But a test or validation split is trained on only if
    the source names it, by `split` or by a path such as `data/test-*`.
    """
    revision: Name | None = None
    """A branch, tag or commit of an `hf` data set. The run pins the commit when it starts."""
    data_files: Name | Annotated[list[Name], Field(min_length=1)] | None = None
    """Paths or globs in an `hf` repository, to read in place of the split's own files."""
    text: Name | Annotated[list[Name], Field(min_length=1)] = "text"
    """The field that holds a pre-training document, or a list of fields. The default also finds `tokens` and
    `input_ids`.

    A field may be nested, as in `page.body`. Several fields, or a field that is a list of strings, are joined
    with line breaks. Empty documents are left out. A list of integers is taken as token ids, without those
    where `attention_mask` is 0. Set `tokenizer` to the one that made them.
    """
    document: Literal["line", "file"] = "line"
    """Whether each line of a text file is a document, or the whole file is one."""
    encoding: Name | None = None
    """The character encoding of text, JSON and CSV files, by any name that Python knows, such as `cp1252`.
    Null reads UTF-8, or UTF-16 with a byte order mark.
    """
    delimiter: str | None = None
    """The character between the cells of a CSV file. Null detects it from the header row.

    Detection finds a comma, semicolon, tab or `|`, or follows Excel's `sep=` line. Among several, it prefers
    a tab in a `.tsv`, then the one that yields the `text` column, then the commonest. A tie is refused.
    """
    quoting: Literal["minimal", "all", "nonnumeric", "none"] | None = None
    """How a CSV file was quoted, as in Python's `csv`. With `none`, quotation marks are ordinary text.

    Null reads as `minimal`. But many tab-separated files have no quoting, and a text that starts with a
    quotation mark would then swallow the rows after it. So a row that makes sense both ways ends the run,
    even with `on_error: skip`, unless the first 64 KiB clearly use quoting. Set `quoting` and resume: a
    resume may set this key if it was null.
    """
    transform: FunctionName | None = None
    """`file.py:function`, which turns each record into any number of records.

    The function gets a dict, in which a line of a text file is `{"text": ...}`. It returns a dict, a string,
    `None` to drop the record, or a list or generator of up to a million of these. It runs before `where` and
    `keep_probability`.

    The file is sent to the workers with the modules beside it that it imports, up to 200 files. It may also
    import the trainer's packages and the recipe's `requirements`. Keep no state between calls, or a resume
    will not be exact. `random` and `numpy.random` are seeded for each record, so you may use them.
    """
    where: Name | None = None
    """Keep only the records for which this holds, such as `lang == 'no' and meta.score >= 3`.

    | Part | Examples |
    |---|---|
    | Fields | `lang`, `meta.score`, `tags[0]`, `` `odd-name` `` |
    | Values | `3`, `1e-3`, `'no'`, `true`, `false`, `null`, `['a', 'b']`, `len(text)` |
    | Comparisons | `==`, `!=`, `<`, `<=`, `>`, `>=`, `1 < x <= 5`, `is null`, `is not null` |
    | Membership | `'news' in tags`, `'http' not in text` |
    | Logic | `and`, `or`, `not`, parentheses, or a field alone, as in `not is_spam` |

    Text that spells a number compares as a number, so CSV cells work. Write a date as `'2024-01-31'`. A
    missing field is null, which is neither less nor more than anything. A field that none of the first
    records has is refused as a typo, unless you compare it with `null`. So is a filter that keeps nothing. An
    expression may have 10,000 characters and 30 levels of nesting.
    """
    keep_probability: Annotated[Number, Field(gt=0, le=1)] | Name | None = None
    """Keep each record with this probability, or with the one in the field of this name. For one
    `train.seed`, the same records are kept on every pod and in every epoch.
    """
    on_error: Literal["fail", "skip"] = "fail"
    """Whether a bad record ends the run, or is counted and skipped.

    A record is bad if it cannot be parsed, lacks its text, has an id outside the vocabulary, exceeds 64 MiB,
    or makes the transform raise. With `fail`, the run saves a checkpoint and names the file and line, so you
    can resume with `skip`. Network errors are never skipped: they are retried for 15 minutes.

    In a damaged or cut-off file, `skip` leaves out all that cannot be read, and counts that as one record. A
    small `skipped_records` can therefore hide a large loss, so read the log.
    """
    weight: Annotated[Weight | WeightsByStep, _MIXED] = 1.0
    """The source's share of the tokens, relative to the other sources. `{1: 0.7, 5000: 0.2}` changes it at
    step 5000.
    """
    epochs: Annotated[Count | None, _TRAINED_ON, _RUNS_OUT] = None
    """Passes over this source before it runs out. Null uses `data.epochs`, or 1 if `when_exhausted` is
    set.
    """
    when_exhausted: Annotated[Literal["drop", "repeat", "stop"] | None, _TRAINED_ON] = None
    """What happens when the source runs out. Null acts as `drop`.

    A source runs out after its own `epochs`, or else `data.epochs`, or else after one epoch if it has this
    key. With none of the three, it repeats for ever.

    - `drop`: the source leaves the mix, and the others go on.
    - `repeat`: it starts again for as long as any other source lasts, so the mix stays the same.
    - `stop`: the run ends, so the mix stays the same.

    Each lane has its own share of a source, and so ends at its own step. It then gives padding until the last
    lane has ended. With `stop`, a source needs at least as many records as there are lanes.
    """

    @field_validator("text", mode="wrap")
    @classmethod
    def _check_text(cls, text: Any, check: Any) -> Any:
        try:
            return check(text)
        except ValueError:
            raise InvalidValue(
                "",
                f"should be a field's name or a list of names, but is {text!r:.60}",
                "Put quotes around a number.",
            ) from None

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(io.TextIOWrapper(io.BytesIO(), name).encoding).name
        except LookupError:
            hint = "Use one of Python's names, such as utf-8, cp1252, latin-1, shift_jis or utf-16-le."
            raise InvalidValue("", f"'{name:.60}' is not a text encoding", hint) from None

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, text: str | None) -> str | None:
        character = "\t" if text == r"\t" else text  # YAML reads that escape only in double quotes.
        if character is not None and (len(character) != 1 or character in '"\r\n'):
            problem = f"should be one character, and no quotation mark or line break, but is {text!r:.60}"
            raise InvalidValue("", problem, r'Write a tab as "\t".')
        return character

    @field_validator("where")
    @classmethod
    def _check_where(cls, text: str | None) -> str | None:
        if text is not None:
            try:
                parse_where(text)
            except WhereError as error:
                raise InvalidValue("", str(error), error.hint) from None
        return text

    @field_validator("keep_probability", mode="wrap")
    @classmethod
    def _check_probability(cls, probability: Any, check: Any) -> Any:
        try:
            return check(probability)
        except ValueError:
            raise ValueError("should be a number above 0 and up to 1, or a field's name") from None

    @field_validator("weight", mode="wrap")
    @classmethod
    def _check_weight(cls, value: Any, check: Any) -> Any:
        try:
            weight = check(value)
        except ValueError:
            raise ValueError(
                "should be a number, 0 or more, or steps with weights: {1: 0.7, 500: 0}"
            ) from None
        if isinstance(weight, dict) and min(weight, default=2) > 1:
            raise InvalidValue("", "has no weight for step 1", "Start with it, as in {1: 0, 5000: 0.2}.")
        return weight

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        kinds = [kind for kind in _KINDS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise InvalidValue("", "needs exactly one of hf, files, tfds and builtin")
        for key, owners in _KEYS_OF_KINDS.items():
            if kinds[0] not in owners and getattr(self, key) != Source.model_fields[key].default:
                named = " or ".join(filter(None, [", ".join(owners[:-1]), owners[-1]]))
                raise InvalidValue(key, f"applies only to an {named} source", "Remove it.")
        return self

    @property
    def label(self) -> str:
        return str(self.hf or self.files or self.tfds or self.builtin)

    @property
    def text_fields(self) -> list[str]:
        return self.text if isinstance(self.text, list) else [self.text]

    def weight_at(self, step: int) -> float:
        if isinstance(self.weight, dict):
            return self.weight[max(start for start in self.weight if start <= step)]
        return self.weight


def weight_changes(sources: list[Source]) -> list[int]:
    """Return step 1, and each later step at which a source's weight is set."""
    steps = {step for source in sources if isinstance(source.weight, dict) for step in source.weight}
    return sorted(steps - {0} | {1})


def source_names(sources: list[Source]) -> list[str]:
    """Return a unique name for each source. A default name that clashes with another gets a suffix."""
    names = [source.name or _default_name(source) for source in sources]
    taken, explicit = set(names), {source.name for source in sources}
    for index, name in enumerate(list(names)):
        if not sources[index].name and (name in names[:index] or name in explicit):
            while name in taken:
                name += f"-{index}"
            taken.add(name)
            names[index] = name
    return names


def _default_name(source: Source) -> str:
    """Name a source after its config and the last part of its path that has no wildcard."""
    parts = [part for part in source.label.split("/") if part and not re.search(r"[*?]", part)]
    last = parts[-1] if parts else ""
    stem = last.partition(".")[0] if source.files else last
    return "-".join(re.findall(r"[\w.]+", f"{stem} {source.config or ''}")) or "source"


def _check_names(sources: list[Source]) -> list[Source]:
    check_unique_names([source.name for source in sources if source.name], "sources")
    return sources


Sources = Annotated[list[Source], Field(min_length=1), AfterValidator(_check_names)]
