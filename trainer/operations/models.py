"""The tools that load a model: `export`, `generate` and `eval`."""

import time
from typing import Any

import jax

from trainer.data.sources.python_docs import python_docs
from trainer.data.sources.storage import Storage
from trainer.models.sampling import Sampling
from trainer.operations import inference
from trainer.runtime import preflight
from trainer.runtime.cluster import Cluster, Membership, keep_programs_identical
from trainer.spec.errors import RequestError
from trainer.spec.parallelism.mesh import describe_mesh
from trainer.spec.recipe.parts import ModelSpec
from trainer.weights.export import export
from trainer.weights.export_adapter import export_adapter
from trainer.weights.opened import InferenceModel

_SECONDS_BETWEEN_REPORTS = 0.1


def use_model(
    tool: str,
    send: inference.Send,
    model: Any,
    staged_root: str | None,
    platform: str | None = None,
    devices: int | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    """With a `platform`, this is one of a pod's processes. Returns the summary."""
    spec, cluster, found = ModelSpec.model_validate(model), Cluster(Membership()), []
    if platform:
        preflight.choose_platform(platform)
        cluster = Cluster(Membership.from_environment())
        found = preflight.find_devices(platform, devices)
        keep_programs_identical(platform)
    is_text_needed = (source := arguments.get("source")) and source["settings"].get("builtin")
    storage = Storage(staged_root, python_docs().encode() if is_text_needed else b"")
    precision = _choose_precision(arguments.pop("dtype"), platform) if tool != "export" else "float32"
    opened = InferenceModel.of(spec, storage, cluster, found, precision)
    spec = spec.model_copy(update={"model": spec.model.settled_as(opened.model.sizes)})
    if len(found) > 1 and cluster.is_leader:
        mesh = describe_mesh(dict(opened.model.mesh.shape))
        send({"note": f"Sharded over {len(found)} x {found[0].device_kind} in {precision}; mesh: {mesh}."})
    if tool == "export":
        arguments |= {"on_progress": _ByteCounter(send), "generation_config": spec.generation_config}
        summary = (export_adapter if arguments.pop("is_adapter", False) else export)(opened, **arguments)
    elif tool == "eval":
        summary = inference.evaluate(opened, spec, send, **arguments)
    else:
        summary = inference.generate(opened, send=send, rules=Sampling(**arguments.pop("rules")), **arguments)
    cluster.leave()
    return summary


def _choose_precision(wanted: str | None, platform: str | None) -> str:
    has_accelerator = platform in ("tpu", "gpu")
    if wanted == "float16" and platform == "tpu":
        raise RequestError("A TPU does not compute in float16.", hint="Use --dtype bfloat16.")
    if wanted == "float32" and has_accelerator:  # which would otherwise round the operands of each product
        jax.config.update("jax_default_matmul_precision", "highest")
    return wanted or ("bfloat16" if has_accelerator else "float32")


class _ByteCounter:
    def __init__(self, send: inference.Send) -> None:
        self._send, self._sent_at = send, float("-inf")

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() - self._sent_at > _SECONDS_BETWEEN_REPORTS:
            self._sent_at = time.monotonic()
            self._send({"progress": {"bytes": done, "total_bytes": total}})
