import jax
import jax.numpy as jnp
import pytest

from tests.support.corpus import make_recipe
from trainer.kernels import choice, self_check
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


def test_a_run_with_rollouts_also_checks_the_shapes_of_its_prompts_and_of_decoding(monkeypatch):
    rl = {"reward_function": "a.py:f", "max_new_tokens": 24, "group_size": 2}
    model = RECIPE.model.model_dump(exclude_unset=True)
    recipe = make_recipe(task="grpo", model=model, rl=rl, data={"sequence_length": 256})
    checked = []
    monkeypatch.setattr(self_check, "kernel_errors", lambda _, __, calls: checked.extend(calls) or {})

    measure_errors(KernelSizes(None, True, 14), recipe)

    first_sizes = [(call.key, call.shape[0]) for call in checked]
    assert first_sizes == [
        ("attention", 256),
        ("attention", 232),
        ("grouped_matmul", 16),
        ("grouped_matmul", 64),
    ]


@pytest.mark.parametrize(
    ("job", "kernel"),
    [("attention", ignores_documents), ("attention", gives_nan), ("grouped_matmul", forgets_a_gradient)],
)
def test_a_kernel_that_is_wrong_stops_the_run(job, kernel):
    with pytest.raises(WorkError, match="differs from the reference implementation") as caught:
        check_errors(kernel_errors(Kernels(**{job: kernel}), RECIPE.model, [CALLS[job]]))
    assert f"--set model.{job}=reference" in caught.value.hint


def test_the_kernels_of_a_reward_model_are_checked_too(monkeypatch):
    monkeypatch.setattr(choice, "flash_attention", lambda *inputs: ignores_documents(*inputs[:4]))
    reward_model = RECIPE.model.model_dump(exclude_unset=True) | {
        "from": "run:judge",
        "grouped_matmul": "auto",
    }
    recipe = make_recipe(task="grpo", rl={"reward_model": reward_model, "max_new_tokens": 2, "group_size": 2})

    with pytest.raises(WorkError, match=r"attention kernel of rl\.reward_model differs") as caught:
        check_errors(measure_errors(KernelSizes(None, True, 14), recipe))

    assert "--set rl.reward_model.attention=reference" in caught.value.hint
