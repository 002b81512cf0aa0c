"""Fit a recipe's mesh and batch to a number of devices, or say why they cannot fit."""

import math

from trainer.spec.errors import RequestError
from trainer.spec.recipe import Mesh, Recipe

# The embedding is padded to this, whatever the mesh, so that a checkpoint opens on any other mesh.
VOCAB_MULTIPLE = 128


def mesh_shape(recipe: Recipe, devices: int) -> dict[str, int]:
    """The size of each axis, from the one that talks least to the one that talks most."""
    mesh = recipe.mesh or Mesh(data=-1, fsdp=math.gcd(devices, recipe.model.dim))
    shape = {"data": mesh.data, "fsdp": mesh.fsdp, "tensor": mesh.tensor}
    fixed = math.prod(size for size in shape.values() if size != -1)
    if devices % fixed or (-1 not in shape.values() and fixed != devices):
        raise RequestError(
            f"The mesh ({describe_mesh(shape)}) does not fit the pod's {devices} devices.",
            hint="Make the sizes multiply to the number of devices, or use --set mesh=auto",
        )
    shape = {axis: devices // fixed if size == -1 else size for axis, size in shape.items()}
    _check_batch(recipe, shape)
    _check_weights(recipe, shape)
    return shape


def describe_mesh(shape: dict[str, int]) -> str:
    return ", ".join(f"{axis} {size}" for axis, size in shape.items())


def _check_batch(recipe: Recipe, shape: dict[str, int]) -> None:
    rows, accumulation = recipe.train.batch_size, recipe.train.accumulation
    parts = shape["data"] * shape["fsdp"] * accumulation
    if rows % parts:
        unit = math.lcm(parts, recipe.lanes)
        raise RequestError(
            f"train.batch_size ({rows}) is not a multiple of {parts}: mesh.data ({shape['data']}) "
            f"x mesh.fsdp ({shape['fsdp']}) x train.accumulation ({accumulation}).",
            hint=f"Try --set train.batch_size={unit * (rows // unit + 1)}",
        )


def _check_weights(recipe: Recipe, shape: dict[str, int]) -> None:
    model = recipe.model
    for axis, name, size in (
        ("fsdp", "model.dim", model.dim),
        ("tensor", "model.kv_heads", model.kv_heads),
        ("tensor", "model.ffn_dim", model.ffn_dim),
        ("tensor", "the vocabulary's padding", VOCAB_MULTIPLE),
    ):
        if size % shape[axis]:
            raise RequestError(
                f"mesh.{axis} ({shape[axis]}) does not divide {name} ({size}).",
                hint=f"Try --set mesh.{axis}={math.gcd(size, shape[axis])} --set mesh.data=-1",
            )
