"""A pytest plugin: the tests marked `tpu_compiler` run only with `--tpu-compiler`, and a run says so."""

import pytest

_NOT_RUN = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--tpu-compiler", action="store_true", help="run only the tests that need libtpu")


@pytest.hookimpl(tryfirst=True)  # before -m and -k, so that the count is the same for every selection
def pytest_collection_modifyitems(config, items):
    needing = [item for item in items if item.get_closest_marker("tpu_compiler")]
    others = [item for item in items if item not in needing]
    is_wanted = config.getoption("--tpu-compiler")
    items[:], left_out = (needing, others) if is_wanted else (others, needing)
    config.hook.pytest_deselected(items=left_out)
    config.stash[_NOT_RUN] = 0 if is_wanted else len(needing)
    if hasattr(config, "workeroutput"):  # With xdist, only the workers collect.
        config.workeroutput["not_run"] = config.stash[_NOT_RUN]


def pytest_testnodedown(node):
    if count := getattr(node, "workeroutput", {}).get("not_run"):
        node.config.stash[_NOT_RUN] = count


def pytest_unconfigure(config):
    if (count := config.stash.get(_NOT_RUN, 0)) and not hasattr(config, "workeroutput"):
        print(
            f"{count} tests were not run: they need libtpu, the TPU compiler, which installs only on x86-64 "
            "Linux and which not every package index serves. `scripts/test --tpu-compiler` runs them."
        )
