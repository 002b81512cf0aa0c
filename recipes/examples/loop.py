"""Your own loop on podctl's input: a bigram model, which resumes exactly on a pod of any size.

podctl launch --pod local --storage runs --code recipes/examples --with-trainer -- python loop.py
"""

import json
import os
import sys

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from trainer import api

STEPS, SAVE_EVERY = int(os.environ.get("STEPS", 100)), 20


@jax.jit
def train_step(table, batch):
    def loss(table):
        losses = optax.softmax_cross_entropy_with_integer_labels(table[batch["inputs"]], batch["targets"])
        return losses.mean(where=batch["segments"] > 0)

    value, gradient = jax.value_and_grad(loss)(table)
    return table - 30 * gradient, value


api.join_pod()
mesh = Mesh(jax.devices(), "rows")
batches = iter(
    api.open_dataset("loop.yml", NamedSharding(mesh, PartitionSpec("rows")), overrides=sys.argv[1:])
)
table = jnp.zeros((259, 259), device=NamedSharding(mesh, PartitionSpec()))

with ocp.CheckpointManager(os.environ["PODCTL_STORAGE"]) as checkpoints:
    if saved := checkpoints.latest_step() or 0:
        weights = ocp.args.StandardRestore({"table": table})
        wanted = ocp.args.Composite(weights=weights, data=api.DatasetRestore(batches))
        table = checkpoints.restore(saved, args=wanted)["weights"]["table"]
    for step, batch in zip(range(saved + 1, STEPS + 1), batches, strict=False):
        table, loss = train_step(table, batch)
        with open(os.environ["PODCTL_EVENTS"], "a") as events:
            print(json.dumps({"event": "step", "step": step, "loss": float(loss)}), file=events)
        if step % SAVE_EVERY == 0:
            weights = ocp.args.StandardSave({"table": table})
            checkpoints.save(step, args=ocp.args.Composite(weights=weights, data=api.DatasetSave(batches)))
