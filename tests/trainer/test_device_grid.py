import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.torus import KINDS, Router, groups_along, made_up_tpus
from trainer.device_grid import device_grid
from trainer.spec.accelerators import FAMILIES, parse_accelerator, usual_accelerators
from trainer.spec.parallelism.mesh import AXES
from trainer.spec.parallelism.torus import link_loads, place, slice_torus, torus_of

ODD_SIZES = [parse_accelerator(name) for name in ("v5p-384", "v4-24", "v6e-12", "v3-96", "tpu7x-640")]


def devices_of(accelerator, slices=1):
    lengths = slice_torus(accelerator).shape[1:]
    return made_up_tpus(KINDS[accelerator.family.name], lengths, accelerator.family.devices_per_chip, slices)


def grid_of(devices, slices=1, **sizes):
    return device_grid([sizes.get(axis, 1) for axis in AXES], devices, slices)


def random_sizes(devices, rng):
    sizes, axes = dict.fromkeys(AXES, 1), rng.sample(AXES, rng.randint(2, len(AXES)))
    for factor in (2, 3, 5):
        while devices % factor == 0:
            sizes[rng.choice(axes)] *= factor
            devices //= factor
    assert devices == 1
    return sizes


def places_in(group):
    return np.array([(device.core_on_chip, *device.coords) for device in group])


def sides_of(grid, axis):
    """Return the sizes of the smallest boxes of chips that hold the axis's groups."""
    return {
        tuple(sorted(np.ptp(places_in(group)[:, 1:], axis=0) + 1)) for group in groups_along(grid, [axis])
    }


@pytest.mark.parametrize(
    ("name", "shape", "rings"),
    [
        ("v6e-1", (1,), 0),
        ("v6e-64", (1, 8, 8), 0),
        ("v5e-128", (1, 8, 16), 1),
        ("v6e-256", (1, 16, 16), 2),
        ("v2-512", (2, 16, 16), 2),
        ("v3-512", (2, 16, 16), 0),
        ("v3-1024", (2, 16, 32), 1),
        ("v4-8", (1, 2, 2), 0),
        ("v4-64", (1, 2, 4, 4), 0),
        ("v4-128", (1, 4, 4, 4), 3),
        ("tpu7x-256", (2, 4, 4, 8), 3),
        ("v5p-384", (1, 4, 4, 12), 3),
        ("v5p-12288", (1, 16, 16, 24), 3),
    ],
)
def test_a_slice_has_its_published_shape_and_wraparound_links(name, shape, rings):
    torus = slice_torus(parse_accelerator(name))

    assert torus.shape == shape
    assert torus.wraps == (False,) * (len(shape) - rings) + (True,) * rings


@pytest.mark.parametrize("family", FAMILIES)
def test_the_real_mesh_has_the_placement_that_the_time_bound_assumes(family):
    rng = random.Random(family)
    accelerators = [size for size in usual_accelerators() + ODD_SIZES if size.family.name == family]
    for accelerator, slices in ((size, count) for size in accelerators for count in (1, 1, 1, 2, 3)):
        if accelerator.devices * slices > 4096:
            continue
        torus, within = slice_torus(accelerator), random_sizes(accelerator.devices, rng)
        devices = devices_of(accelerator, slices)

        grid = grid_of(devices, slices, **within | {"data": within["data"] * slices})

        assert sorted(device.id for device in grid.flat) == list(range(len(devices)))
        for index, part in enumerate(np.split(grid, slices)):
            assert {device.slice_index for device in part.flat} == {index}
        strides = np.ones(len(torus.shape), int)
        for axis, block in place(torus, within).items():
            groups = groups_along(part, [axis])
            places = places_in(groups.flat).reshape(*groups.shape, -1)[..., : len(block)]
            offsets = np.sort(places - places.min(axis=1, keepdims=True), axis=1)
            expected = np.sort(np.array(list(np.ndindex(block))) * strides, axis=0)
            assert (offsets == expected).all(), (accelerator.name, within, axis)
            strides *= block
        assert tuple(strides) == torus.shape


@pytest.mark.parametrize(
    ("name", "sizes", "axis", "sides"),
    [
        ("v6e-256", {"fsdp": 32, "expert": 8}, "expert", (1, 2, 4)),
        ("v6e-256", {"fsdp": 32, "expert": 8}, "fsdp", (1, 13, 15)),  # It reaches round both rings.
        ("v6e-256", {"fsdp": 16, "expert": 16}, "expert", (1, 4, 4)),
        ("v5e-64", {"fsdp": 16, "tensor": 4}, "tensor", (1, 2, 2)),
        ("v5e-64", {"fsdp": 8, "context": 8}, "context", (1, 2, 4)),
        ("v5e-256", {"data": 4, "fsdp": 64}, "fsdp", (1, 4, 16)),
        ("v4-128", {"fsdp": 8, "expert": 8}, "expert", (2, 2, 2)),
        ("v3-128", {"fsdp": 16, "expert": 8}, "expert", (1, 2, 2)),
        ("v3-128", {"fsdp": 64, "tensor": 2}, "tensor", (1, 1, 1)),
    ],
    ids=str,
)
def test_an_axis_that_blocks_the_layers_is_compact(name, sizes, axis, sides):
    assert sides_of(grid_of(devices_of(parse_accelerator(name)), **sizes), axis) == {sides}


@pytest.mark.parametrize("name", ["v3-128", "v4-128", "v5p-512", "v5e-64", "v6e-256"])
def test_a_tensor_axis_of_four_stays_within_one_host(name):
    accelerator = parse_accelerator(name)

    grid = grid_of(devices_of(accelerator), fsdp=accelerator.devices // 4, tensor=4)

    hosts = {len({device.process_index for device in group}) for group in groups_along(grid, ["tensor"])}
    assert hosts == {1}


def test_fsdp_alone_on_a_small_slice_is_one_ring_of_neighbours():
    places = places_in(grid_of(devices_of(parse_accelerator("v6e-16")), fsdp=16).flat)

    assert (abs(places - np.roll(places, 1, axis=0)).sum(axis=1) == 1).all()


def test_neither_the_order_of_the_devices_nor_that_of_the_dimensions_moves_an_axis():
    upright, sideways = (made_up_tpus(KINDS["v5e"], lengths) for lengths in ((8, 16), (16, 8)))
    random.Random(0).shuffle(sideways)

    grids = (grid_of(devices, data=2, fsdp=8, expert=8) for devices in (upright, sideways))

    for first, second in zip(*(grid.flat for grid in grids), strict=True):
        assert first.coords[:2] == second.coords[1::-1]


@given(st.data())
@settings(max_examples=60)
def test_any_subset_of_any_tpu_gets_a_valid_mesh(data):
    kind, cores = data.draw(
        st.sampled_from([("TPU v3", 2), ("TPU v4", 1), ("TPU v4", 2), ("TPU v6 lite", 1), ("TPU v99", 1)])
    )
    lengths = data.draw(st.sampled_from([(2, 2), (4, 4), (2, 6), (6, 10)]))
    devices = made_up_tpus(kind, lengths, cores)
    count = data.draw(st.sampled_from([n for n in (1, 2, 3, 4, 6, 8, 12, 16, 60) if n <= len(devices)]))
    rng = data.draw(st.randoms(use_true_random=False))
    subset = data.draw(st.sampled_from([devices[:count], devices[-count:], rng.sample(devices, count)]))
    sizes = random_sizes(count, rng)

    grid = grid_of(subset, **sizes)

    assert grid.shape == tuple(sizes.values())
    assert set(grid.flat) == set(subset)


@pytest.mark.parametrize(
    ("family", "lengths", "rings"),
    [
        ("v6e", (2, 4), ()),
        ("v6e", (4, 6), ()),
        ("v6e", (4, 16), (None, 16)),
        ("v3", (4, 4), ()),
        ("v2", (2, 16), (None, 16)),
        ("v4", (2, 2, 4), ()),
        ("v4", (4, 4, 4), (4, 4, 4)),
        ("tpu7x", (2, 2, 2), ()),
    ],
    ids=str,
)
def test_the_closed_forms_agree_with_a_router_on_the_real_mesh(family, lengths, rings):
    rng, cores = random.Random(str((family, lengths))), FAMILIES[family].devices_per_chip
    torus, devices = torus_of(FAMILIES[family], lengths, cores), made_up_tpus(KINDS[family], lengths, cores)
    for _ in range(8):
        sizes = random_sizes(len(devices), rng)
        router, placement = Router(grid_of(devices, **sizes), (*rings, None)), place(torus, sizes)
        cases = [
            ("all-gather", rng.sample(list(placement), rng.randint(1, len(placement)))) for _ in range(3)
        ]
        if (
            len(placement) > 1
        ):  # A single axis is in JAX's order, whose reverse is not always its mirror image.
            cases += [("collective-permute", [axis]) for axis in placement]
        for kind, axes in cases + [("all-to-all", [axis]) for axis in placement]:
            routed = max(router.loads(kind, axes).values(), default=0)

            assert max(link_loads(torus, placement, kind, axes)) == pytest.approx(routed), (sizes, kind, axes)
