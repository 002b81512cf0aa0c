import jax
import jax.numpy as jnp
import pytest

from tests.support.corpus import make_recipe
from trainer.kernels.attention import reference_attention
from trainer.kernels.choice import KernelCall, Kernels
from trainer.kernels.grouped_matmul import reference_grouped_matmul
from trainer.kernels.self_check import check_errors, kernel_errors, measure_errors
from trainer.spec.errors import WorkError
from trainer.spec.kernel_sizes import KernelSizes

RECIPE = make_recipe(model={"experts": 4, "attention": "pallas", "grouped_matmul": "pallas"})
CALLS = {
    "attention": KernelCall("attention", "bfloat16", (64, 2)),
    "grouped_matmul": KernelCall("grouped_matmul", "bfloat16", (16, 32, 64)),
}


def ignores_documents(q, k, v, spans):
    return reference_attention(q, k, v, spans.at[..., 0].set(0))


def forgets_a_gradient(x, matrices, tiles):
    return reference_grouped_matmul(x, jax.lax.stop_gradient(matrices), tiles)


def gives_nan(*inputs):
    return reference_attention(*inputs) * jnp.nan


def test_the_pallas_kernels_pass_in_bfloat16():
    lines = check_errors(measure_errors(KernelSizes(512, True, 14), RECIPE))
    assert [0 < float(line.split()[-1]) < 0.01 for line in lines] == [True, True]


@pytest.mark.parametrize(
    ("job", "kernel"),
    [("attention", ignores_documents), ("attention", gives_nan), ("grouped_matmul", forgets_a_gradient)],
)
def test_a_kernel_that_is_wrong_stops_the_run(job, kernel):
    with pytest.raises(WorkError, match="differs from the reference implementation") as caught:
        check_errors(kernel_errors(Kernels(**{job: kernel}), RECIPE.model, [CALLS[job]]))
    assert f"--set model.{job}=reference" in caught.value.hint
