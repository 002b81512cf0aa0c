"""`podctl compare`: what differs between runs, and whether their results are comparable."""

import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from podctl.runs.branches import recipe_of
from podctl.runs.records.record import Run
from podctl.runs.records.snapshot import HeldOutSource, Score, Snapshot
from trainer.spec.errors import first_few

SEED = "train.seed"
_MOST_NAMED = 4


class ComparedRun(BaseModel):
    """`podctl compare RUN... --json` prints a list with one object for each run."""

    run: str
    """The run's name."""
    state: str
    """Its state, as in `status`."""
    step: int
    """The last finished step."""
    differs: dict[str, Any]
    """This run's value for each recipe key in which the runs differ, named as for `--set`. The value is
    null where the run has no such key."""
    loss: float | None
    """The training loss of the last batch."""
    held_out_loss: float | None
    """The latest mean loss over all held-out text."""
    held_out: dict[str, HeldOutSource]
    """The latest results of each held-out source, by the source's name."""
    scores: tuple[Score, ...]
    """Benchmark scores, as in `status`."""

    def results(self) -> dict[str, float]:
        figures = {"loss": self.loss, "held-out": self.held_out_loss}
        for name, source in self.held_out.items():
            if len(self.held_out) > 1:
                figures[name] = source.loss
            figures[f"{name} bits per byte"] = source.bits_per_byte
        for score in reversed(self.scores):  # The latest steps come first.
            suffix = "" if score.filter == "none" else f" {score.filter}"
            figures[f"{score.task} {score.metric}{suffix}"] = score.value
        return {name: value for name, value in figures.items() if value is not None}


class SeedSummary(NamedTuple):
    runs: list[str]
    differs: dict[str, Any]
    results: dict[str, tuple[float, float]]  # the mean, and the sample's standard deviation


def compare(rows: Sequence[tuple[Run, Snapshot]]) -> list[ComparedRun]:
    settings = [dict(_flattened(_settings_of(run), "")) for run, _ in rows]
    keys = dict.fromkeys(itertools.chain(*settings))
    differing = [key for key in keys if any(flat.get(key) != settings[0].get(key) for flat in settings)]
    shown, compared = set(ComparedRun.model_fields) - {"differs"}, []
    for flat, (_, snapshot) in zip(settings, rows, strict=True):
        figures = {name: getattr(snapshot, name) for name in shown}
        compared.append(ComparedRun(differs={key: flat.get(key) for key in differing}, **figures))
    return compared


def over_seeds(compared: Sequence[ComparedRun]) -> list[SeedSummary]:
    """Summarize each group of runs that have succeeded and differ only in their seeds."""
    alike: dict[str, list[ComparedRun]] = {}
    for run in compared:
        if run.state == "succeeded" and SEED in run.differs:
            alike.setdefault(json.dumps(run.differs | {SEED: None}), []).append(run)
    summaries = []
    for runs in (runs for runs in alike.values() if len(runs) > 1):
        results, spread = [run.results() for run in runs], {}
        for name in results[0]:
            values = [result[name] for result in results if name in result]
            if len(values) == len(runs):
                spread[name] = statistics.fmean(values), statistics.stdev(values)
        differs = {key: value for key, value in runs[0].differs.items() if key != SEED}
        summaries.append(SeedSummary([run.run for run in runs], differs, spread))
    return summaries


def caveats(rows: Sequence[tuple[Run, Snapshot]]) -> Iterator[str]:
    scored = [(run, snapshot) for run, snapshot in rows if snapshot.held_out_loss is not None]
    texts: dict[object, list[str]] = {}
    for run, snapshot in scored:
        fingerprints = tuple(sorted(source.fingerprint for source in snapshot.held_out.values()))
        texts.setdefault(fingerprints or _input_of(run), []).append(run.key)
    if len(texts) > 1:
        were = "were" if all(snapshot.held_out for _, snapshot in scored) else "may have been"
        yield (
            f"warning: These runs {were} scored on different text, so their held-out losses do not compare: "
            f"{' | '.join(first_few(names, _MOST_NAMED) for names in texts.values())}. "
            "Give them the same held-out sources, and data.held_out.tokens."
        )
    if len({run.latest.settings["tokenizer"] for run, _ in rows if run.latest.settings}) > 1:
        yield "warning: These runs have different tokenizers. Compare bits per byte, and not losses."


def _input_of(run: Run) -> str:
    """Identify the input of a run that has no fingerprints. Only equal input implies equal held-out text."""
    if run.latest.program:
        return run.name
    settings = _settings_of(run)
    return json.dumps([settings[key] for key in ("data", "tokenizer", "task", "train")])


def _settings_of(run: Run) -> dict[str, Any]:
    """Return the run's settings, with today's defaults for the keys that its release lacked."""
    if program := run.latest.program:
        return {"command": " ".join(program.command), "env": run.latest.variables}
    return recipe_of(run).resolve().recipe.to_settings()


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield each value with its `--set` key. Lists of plain values and weight schedules stay whole."""
    has_sections = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if has_sections or (isinstance(value, dict) and not key.endswith(".weight")):
        for inner, item in enumerate(value) if isinstance(value, list) else value.items():
            yield from _flattened(item, f"{key}.{inner}".lstrip("."))
    else:
        yield key, value
