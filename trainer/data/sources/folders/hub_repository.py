"""A data set's repository, downloaded or cloned from the Hub. `datasets` resolves its configs and splits."""

import contextlib
import itertools
import posixpath
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from trainer.data.sources.folders.selection import DEFAULT_SPLIT, NOT_DATA, Selection
from trainer.spec.errors import RequestError, suggest, summary
from trainer.spec.recipe.yaml_file import parse_yaml
from trainer.spec.sources.files import CARD, CARD_YAML, GIT_ATTRIBUTES, HUB_CACHE_BRANCH, find_format

_FRONT_MATTER = re.compile(r"\s*---\s*\n.*?\n(?=---)", re.DOTALL)
_CONFIGS = re.compile(r"^configs:\s.*?(?=^\w|\Z)", re.DOTALL | re.MULTILINE)
_MAX_CARD_VALUES = 200_000
_CARD_KEY = re.compile(
    r"^(configs|dataset_info|license|language|task_categories|size_categories|pretty_name):", re.MULTILINE
)
_METADATA = re.compile(
    r"((readme|licen[sc]e|copying|notice|citation|changelog)([-_.][a-z]{2})*\.(md|txt)"
    r"|requirements\.txt|dataset_infos?\.json|croissant\.json|config\.json)",
    re.IGNORECASE,
)
# These may be data in a format that is not read, and are then refused by their names.
_MAYBE_DATA = re.compile(r"\.(gz|zst|xz|bz2|lz4|snappy|zip|7z|tar|tgz|orc|avro|xlsx?)$", re.IGNORECASE)
_OUTSIDE = re.compile(r"^/|://|::|(^|/)\.\.(/|$)")  # A card may name only what is in its repository.

Splits = dict[str, list[str]]


def classify_files(selection: Selection) -> None:
    for cache in selection.folders_with(HUB_CACHE_BRANCH):  # where `hf download` puts one by default
        snapshot = f"{cache}/snapshots/{selection.read_text(f'{cache}/{HUB_CACHE_BRANCH}').strip()}"
        if on_main := {*selection.below(snapshot)}:
            others = [path for path in selection.below(cache) if path not in on_main]
            selection.leave_out(others, "not of the main branch")
    with_card, with_yaml, with_git = map(selection.folders_with, (CARD, CARD_YAML, GIT_ATTRIBUTES))
    roots = sorted({*with_card, *with_yaml, *with_git}, key=len)
    resolved: list[str] = []
    for root in roots:
        # A folder of nothing but Markdown may be a corpus, even of cards, unless the card is its only file.
        has_other_files = any(not path.endswith(".md") for path in selection.below(root))
        if root.startswith(tuple(resolved)) or not (
            has_other_files or (root == selection.base and len(selection.kept) == 1)
        ):
            continue
        front = _FRONT_MATTER.match(selection.read_text(f"{root}/{CARD}")) if root in with_card else None
        settings = {f"{root}/{CARD}": front[0]} if front and _CARD_KEY.search(front[0]) else {}
        if root in with_yaml:
            settings[f"{root}/{CARD_YAML}"] = selection.read_text(f"{root}/{CARD_YAML}")
        if settings or (root in with_git and "filter=lfs" in selection.read_text(f"{root}/{GIT_ATTRIBUTES}")):
            resolved.append(f"{root}/")
            _resolve(selection, root, _leave_out_metadata(selection, root), settings)
    for root in with_card:
        if not root.startswith(tuple(resolved)) and _is_beside_data(selection, root):
            _leave_out_metadata(selection, root)


def _is_beside_data(selection: Selection, root: str) -> bool:
    """Return whether the folder has data other than Markdown. If not, its README is just a document."""
    others = [path for path in selection.below(root) if not _METADATA.fullmatch(posixpath.basename(path))]
    return any(find_format(path) and not path.endswith(".md") for path in others)


def _leave_out_metadata(selection: Selection, root: str) -> list[str]:
    """Leave out the card, licences and the like. Return the other files that are in no split yet."""
    unassigned = [path for path in selection.below(root) if path not in selection.splits]
    selection.leave_out({f"{root}/{CARD}"} & {*unassigned}, "the data set's card")
    for path in unassigned:
        is_hidden = "/." in path.removeprefix(root) or "/__pycache__/" in path
        is_unreadable = not (find_format(path) or _MAYBE_DATA.search(path))
        if is_hidden or is_unreadable or _METADATA.fullmatch(posixpath.basename(path)):
            selection.leave_out([path], NOT_DATA)
    return [path for path in unassigned if path not in selection.left_out]


def _resolve(selection: Selection, root: str, paths: list[str], settings: dict[str, str]) -> None:
    if not paths:
        return
    card_configs = None
    for path, text in settings.items():
        if block := _CONFIGS.search(text):  # The rest may be long, and says nothing of the files.
            in_place = "\n" * text.count("\n", 0, block.start()) + block[0]
            card_configs = parse_yaml(in_place, path, _MAX_CARD_VALUES).value.get("configs")
    try:
        configs, default = _configs_of([path.removeprefix(f"{root}/") for path in paths], card_configs)
    except Exception as error:  # The Hub's client and `datasets` have errors of their own.
        raise RequestError(
            f"{root}/{CARD}: cannot read the data set's card: {summary(error).rstrip('.')}.",
            hint="Fix its front matter, or name the data files with a glob.",
        ) from None
    files: Splits = {}
    for name in _chosen_downloaded_configs(selection, root, configs, default):
        for split, names in configs[name].items():
            files.setdefault(split, []).extend(f"{root}/{name}" for name in names)
    if "" in configs and (DEFAULT_SPLIT not in files or len(files[DEFAULT_SPLIT]) == len(paths)):
        files = {"": paths}  # `datasets` would take a `dev-docs.jsonl` for all that there is.
    for split_paths in files.values() if "" in configs else ():
        selection.leave_out(_of_other_formats(selection, split_paths), "of another format than the data")
    used = {path for split_paths in files.values() for path in split_paths}
    selection.leave_out((path for path in paths if path not in used), "in no split that is asked for")
    if "" not in files:
        selection.set_splits(files)


def _of_other_formats(selection: Selection, paths: list[str]) -> list[str]:
    sizes: Counter[str | None] = Counter()
    for path in paths:
        sizes[find_format(path)] += selection.matches[path].size
    main = max(sizes, key=sizes.__getitem__)
    return [path for path in paths if find_format(path) != main]


def _chosen_downloaded_configs(
    selection: Selection, root: str, configs: dict[str, Splits], default: str | None
) -> list[str]:
    requested, present = selection.source.config, [name for name, splits in configs.items() if splits]
    if "" in configs:
        return [""]
    selection.has_configs = True
    if requested and requested not in present:
        problem = "none of the files of the" if requested in configs else "no"
        raise RequestError(
            f"{root} has {problem} config '{requested}'.", hint=suggest(requested, present, "configs")
        )
    if requested or default in present:
        return [str(requested or default)]
    if len(present) > 1:
        raise RequestError(
            f"{root} holds several configurations.", hint=f"Set config to one of: {', '.join(present)}."
        )
    return present


def _configs_of(names: list[str], card_configs: Any) -> tuple[dict[str, Splits], str | None]:
    """Return each config's files, and the default config. A card that lists none gets one named ""."""
    import datasets.data_files as data_files  # takes seconds
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCardData

    listed = MetadataConfigs.from_dataset_card_data(DatasetCardData(configs=card_configs))

    def files_of(config: dict[str, Any], root: str) -> Splits:
        folder, splits = config.get("data_dir") or "", Splits()
        if _OUTSIDE.search(folder):
            return {}
        base = posixpath.join(root, folder)
        try:
            patterns = config.get("data_files")
            by_split = (
                data_files.sanitize_patterns(patterns) if patterns else data_files.get_data_patterns(base)
            )
        except FileNotFoundError:
            return {}
        for split, split_patterns in by_split.items():
            for pattern in itertools.filterfalse(_OUTSIDE.search, split_patterns):
                with contextlib.suppress(FileNotFoundError):
                    paths = data_files.resolve_pattern(pattern, base)
                    splits.setdefault(str(split), []).extend(posixpath.relpath(path, root) for path in paths)
        return splits

    # Resolve against empty files of the same names, so that buckets and partial downloads work too.
    with tempfile.TemporaryDirectory() as root:
        for name in names:
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).touch()
        configs = {str(name): files_of(config, root) for name, config in (listed or {"": {}}).items()}
    return configs, listed.get_default_config_name() if listed else None
