import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.corpus import make_recipe
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.parallelism.mesh import mesh_shape

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("mesh", "model", "devices", "slices", "expected"),
    [
        ("auto", {}, 8, 1, {"fsdp": 8}),
        ("auto", {}, 6, 1, {"data": 3, "fsdp": 2}),
        ("auto", {}, 8, 2, {"data": 2, "fsdp": 4}),
        ("auto", {"experts": 6}, 8, 1, {"fsdp": 4, "expert": 2}),
        ("auto", {"experts": 64}, 32, 1, {"fsdp": 4, "expert": 8}),
        ({"tensor": 2}, {}, 8, 1, {"fsdp": 4, "tensor": 2}),
        ({"tensor": 4, "context": 2}, {"kv_heads": 1}, 8, 1, {"context": 2, "tensor": 4}),
        ({"data": -1}, {}, 8, 1, {"data": 8}),
        ({"data": 1, "fsdp": -1, "expert": 1, "tensor": 1}, {}, 4, 1, {"fsdp": 4}),
    ],
)
def test_the_mesh_takes_all_devices(mesh, model, devices, slices, expected):
    shape = mesh_shape(make_recipe(mesh=mesh, model=model, train={"batch_size": 96}), devices, slices)
    assert {axis: size for axis, size in shape.items() if size > 1} == expected


@pytest.mark.parametrize(
    ("mesh", "model", "expected"),
    [
        ({"tensor": 3}, {}, "does not fit"),
        ({"fsdp": 4}, {}, "does not fit"),
        ({"tensor": 4}, {}, r"model.kv_heads \(2\)"),
        ({"tensor": 8}, {"kv_heads": 1}, r"model.heads \(4\)"),
        ({"expert": 2}, {}, "the model has no experts"),
        ({"expert": 4}, {"experts": 6}, r"model.experts \(6\)"),
        ({"context": 8}, {}, r"data.sequence_length \(20\)"),
        ({"context": 4}, {"dim": 12, "heads": 2}, r"x mesh.context \(4\) does not divide model.dim"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(mesh, model, expected):
    with pytest.raises(RequestError, match=expected):
        mesh_shape(make_recipe(mesh=mesh, model=model, data={"sequence_length": 20}), 8)


def test_only_the_data_axis_may_cross_slices():
    with pytest.raises(RequestError, match=r"mesh.data \(1\) is not a multiple of the 2 slices"):
        mesh_shape(make_recipe(mesh={"tensor": 2}), 8, 2)


@given(st.integers(1, 64), st.integers(1, 6), st.integers(1, 20), st.integers(1, 4))
def test_a_batch_divides_or_the_suggested_one_does(devices, lanes, rows_per_lane, accumulation):
    def shape_for(batch_size):
        train = {"batch_size": batch_size, "accumulation": accumulation}
        return mesh_shape(make_recipe(data={"lanes": lanes}, train=train), devices)

    batch_size = lanes * rows_per_lane
    if batch_size % (devices * accumulation):
        with pytest.raises(RequestError) as caught:
            shape_for(batch_size)
        batch_size = int(caught.value.hint.rpartition("=")[2])
    assert math.prod(shape_for(batch_size).values()) == devices


@pytest.mark.parametrize(
    ("name", "devices"),
    [("v2-32", 32), ("v3-128", 128), ("v4-64", 32), ("v5litepod-1", 1), ("v5p-128", 64), ("tpu7x-32", 32)],
)
def test_an_accelerators_name_gives_its_devices(name, devices):
    assert parse_accelerator(name).devices == devices
