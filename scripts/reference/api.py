"""The Python API reference: the signatures and docstrings of `trainer.api`."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from scripts.reference.markdown import GENERATED, listed, table
from trainer import api, sharding
from trainer.spec.recipe.json_schema import attribute_docstrings

_INTRODUCTION = f"""\
# Python API reference

{GENERATED}

Your own layer, loss or training loop gets these names with `from trainer import api`.
[Your own code](../own-code.md) shows them in use. The names, arguments and attributes on this page stay
compatible, and so do the names of these modules' weights. Everything else in `trainer` is internal."""

# Each public name with its public members. The classes have other members, which are internal.
_PUBLIC: dict[str, dict[str, tuple[str, ...]]] = {
    "A layer": {
        "DecoderLayer": ("__call__",),
        "LayerSetup": ("model", "rngs", "output_std"),
        "LayerContext": ("number", "positions", "is_real", "rotate", "attend"),
        "RMSNorm": ("__call__",),
        "Attention": ("__call__", "to_heads", "from_heads"),
        "FeedForward": ("__call__",),
        "MixtureOfExperts": ("__call__",),
        "weight": (),
        "constrain": (),
    },
    "A loss": {"Outputs": ("hidden", "batch", "is_trained", "log_likelihoods", "log_z", "weights")},
    "Your own loop": {"join_pod": (), "open_dataset": (), "DatasetSave": (), "DatasetRestore": ()},
}
_MADE_BY_PODCTL = ("LayerSetup", "LayerContext", "Outputs")  # so their constructors are internal
_AXES_OF_ACTIVATIONS = ("batch", "length")


def render() -> str:
    blocks = [_INTRODUCTION]
    for title, names in _PUBLIC.items():
        blocks.append(f"## {title}")
        for name, members in names.items():
            blocks += _entry(name, members)
        if "constrain" in names:
            blocks += _logical_axes()
    return "\n\n".join(blocks) + "\n"


def _entry(name: str, members: tuple[str, ...]) -> Iterator[str]:
    value = getattr(api, name)
    yield f"### `{name}`"
    if name not in _MADE_BY_PODCTL:
        function = value.__init__ if inspect.isclass(value) else value
        yield f"```python\napi.{name}{_signature(function)}\n```"
    yield inspect.cleandoc(value.__doc__)
    if members:
        yield table(["Member", "Meaning"], (_member(value, member) for member in members))


def _member(owner: type, name: str) -> list[str]:
    text = attribute_docstrings(owner).get(name) or vars(owner)[name].__doc__
    signature = _signature(method) if inspect.isfunction(method := vars(owner).get(name)) else ""
    return [f"`{name}{signature}`", " ".join(text.split())]


def _signature(function: Callable[..., Any]) -> str:
    """Leave out the annotations, since how they print depends on the versions of Python and JAX."""
    parameters = inspect.signature(function).parameters.values()
    bare = [
        parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"
    ]
    return str(inspect.Signature(bare))


def _logical_axes() -> Iterator[str]:
    def row(axis: str) -> list[str]:
        taken_by = "`constrain` only" if axis in _AXES_OF_ACTIVATIONS else "Both"
        return [f'`"{axis}"`', listed(sharding._MESH_AXES[axis]), taken_by]

    yield "### Logical axes"
    yield (
        "`weight` and `constrain` take these names. Each is split over some axes of the recipe's "
        "[mesh](recipe.md#mesh), and two dimensions of one array cannot share a mesh axis."
    )
    rows = map(row, (*sharding._WEIGHT_AXIS_NAMES, *_AXES_OF_ACTIVATIONS))
    yield table(["Logical axis", "Mesh axes", "Taken by"], rows)
