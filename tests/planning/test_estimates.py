import pytest

from podctl.planning.sizes import size_series
from podctl.runs.jobs.trainer_checks import check_memory
from tests.support.corpus import make_recipe
from trainer.runtime import hardware
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.estimates.costs import model_flops
from trainer.spec.estimates.workload import Workload
from trainer.spec.families import PRESETS

GIB = 2**30


def workload(preset, accelerator="v3-128", rows=512, **model):
    recipe = make_recipe(
        model=PRESETS[preset] | model, data={"sequence_length": 2048}, train={"batch_size": rows}
    )
    return Workload(recipe, 32_000, parse_accelerator(accelerator))


@pytest.mark.parametrize(("window", "pairs"), [(None, 2048 * 2049 // 2), (2, 2 * 2048 - 1)])
def test_flops_are_six_for_each_weight_and_twelve_for_each_pair_of_tokens(window, pairs):
    work = workload("mixtral-8x7b", sliding_window=window)
    multiplied = work.active_parameters - 32_000 * 4096 - 65 * 4096  # without the embedding and the norms

    assert (work.parameters, work.active_parameters) == (46_702_792_704, 12_879_925_248)  # as published
    assert model_flops(work) == pytest.approx(512 * (2048 * 6 * multiplied + 12 * 32 * 4096 * pairs))


@pytest.mark.parametrize("preset", ["llama-3b", "mixtral-8x7b", "palm-8b"])
def test_the_sizes_that_largest_tries_are_valid_and_ascend(preset):
    models = size_series(workload(preset, "v5e-1"))
    assert [candidate.parameters for candidate in models] == sorted(
        {candidate.parameters for candidate in models}
    )
    assert {Workload.from_json(candidate.to_json()).recipe.model.head_dim for candidate in models} == {
        workload(preset).recipe.model.head_dim
    }


def test_launch_warns_of_what_may_not_fit_and_refuses_what_cannot(podctl):
    def check(preset, accelerator):
        return check_memory(workload(preset).recipe, parse_accelerator(accelerator), 1)

    assert check("llama-7b", "v6e-256").endswith("on each device, with remat dots and accumulation 1.")
    assert "will probably not fit. `podctl plan RECIPE --accelerator v3-8`" in check("llama-7b", "v3-8")
    with pytest.raises(RequestError, match=r"state alone take 95\.6 GiB on each device, which has 15\.5"):
        check("llama-70b", "v3-8")


@pytest.mark.parametrize(
    ("message", "is_hbm", "needed"),
    [
        ("Ran out of memory in memory space hbm. Used 20.50G of 15.48G hbm.", True, 20.5 * GIB),
        ("Allocation (size=34359738368) would exceed memory (size=17179869184) :: space=hbm", True, 32 * GIB),
        ("Ran out of memory in memory space vmem while allocating on stack\nhbm", False, None),
    ],
)
def test_a_refusal_for_hbm_is_told_from_others(message, is_hbm, needed):
    error = RuntimeError(f"RESOURCE_EXHAUSTED: {message}")
    assert (hardware.is_out_of_device_memory(error), hardware.needed_bytes(error)) == (
        is_hbm,
        needed,
    )
