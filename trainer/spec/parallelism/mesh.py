"""Fit a recipe's mesh and batch to a number of devices, or say why they cannot fit."""

import math

from trainer.spec.errors import RequestError, counted
from trainer.spec.recipe.model import Model
from trainer.spec.recipe.places import dotted
from trainer.spec.recipe.step import Mesh, StepSpec

AXES = ("data", "fsdp", "expert", "context", "tensor")  # ordered from least to most communication
ROW_AXES = ("data", "fsdp", "expert")
WEIGHT_AXES = ("fsdp", "expert", "context")  # These split `model.dim`.

# The embedding is padded to this, whatever the mesh, so that a checkpoint opens on any other mesh.
VOCAB_MULTIPLE = 128
_MAX_VOCABULARY_CHUNKS = 32
EMBEDDING_CHUNKS = 8  # A sharded embedding is gathered in this many parts.
# An all-to-all slows down with every hop, so the plain mesh keeps the experts among near neighbours.
_LARGEST_PLAIN_EXPERT_AXIS = 8
_LARGEST_INFERENCE_TENSOR_AXIS = 4  # one host's chips

Shape = dict[str, int]


def padded_vocabulary(size: int) -> int:
    return -(-size // VOCAB_MULTIPLE) * VOCAB_MULTIPLE


def vocabulary_chunk(held: int, dim: int) -> int:
    """Return how many of a device's `held` vocabulary entries the loss scores at once. It is about `dim`."""
    count = min(max(held // dim, 2), _MAX_VOCABULARY_CHUNKS)
    return min(held, padded_vocabulary(-(-held // count)))


def mesh_shape(recipe: StepSpec, devices: int, slices: int = 1) -> Shape:
    """Return the size of each axis. `devices` counts the devices of all slices.

    A recipe without a mesh gets the plain one. On a TPU, `strategies.py` first searches for a better one.
    """
    mesh = recipe.mesh or _plain_mesh(recipe.model, devices // slices)
    shape = {axis: getattr(mesh, axis) for axis in AXES}
    fixed = math.prod(size for size in shape.values() if size != -1)
    if devices % fixed or (-1 not in shape.values() and fixed != devices):
        raise RequestError(
            f"The mesh ({describe_mesh(shape)}) does not fit the pod's {counted(devices, 'device')}.",
            hint="Make the sizes multiply to the number of devices, or use --set mesh=auto",
        )
    shape = {axis: devices // fixed if size == -1 else size for axis, size in shape.items()}
    if shape["data"] % slices:
        raise RequestError(
            f"mesh.data ({shape['data']}) is not a multiple of the {slices} slices, and no other axis may "
            "cross the slow network between them.",
            hint=f"Try --set mesh.data={slices} --set mesh.fsdp=-1",
        )
    if recipe.has_rollouts and shape["context"] > 1:
        raise RequestError(
            f"mesh.context is {shape['context']}, and {recipe.task} writes one token at a time.",
            hint="Use --set mesh.context=1",
        )
    for key, model in recipe.models_by_key.items():
        _check_divisors(model, dotted(key), recipe.data.sequence_length, shape)
    _check_batch(recipe, shape)
    return shape


def inference_mesh_shape(model: Model, devices: int, slices: int = 1) -> Shape:
    """Prefer tensor parallelism, because with `fsdp` each generated token gathers all the weights."""
    heads = model.kv_heads if model.kv_heads > 1 else model.heads
    tensor = math.gcd(devices // slices, heads, model.ffn_dim, _LARGEST_INFERENCE_TENSOR_AXIS)
    mesh = _plain_mesh(model, devices // slices // tensor)
    data = devices // (mesh.fsdp * mesh.expert * tensor)
    return {"data": data, "fsdp": mesh.fsdp, "expert": mesh.expert, "context": 1, "tensor": tensor}


def describe_mesh(shape: Shape) -> str:
    usual = ("data", "fsdp", "tensor")
    return ", ".join(f"{axis} {size}" for axis, size in shape.items() if size != 1 or axis in usual)


def size_of(shape: Shape, axes: tuple[str, ...]) -> int:
    return math.prod(shape[axis] for axis in axes)


def _plain_mesh(model: Model, devices: int) -> Mesh:
    """Shard the weights as widely as possible. The checkpoints of earlier releases depend on this rule."""
    sharded = math.gcd(devices, model.dim)
    expert = math.gcd(sharded, model.experts or 1, _LARGEST_PLAIN_EXPERT_AXIS)
    return Mesh(data=-1, fsdp=sharded // expert, expert=expert)


def _describe_product(shape: Shape, axes: tuple[str, ...]) -> str:
    shown = (axis for axis in axes if shape[axis] > 1 or axis in ("data", "fsdp"))
    return " x ".join(f"mesh.{axis} ({shape[axis]})" for axis in shown)


def _check_batch(recipe: StepSpec, shape: Shape) -> None:
    rows, accumulation = recipe.train.batch_size, recipe.train.accumulation
    shards = size_of(shape, ROW_AXES) * accumulation
    if rows % shards:
        unit = math.lcm(shards, recipe.lanes)
        raise RequestError(
            f"train.batch_size ({rows}) is not a multiple of {shards}: {_describe_product(shape, ROW_AXES)} "
            f"x train.accumulation ({accumulation}).",
            hint=f"Try --set train.batch_size={unit * (rows // unit + 1)}",
        )


def _check_divisors(model: Model, key: str, length: int, shape: Shape) -> None:
    if shape["expert"] > 1 and not model.experts and key == "model":
        raise RequestError(
            f"mesh.expert is {shape['expert']}, and the model has no experts.",
            hint="Set model.experts, or use --set mesh.expert=1",
        )
    heads = (f"{key}.kv_heads", model.kv_heads) if model.kv_heads > 1 else (f"{key}.heads", model.heads)
    for axis, name, size in (
        ("fsdp", f"{key}.dim", model.dim),
        ("expert", f"{key}.experts", model.experts or shape["expert"]),
        ("context", "data.sequence_length", length),
        ("tensor", *heads),
        ("tensor", f"{key}.ffn_dim", model.ffn_dim),
        ("tensor", "the vocabulary's padding", VOCAB_MULTIPLE),
    ):
        if size % shape[axis]:
            rest = "" if axis == "fsdp" else f" --set mesh.fsdp={shape['fsdp']}"
            raise RequestError(
                f"mesh.{axis} ({shape[axis]}) does not divide {name} ({size}).",
                hint=f"Try --set mesh.{axis}={math.gcd(size, shape[axis])} --set mesh.data=-1{rest}",
            )
    if model.dim % size_of(shape, WEIGHT_AXES):
        raise RequestError(
            f"{_describe_product(shape, WEIGHT_AXES)} does not divide {key}.dim ({model.dim}).",
            hint="These axes split the weights together. Give mesh.data some of their devices.",
        )
