"""What `bench` and its tuning share: joining the pod, the model that they time, and the clock."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from trainer.data.stream.batch import FIELDS
from trainer.runtime import preflight
from trainer.runtime.cluster import Cluster, Membership, keep_programs_identical
from trainer.sharding import build_mesh, count_slices
from trainer.spec.parallelism.mesh import mesh_shape
from trainer.spec.recipe.step import StepSpec
from trainer.training.placement import place_votes
from trainer.training.step import StepFunctions, Votes

_TIMINGS = 5
ALL_PALLAS = {"experts": 2, "attention": "pallas", "grouped_matmul": "pallas"}


class Scale(NamedTuple):
    precision: str
    matrix: int
    collective_bytes: int  # on each device
    dim: int
    layers: int
    length: int
    rows: int  # on each device

    @classmethod
    def of(cls, platform: str) -> "Scale":
        if platform == "cpu":
            return cls("float32", 768, 4 << 20, 256, 1, 128, 2)
        return cls("bfloat16", 8192, 128 << 20, 2048, 4, 2048, 2)  # meant to fit the 8 GiB of a v2 core

    def step_spec(self, devices: int, **options: Any) -> StepSpec:
        model = {"dim": self.dim, "layers": self.layers, "heads": self.dim // 128, "vocab_size": 4 * self.dim}
        return StepSpec.model_validate(
            {
                "model": model | {"ffn_dim": self.dim * 11 // 4, "remat": "dots", **options},
                "data": {"sequence_length": self.length, "lanes": 1},
                "train": {"batch_size": self.rows * devices, "precision": self.precision},
            }
        )


class TimedStep(NamedTuple):
    seconds: float
    first_gradient_norm: float
    last_loss: float


def join(platform: str, devices: int) -> Cluster:
    preflight.choose_platform(platform)
    cluster = Cluster(Membership.from_environment())
    preflight.find_devices(platform, devices)
    keep_programs_identical(platform)
    return cluster


def whole_pod(spec: StepSpec) -> Mesh:
    devices = jax.devices()
    return build_mesh(mesh_shape(spec, len(devices), count_slices(devices)), devices)


def best_seconds(work: Callable[[], Any], cluster: Cluster) -> float:
    """`work` has been compiled, since CPU collectives give a late host only seconds."""
    seconds = []
    for _ in range(1 + _TIMINGS):
        cluster.wait_for_all()
        began = time.perf_counter()
        jax.block_until_ready(work())
        seconds.append(time.perf_counter() - began)
    return min(seconds[1:])


def time_step(spec: StepSpec, functions: StepFunctions, cluster: Cluster) -> TimedStep:
    """Every row is one document."""
    shape, metrics = (spec.train.batch_size, spec.row_length), []
    step, state = functions.compile_train_step(), functions.create_state()
    places = np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
    fields = dict.fromkeys(FIELDS, places % functions.model.vocab_size) | {
        "segments": np.ones_like(places),
        "positions": places,
    }
    batch = {
        name: jax.make_array_from_callback(shape, functions.batch_sharding, rows.__getitem__)
        for name, rows in fields.items()
    }
    votes = place_votes(Votes(False, True), functions.votes_sharding)

    def train() -> Any:
        nonlocal state
        state, own = step(state, batch, np.float32(1e-4), votes)
        metrics.append(own)
        return state

    seconds = best_seconds(train, cluster)
    return TimedStep(seconds, float(metrics[0]["gradient_norm"]), float(metrics[-1]["loss"]))
