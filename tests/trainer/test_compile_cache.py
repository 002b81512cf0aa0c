import jax
import numpy as np
import pytest
from etils import epath

from tests.support.meshes import mesh_of
from trainer.runtime.cluster import Cluster, Membership
from trainer.runtime.compile_cache import CompileCache


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.delenv("PODCTL_COMPILE_CACHE")
    said = []

    def times(factor):
        """The answer, whether it came from the cache, and any complaints."""
        cache = CompileCache(epath.Path(tmp_path), mesh_of(), Cluster(Membership()), said.append)
        given = {"x": np.float32(2)}
        answer = cache(jax.jit(lambda tree: {"y": factor * tree["x"]}).lower(given))(given)
        cache.finish()
        return float(answer["y"]), bool(cache.hits), *said

    return times


def test_only_the_same_program_under_the_same_flags_is_reused(run, monkeypatch):
    assert [run(3), run(3), run(4)] == [(6, False), (6, True), (8, False)]
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--another")
    assert [run(3), run(3)] == [(6, False), (6, True)]
    monkeypatch.setenv("PODCTL_COMPILE_CACHE", "off")
    assert run(3) == (6, False)


@pytest.mark.parametrize("spoil", [lambda old: old[:-9], lambda old: old[:99] + bytes(8) + old[107:]])
def test_a_damaged_program_is_compiled_again_and_replaced(run, tmp_path, spoil):
    run(3)
    (entry,) = tmp_path.glob(".compiled/*")
    entry.write_bytes(spoil(entry.read_bytes()))
    assert [run(3), run(3)] == [(6, False), (6, True)]


def test_a_folder_that_cannot_be_written_costs_only_a_line(run, tmp_path):
    (tmp_path / ".compiled").touch()
    answer, is_hit, complaint = run(3)
    assert (answer, is_hit) == (6, False)
    assert complaint.startswith(f"cannot keep a compiled program in {tmp_path}/.compiled")
