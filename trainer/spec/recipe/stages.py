"""A recipe's `stages`: runs that each start from the weights of the one before."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator

from trainer.spec.errors import suggest
from trainer.spec.recipe.overlays import STAGES, Overlay, checked, merge, nested, places_under, validated
from trainer.spec.recipe.places import Place, Places, dotted, place_of
from trainer.spec.recipe.section import Label, Section, check_unique_names
from trainer.spec.recipe.yaml_file import MAX_DEPTH

MAX_STAGES = 16
_ONLY_AT_THE_END = 2**31 - 1


class Stage(Section):
    name: Label
    """The stage's name. With `launch --name NAME`, its run is called `NAME-STAGE`."""
    set: dict[str, Any] | None = None
    """Recipe keys for this stage alone, nested or dotted as in `--set`."""
    eval: Any = None
    """Score the stage's last step. Give the names of tasks, or the keys of [`eval`](#eval)."""
    export: Any = None
    """Export the stage's final weights, as the top-level `export` does."""


class Stages(Section):
    stages: Annotated[list[Stage], Field(max_length=MAX_STAGES)] | None = None
    """Runs that are queued together, each starting from the last weights of the one before.

    A stage starts at step 1 with a new optimizer state, and only if the stage before has succeeded. It takes
    that stage's model and tokenizer, unless its `set` has a `model.from`. Unless you give `train.seed`, each
    stage gets its own seed, and so reads the data in a new order.

    Like any list, `stages` is replaced whole by a later file or a `hardware` section.
    `--set stages.1.name=tune` changes one stage, and `--set stages=null` leaves a plain recipe.
    """

    @field_validator("stages")
    @classmethod
    def _check_names(cls, stages: list[Stage] | None) -> list[Stage] | None:
        check_unique_names([stage.name for stage in stages or ()], "stages")
        return stages


class StageOverlays(NamedTuple):
    name: str
    overlays: list[Overlay]
    place: Place


def read_stages(overlays: Sequence[Overlay]) -> list[StageOverlays]:
    """Merge the `stages` key of the overlays, as any other key is merged, and validate the result."""
    settings: dict[str, Any] = {}
    places: Places = {}
    for overlay in overlays:
        if STAGES in overlay.settings:
            settings = merge(settings, {STAGES: overlay.settings[STAGES]}, (), overlay, places)
    listed = settings.get(STAGES)
    for index, stage in enumerate(listed if isinstance(listed, list) else ()):
        for key in stage.keys() - Stage.model_fields.keys() if isinstance(stage, dict) else ():
            path, hint = (STAGES, index, str(key)), suggest(str(key), Stage.model_fields, "keys")
            raise place_of(places, path).error(
                f"unknown key '{dotted(path)}'.", f"{hint} A recipe's keys go under `set`."
            )
    stages = validated(Stages, settings, places).stages or ()
    return [_as_overlays(stage, places_under(places, (STAGES, index))) for index, stage in enumerate(stages)]


def _as_overlays(stage: Stage, places: Places) -> StageOverlays:
    overlays = []
    set_places = places_under(places, ("set",))
    for key, value in (stage.set or {}).items():
        place = place_of(set_places, (key,))
        if key.count(".") >= MAX_DEPTH:
            raise place.error(f"the key is nested deeper than the limit of {MAX_DEPTH} levels.")
        overlays.append(Overlay(nested(key, value), {**set_places, (): place}))
    if stage.eval is not None:
        keys = stage.eval if isinstance(stage.eval, dict) else {"tasks": stage.eval}
        overlays.append(Overlay({"eval": {"every": _ONLY_AT_THE_END, **keys}}, places))
    if stage.export is not None:
        overlays.append(Overlay({"export": stage.export}, places))
    return StageOverlays(stage.name, list(map(checked, overlays)), places[()])
