"""Tell Orbax how to write and read a state's arrays, and compare their types with those that were saved."""

from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp

from trainer.checkpoints.integrity import State, name_of
from trainer.models.stacks import is_stack

Types = Mapping[str, str]  # as `array_types` gives them

_CHUNKS_PER_MATRIX, _MIN_CHUNK_BYTES = 16, 1 << 20


def save_args(state: State) -> dict[str, Any]:
    return {
        name: ocp.args.StandardSave(tree, _chunking(tree) if name == "weights" else None)
        for name, tree in state.items()
    }


def restore_args(abstract: State) -> dict[str, Any]:
    """An item of weights may hold more arrays than `abstract` asks for."""
    return {
        name: ocp.args.StandardRestore(tree)
        if name == "optimizer"
        else ocp.args.PyTreeRestore(
            tree, ocp.checkpoint_utils.construct_restore_args(tree), partial_restore=True
        )
        for name, tree in abstract.items()
    }


def first_mismatch(stored: Types, expected: Types) -> str | None:
    """Name an array whose shape or type differs. A frozen weight's type may follow `train.precision`."""

    def differs(name: str) -> bool:
        kinds = {stored.get(name, ""), expected.get(name, "")}
        if not name.startswith("optimizer/"):
            kinds = {kind.replace("bfloat16", "float32") for kind in kinds}
        return len(kinds) > 1

    return next(filter(differs, {**stored, **expected}), None)


def without_rounding(stored: Types, abstract: State) -> State:
    """Widen the arrays that were saved in float32. Version 3 lists no types, and has no narrower ones."""

    def widen(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        is_wide = stored.get(name_of(path), "float32").startswith("float32")
        return leaf.update(dtype="float32") if is_wide and leaf.dtype == "bfloat16" else leaf

    return jax.tree.map_with_path(widen, abstract)


def _chunking(weights: Any) -> Any:
    """No chunk spans two layers, or much of a large matrix, so that an export reads a little at a time."""

    def chunks_of(path: tuple[Any, ...], array: jax.Array) -> ocp.SaveArgs:
        is_stacked = is_stack(path[0].key)
        size = array.nbytes // (len(array) if is_stacked else 1)
        max_bytes = max(size // _CHUNKS_PER_MATRIX, _MIN_CHUNK_BYTES)
        return ocp.SaveArgs(chunk_byte_size=max_bytes, shard_axes=(0,) if is_stacked else ())

    return jax.tree.map_with_path(chunks_of, weights)
