"""`eval`, `generate` and a run's eval check the kernels that they use, and ask for float32 products."""

import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.checkpoints import save_random_model
from tests.support.corpus import make_recipe, model_of
from tests.support.peer import recipe_from
from trainer.data.sources.storage import Storage
from trainer.evaluation.evaluator import Evaluator
from trainer.kernels import choice, fallback
from trainer.kernels.attention import reference_attention
from trainer.kernels.choice import KernelCall, Kernels
from trainer.kernels.grouped_matmul import reference_grouped_matmul
from trainer.kernels.self_check import InferenceCheck
from trainer.models import exchange_check
from trainer.models.sampling import Sampling
from trainer.operations.models import generate, with_checked_exchange
from trainer.runtime.cluster import Cluster, Membership
from trainer.spec.errors import WorkError
from trainer.spec.kernel_sizes import RELEASED, SIZES_VARIABLE
from trainer.weights.opened import InferenceModel

ALONE = Cluster(Membership())
REQUESTS = [([257, *range(40)], [*range(first, first + 20)]) for first in (50, 100, 150)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"), model={"experts": 2, "layers": 1})


@pytest.fixture(autouse=True)
def new_sizes(monkeypatch):
    monkeypatch.setenv(SIZES_VARIABLE, "attention=auto,backward=fused,matmul=14")
    monkeypatch.setattr(fallback, "_has_fallen_back", False)


def opened(folder, devices=1, **kernels):
    recipe = recipe_from(folder, model={"from": str(folder), **kernels})
    return InferenceModel.of(model_of(recipe), Storage(), ALONE, jax.devices()[:devices])


def scores(model, warn=print):
    evaluator = Evaluator(model.model, model.tokenizer, ALONE, warn=warn)
    scored = evaluator.run(model.load(), lambda: evaluator.score(REQUESTS))
    return np.concatenate([result.log_probabilities for result in scored])


def test_a_kernel_that_is_wrong_only_for_evals_gaps_sends_it_back_to_the_released_sizes(folder, monkeypatch):
    def ignores_gaps(q, k, v, spans, lowering, window):
        return reference_attention(q, k, v, spans if lowering.sizes == RELEASED else spans[..., :2])

    monkeypatch.setattr(choice, "flash_attention", ignores_gaps)
    warnings = []

    checked = scores(opened(folder, attention="pallas"), warnings.append)

    np.testing.assert_allclose(checked, scores(opened(folder)), atol=1e-5)
    assert ["attention kernel differs" in line and "went back" in line for line in warnings] == [True]


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.long_except("1")
def test_a_kernel_that_is_wrong_at_every_size_stops_generation(folder, monkeypatch, devices):
    def wrong_for_small_tiles(x, matrices, tiles, lowering):
        return reference_grouped_matmul(x, matrices, tiles) * (2 if len(x) == 16 * len(tiles.groups) else 1)

    monkeypatch.setattr(choice, "pallas_grouped_matmul", wrong_for_small_tiles)
    notes = []

    with pytest.raises(WorkError, match="grouped matmul kernel differs") as caught:
        generate(opened(folder, devices, grouped_matmul="pallas"), "Once", 0, Sampling(2, 0), notes.append)

    assert "--platform cpu" in caught.value.hint
    assert notes == []


def test_a_kernel_that_is_wrong_on_one_worker_stops_them_all():
    values, barrier = {}, Barrier(2, timeout=60)

    class Thread:
        def __init__(self, number):
            self.number = number

        def gather(self, value):
            values[self.number] = value
            barrier.wait()
            gathered = [values[0], values[1]]
            barrier.wait()
            return gathered

    def failure_of(number):
        def attention(*inputs):
            return reference_attention(*inputs) * (jnp.nan if number else 1)

        kernels = Kernels(attention, traced={KernelCall("attention", "float32", (16, 4))})
        check = InferenceCheck(make_recipe().model, kernels, jax.devices()[0], Thread(number), [].append)
        with pytest.raises(WorkError) as caught:
            check.attempt(lambda: None)
        return caught.value.message

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setenv(SIZES_VARIABLE, "released")
        assert ["the error is nan" in message for message in pool.map(failure_of, range(2))] == [True, True]


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.long_except("1")
def test_every_product_that_inference_lowers_in_float32_asks_for_float32(folder, tmp_path, devices):
    """Without `HIGHEST` in the program, a TPU would round the operands to bfloat16."""
    model = opened(folder, devices)
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        scores(model)
        generate(model, "Once", 0, Sampling(2, 0))
    finally:
        jax.config.update("jax_dump_ir_to", "")

    programs = [re.findall(r"stablehlo\.dot_general.*", path.read_text()) for path in tmp_path.glob("*.mlir")]

    assert sum(map(bool, programs)) >= 3  # scoring, reading the prompt, and decoding
    assert [line for products in programs for line in products if "[HIGHEST, HIGHEST]" not in line] == []


@pytest.mark.long
def test_inference_takes_the_padded_exchange_if_the_ragged_one_fails(folder, monkeypatch):
    def delivers_nothing(operands, outputs, slices, names):
        return outputs

    monkeypatch.setattr(exchange_check, "choose_transport", lambda _: delivers_nothing)
    model, notes = opened(folder, 8), []

    checked = with_checked_exchange(model, notes.append)

    assert (model.model.settings.exchange, checked.model.settings.exchange) == ("auto", "padded")
    assert ["The padded exchange is used instead" in note["note"] for note in notes] == [True]
    np.testing.assert_array_equal(scores(checked), scores(model))
