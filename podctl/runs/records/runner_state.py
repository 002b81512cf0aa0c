"""Check a runner's `state.json` against its declaration, and read the states of an attempt's runners."""

import functools
import json
import operator
import types
import typing
from collections.abc import Mapping
from typing import Any

import typing_extensions
from pydantic import TypeAdapter, ValidationError

from podctl.remote.worker.protocol.state import VERSION, RunnerState
from trainer.spec.errors import FinalError

States = Mapping[int, RunnerState]  # by worker


class NewerRunner(FinalError):
    """A later podctl started the run, so nothing may be concluded from its state, or done to it."""


def is_valid_state(state: Any, place: str) -> bool:
    """Raise `NewerRunner` if the state has a later version. `place` names the file in that error."""
    if not (isinstance(state, dict) and type(state.get("version")) is int):
        return False
    if state["version"] > VERSION:
        raise NewerRunner(f"{place} was written by a newer podctl.", hint="Upgrade podctl.")
    try:
        text = json.dumps(state).replace("\\ud", "\\u00")  # A log may hold surrogates.
        _state_checker().validate_json(text, strict=True)
    except (ValidationError, RecursionError):
        return False
    return "latest" in state


@functools.cache
def _state_checker() -> TypeAdapter[RunnerState]:
    return TypeAdapter(for_pydantic(RunnerState))


def for_pydantic(hint: Any) -> Any:
    """Rebuild a worker's type, since pydantic refuses `typing.TypedDict` before Python 3.12."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return functools.reduce(operator.or_, map(for_pydantic, arguments))
    if origin is list:
        return types.GenericAlias(list, for_pydantic(arguments[0]))
    if not typing.is_typeddict(hint):
        return hint
    fields = {name: for_pydantic(field) for name, field in typing.get_type_hints(hint).items()}
    fields |= {name: typing.NotRequired[fields[name]] for name in hint.__optional_keys__}
    return typing_extensions.TypedDict(hint.__name__, fields)  # type: ignore[operator]


def newest_event(states: States, kind: str) -> dict[str, Any]:
    events = [state["latest"][kind] for state in states.values() if kind in state.get("latest", {})]
    return max(events, key=lambda event: event.get("step", 0), default={})


def oldest_runner(states: States) -> RunnerState:
    return max(states.values(), key=lambda state: state.get("seconds", 0), default=RunnerState())
