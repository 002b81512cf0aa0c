import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.corpus import make_recipe
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.layout import mesh_shape


@pytest.mark.parametrize(
    ("mesh", "devices", "expected"),
    [
        ("auto", 8, (1, 8, 1)),
        ("auto", 6, (3, 2, 1)),
        ({"tensor": 2}, 8, (1, 4, 2)),
        ({"data": -1}, 8, (8, 1, 1)),
        ({"data": 1, "fsdp": -1, "expert": 1, "tensor": 1}, 4, (1, 4, 1)),
    ],
)
def test_the_mesh_takes_all_devices(mesh, devices, expected):
    assert tuple(mesh_shape(make_recipe(mesh=mesh, train={"batch_size": 24}), devices).values()) == expected


@pytest.mark.parametrize(
    ("mesh", "expected"),
    [
        ({"tensor": 3}, "does not fit"),
        ({"fsdp": 4}, "does not fit"),
        ({"tensor": 4}, r"model.kv_heads \(2\)"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(mesh, expected):
    with pytest.raises(RequestError, match=expected):
        mesh_shape(make_recipe(mesh=mesh), 8)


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
