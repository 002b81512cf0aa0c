"""Compile MaxText's train step for this machine's CPU devices. It runs in MaxText's own environment.

The argument is its settings, as JSON. The last line of the output is what was found.
"""

import json
import sys
from pathlib import Path


def refuse_the_network(event: str, arguments: tuple) -> None:
    """MaxText holds Google Cloud's clients, and none may look for credentials."""
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        sys.exit(f"error: MaxText tried {event}{arguments}")


def main() -> None:
    import jax
    import maxtext
    from flax.core.spmd import logical_axis_rules
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train import train, train_compile
    from maxtext.utils import maxtext_utils, sharding

    from benchmarks.step_figures import figures_of

    settings = [f"{key}={value}" for key, value in json.loads(sys.argv[1]).items()]
    config = pyconfig.initialize(["", str(Path(maxtext.__path__[0], "configs/base.yml")), *settings])
    mesh = jax.sharding.Mesh(maxtext_utils.create_device_mesh(config, jax.devices()), config.mesh_axes)
    arguments, _, layout, _, model = train_compile.get_shaped_inputs(mesh, config)
    of_weights, layout = sharding.maybe_update_params_sharding_with_opt(config, layout)
    step, given, returned, static, donated = maxtext_utils.get_functional_train_with_signature(
        train.train_step, sharding.get_input_data_sharding(config, mesh), layout, model, config, of_weights
    )
    jitted = jax.jit(
        step, in_shardings=given, out_shardings=returned, static_argnums=static, donate_argnums=donated
    )
    with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
        print(json.dumps(figures_of(jitted.trace(*arguments), mesh.size)))


if __name__ == "__main__":
    sys.addaudithook(refuse_the_network)
    main()
