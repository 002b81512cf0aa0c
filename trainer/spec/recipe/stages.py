"""A recipe's `stages`: runs that each start from the weights of the one before."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator

from trainer.spec.errors import suggest
from trainer.spec.recipe.overlays import STAGES, Overlay, checked, merge, nested, places_under, validated
from trainer.spec.recipe.places import Place, Places, dotted, place_of
from trainer.spec.recipe.section import InvalidValue, Label, Section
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
        names = [stage.name for stage in stages or ()]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InvalidValue("", f"two stages are named '{twice}'", "Rename one.")
        return stages


class StageLayers(NamedTuple):
    name: str
    layers: list[Overlay]
    place: Place


def read_stages(layers: Sequence[Overlay]) -> list[StageLayers]:
    """`stages` merges through the layers as any other key does."""
    settings: dict[str, Any] = {}
    places: Places = {}
    for layer in layers:
        if STAGES in layer.settings:
            settings = merge(settings, {STAGES: layer.settings[STAGES]}, (), layer, places)
    given = settings.get(STAGES)
    for index, stage in enumerate(given if isinstance(given, list) else ()):
        for key in stage.keys() - Stage.model_fields.keys() if isinstance(stage, dict) else ():
            path, hint = (STAGES, index, str(key)), suggest(str(key), Stage.model_fields, "keys")
            raise place_of(places, path).error(
                f"unknown key '{dotted(path)}'.", f"{hint} A recipe's keys go under `set`."
            )
    stages = validated(Stages, settings, places).stages or ()
    return [_as_layers(stage, places_under(places, (STAGES, index))) for index, stage in enumerate(stages)]


def _as_layers(stage: Stage, places: Places) -> StageLayers:
    layers, of_keys = [], places_under(places, ("set",))
    for key, value in (stage.set or {}).items():
        place = place_of(of_keys, (key,))
        if key.count(".") >= MAX_DEPTH:
            raise place.error(f"the key is nested deeper than the limit of {MAX_DEPTH} levels.")
        layers.append(Overlay(nested(key, value), {**of_keys, (): place}))
    if stage.eval is not None:
        keys = stage.eval if isinstance(stage.eval, dict) else {"tasks": stage.eval}
        layers.append(Overlay({"eval": {"every": _ONLY_AT_THE_END, **keys}}, places))
    if stage.export is not None:
        layers.append(Overlay({"export": stage.export}, places))
    return StageLayers(stage.name, list(map(checked, layers)), places[()])
