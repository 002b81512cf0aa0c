"""Trace MaxText's train step for a TPU pod, and count it. It runs in MaxText's own environment.

The argument names a case of `against_maxtext`. The last line of the output has the counts, as JSON.
"""

import sys
from pathlib import Path


def refuse_the_network(event: str, arguments: tuple) -> None:
    """MaxText holds Google Cloud's clients, and none may look for credentials."""
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        sys.exit(f"error: MaxText tried {event}{arguments}")


def main() -> None:
    import jax
    import maxtext
    import numpy as np
    from flax.core.spmd import logical_axis_rules
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train import train, train_compile
    from maxtext.utils import maxtext_utils, sharding

    from benchmarks.against_maxtext import CASES, LAYOUTS, print_counts

    case = CASES[sys.argv[1]]
    work = case.workload(LAYOUTS["FSDP"])
    settings = [f"{key}={value}" for key, value in case.maxtext_settings().items()]
    config = pyconfig.initialize(["", str(Path(maxtext.__path__[0], "configs/base.yml")), *settings])
    assert config.micro_batch_size_to_train_on == work.recipe.train.batch_size
    # MaxText needs a concrete mesh, and chooses its kernels by the devices' platform.
    device = jax.devices()[0]
    type(device).platform, type(device).device_kind = "tpu", f"TPU {work.accelerator.family.name}"
    shape = [work.devices if axis == "fsdp" else 1 for axis in config.mesh_axes]
    mesh = jax.sharding.Mesh(np.full(shape, device), config.mesh_axes)
    arguments, _, layout, _, model = train_compile.get_shaped_inputs(mesh, config)
    of_weights, layout = sharding.maybe_update_params_sharding_with_opt(config, layout)
    step, given, returned, static, donated = maxtext_utils.get_functional_train_with_signature(
        train.train_step, sharding.get_input_data_sharding(config, mesh), layout, model, config, of_weights
    )
    jitted = jax.jit(
        step, in_shardings=given, out_shardings=returned, static_argnums=static, donate_argnums=donated
    )
    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        print_counts(jitted.trace(*arguments), mesh.abstract_mesh, work)


if __name__ == "__main__":
    sys.addaudithook(refuse_the_network)
    main()
