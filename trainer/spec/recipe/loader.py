"""Build a validated `Recipe` from a file and `--set` values, and keep where each value was written."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainer.spec.errors import RequestError, suggest
from trainer.spec.recipe.evaluation import Eval
from trainer.spec.recipe.origins import (
    RUN_PREFIX,
    Finder,
    Origin,
    find_base,
    find_origin,
    inherit,
    keys_from,
    origin_of_run,
    without_replaced_model,
)
from trainer.spec.recipe.overlays import (
    STAGES,
    Overlay,
    RecipeFiles,
    checked,
    leaves,
    merge,
    override,
    read_files,
    validated,
    value_at,
    value_error,
)
from trainer.spec.recipe.parts import ModelSpec, NamedFiles
from trainer.spec.recipe.paths import anchor_path, anchor_paths, source_paths
from trainer.spec.recipe.places import Place, Places, dotted, place_of
from trainer.spec.recipe.schema import Recipe
from trainer.spec.recipe.section import InvalidValue
from trainer.spec.recipe.source import Source
from trainer.spec.recipe.stages import StageOverlays, read_stages
from trainer.spec.recipe.yaml_file import KeyPath

_DEFAULT_FINDER = Finder()


@dataclass(frozen=True)
class ResolvedRecipe:
    recipe: Recipe
    hardware_sections: list[str]
    places: Places
    overridden: Sequence[str] = ()  # the user's own keys that a hardware section replaced, with their places
    stage: str | None = None
    follows: str | None = None  # the stage whose weights it starts from; `model.from` is then a placeholder

    @property
    def remarks(self) -> Iterator[str]:
        if self.hardware_sections:
            yield f"Applying the recipe's hardware section: {', '.join(self.hardware_sections)}."
        if self.overridden:
            yield (
                f"It overrides these keys of yours: {', '.join(self.overridden)}. To keep them, put them in "
                f"that section, or clear a parent's with `hardware: {{{self.hardware_sections[-1]}: null}}`."
            )

    def place_of(self, *path: str | int) -> Place:
        return place_of(self.places, path)

    @property
    def files(self) -> NamedFiles:
        recipe = self.recipe
        return NamedFiles(
            self.places,
            sources=recipe.data.sources_by_key,
            models=recipe.models_by_key,
            tokenizer=recipe.tokenizer,
            chat_template=recipe.chat_template,
            functions=recipe.functions,
            requirements=recipe.requirements,
            eval=recipe.eval,
        )


@dataclass(frozen=True)
class RecipeDraft:
    """A recipe whose keys have been checked, but which is not yet resolved for a pod's hardware."""

    files: RecipeFiles
    overrides: list[Overlay] = field(default_factory=list)
    finder: Finder = _DEFAULT_FINDER
    stage: str | None = None  # None means the first stage, if there are any.
    is_stored: bool = False  # It was stored with a run, so the overrides are for a resume or a branch.
    seed_offset: int = 0  # from `--seeds`

    def with_overrides(self, texts: Sequence[str], option: str = "--set") -> "RecipeDraft":
        overlays = [override(text, option=option) for text in texts]
        keys = {path for overlay in overlays for path, _ in leaves(overlay.settings)}
        if self.is_stored and any(path[0] in ("optimizer", "train", "data") for path in keys):
            # The trainer cannot tell a learning rate that was set again from an equal, inherited one.
            keeps_rate = "false" if ("optimizer", "learning_rate") in keys else "true"
            overlays.insert(0, override(f"optimizer.from_current_rate={keeps_rate}", option="podctl's"))
        return replace(self, overrides=[*self.overrides, *overlays])

    def at_stage(self, name: str | None) -> "RecipeDraft":
        return replace(self, stage=name)

    @property
    def may_have_stages(self) -> bool:
        overlays = (*self.files.base, *(overlay for _, overlay in self.files.hardware), *self.overrides)
        return any(overlay.settings.get(STAGES) for overlay in overlays)

    def raw_value(self, key: str) -> Any:
        """Return the unvalidated value of a dotted key, from the files and `--set`."""
        return value_at(_merged([*self.files.base, *self.overrides])[0], tuple(key.split(".")))

    def stage_names(self, hardware_names: Sequence[str] = ()) -> list[str]:
        return [stage.name for stage in self._stages(hardware_names)]

    def resolve(self, hardware_names: Sequence[str] = ()) -> ResolvedRecipe:
        """Merge the files, the named hardware sections in order, the stage, and then the overrides."""
        if self.stage and self.stage not in (names := self.stage_names(hardware_names)):
            raise RequestError(
                f"The recipe has no stage '{self.stage}'.", hint=suggest(self.stage, names, "stages")
            )
        return next(run for run in self.resolve_stages(hardware_names) if self.stage in (None, run.stage))

    def resolve_stages(self, hardware_names: Sequence[str] = ()) -> Iterator[ResolvedRecipe]:
        """Yield the recipe of each stage in order, or a single recipe if there are no stages."""
        resolved = None
        for stage in self._stages(hardware_names):
            resolved = self._resolve(hardware_names, stage, resolved)
            yield resolved
        if resolved is None:
            yield self._resolve(hardware_names, None, None)

    def _sections(self, hardware_names: Sequence[str]) -> list[tuple[str, Overlay]]:
        return [section for name in hardware_names for section in self.files.hardware if section[0] == name]

    def _stages(self, hardware_names: Sequence[str]) -> list[StageOverlays]:
        sections = (overlay for _, overlay in self._sections(hardware_names))
        return read_stages([*self.files.base, *sections, *self.overrides])

    def _resolve(
        self, hardware_names: Sequence[str], stage: StageOverlays | None, before: ResolvedRecipe | None
    ) -> ResolvedRecipe:
        sections = self._sections(hardware_names)
        overlays = [*self.files.base, *(overlay for _, overlay in sections)]
        later = [*(stage.overlays if stage else ()), *self.overrides]
        origin = None
        if stage and before and not any(map(_names_weights, stage.overlays)):
            origin = origin_of_run(str(before.stage), before.recipe.to_settings())
            later = _starting_from(origin, later, stage.place)
        settings, places = _merged([*overlays, *later])
        places[()] = self.files.base[-1].places[()]

        def find(name: str, key: KeyPath) -> Origin:
            if origin and name == origin.name:
                return origin
            base_key = (*key[:-1], "base")
            if base := value_at(settings, base_key):
                base = _pinned_base(base, base_key, places, self.finder)
            return find_origin(name, place_of(places, key).folder, self.finder, base or None)

        try:
            recipe = Recipe.model_validate(inherit(settings, find))
            if self.seed_offset:
                seed = (recipe.train.seed + self.seed_offset) % 2**31
                recipe = recipe.model_copy(update={"train": recipe.train.model_copy(update={"seed": seed})})
        except InvalidValue as error:
            place = place_of(places, tuple(error.key.split(".")))
            raise place.error(f"{error.key}: {error}.", error.hint) from None
        except ValidationError as error:
            raise value_error(error, places) from None
        return ResolvedRecipe(
            anchor_paths(recipe, places),
            list(dict.fromkeys(name for name, _ in sections)),
            places,
            list(self._overridden(overlays, settings)) if sections else (),
            stage.name if stage else None,
            origin.name.removeprefix(RUN_PREFIX) if origin else None,
        )

    def _overridden(self, with_sections: list[Overlay], final: dict[Any, Any]) -> Iterator[str]:
        user_places = {place for overlay in self.files.by_user for place in overlay.places.values()}
        written, places = _merged(self.files.base)
        replaced = _merged(with_sections)[0]
        for path, value in leaves(written):
            now = value_at(replaced, path)
            is_replaced = value not in (now, {}) and now == value_at(final, path)
            if is_replaced and (place := place_of(places, path)) in user_places:
                yield f"{dotted(path)} ({place.label})"


def _pinned_base(name: Any, key: KeyPath, places: Places, finder: Finder) -> str:
    if not isinstance(name, str) or "\0" in name:
        raise InvalidValue(dotted(key), "should be a Hub id or a folder")
    try:
        return find_base(name, place_of(places, key).folder, finder).name
    except RequestError as error:
        raise InvalidValue(dotted(key), error.message.rstrip("."), error.hint) from None


def _merged(overlays: Sequence[Overlay]) -> tuple[dict[Any, Any], Places]:
    settings: dict[Any, Any] = {}
    places: Places = {}
    for overlay in overlays:
        new = {key: value for key, value in overlay.settings.items() if key != STAGES}
        settings = merge(without_replaced_model(settings, new), new, (), overlay, places)
    return settings, places


def _names_weights(overlay: Overlay) -> bool:
    return isinstance(model := overlay.settings.get("model"), dict) and "from" in model


def _starting_from(origin: Origin, overlays: list[Overlay], place: Place) -> list[Overlay]:
    """Wrap a stage's overlays so that its model and tokenizer come from the stage before it."""
    # Without `family`, the model does not count as resolved, and so is checked against the origin.
    # Without `max_length`, that length can grow to fit this stage's rows.
    model = {key: value for key, value in origin.model.items() if key not in ("family", "max_length")}
    inherited = {"model": model, "tokenizer": origin.tokenizer, "chat_template": origin.chat_template}
    inherited["chat_template_kwargs"] = origin.chat_template_kwargs
    weights = {"model": {"from": origin.name, "base": None, "preset": None}}
    start, end = Overlay(inherited, {(): place}), Overlay(weights, {(): place})
    return [end, start, *overlays, end]


def read_recipe(path: Path, overrides: Sequence[str] = (), finder: Finder = _DEFAULT_FINDER) -> RecipeDraft:
    return RecipeDraft(read_files(path), finder=finder).with_overrides(overrides)


def stored_recipe(
    settings: dict[str, Any], label: str, overrides: Sequence[str] = (), finder: Finder = _DEFAULT_FINDER
) -> RecipeDraft:
    overlay = checked(Overlay(settings, {(): Place(label, Path.cwd(), is_override=True)}))
    draft = RecipeDraft(RecipeFiles([overlay], [], []), finder=finder, is_stored=True)
    return draft.with_overrides(overrides)


def read_source(settings: dict[str, Any], label: str, overrides: Sequence[str]) -> tuple[Source, Places]:
    """Read a source that is not part of a recipe, by the same rules as in a recipe."""
    base = Overlay(settings, {(): Place(label, Path.cwd(), is_override=True)})
    places: Places = {}
    merged: dict[str, Any] = {}
    for overlay in (base, *(override(text, Source) for text in overrides)):
        merged = merge(merged, overlay.settings, (), overlay, places)
    source = validated(Source, merged, places)
    return source.model_copy(update=source_paths(source, (), places)), places | base.places


def read_model(origin: Origin, label: str) -> ModelSpec:
    settings = keys_from(origin) | {"is_scorer": origin.is_scorer}
    return validated(ModelSpec, settings, {(): Place(label, Path.cwd())})


def read_eval(settings: Mapping[str, Any], label: str) -> Eval:
    section = validated(Eval, settings, {(): Place(label, Path.cwd())})
    folder = section.include_path and anchor_path(section.include_path, Path.cwd())
    return section.model_copy(update={"include_path": folder})
