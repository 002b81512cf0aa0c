"""A run that saved to its pod's own disk outlives the pod, and is still known by its name."""

import json

import pytest

from tests.support.cli import QUICK_COMPILE
from tests.support.storage import STORAGE, bucket_for, create_pod, rescued

pytestmark = pytest.mark.slow
ON_ITS_CPU = ["--pod=tpu", "--platform=cpu"]


def test_a_spot_pod_may_not_save_to_its_own_disk(podctl, cloud, cache, recipe, in_process, refusal):
    with bucket_for(podctl, cloud, cache):
        create_pod(in_process, "--spot", accelerator="v4-8")

        assert "is a spot pod" in refusal("launch", recipe, *ON_ITS_CPU, "--detach")


@pytest.mark.long
def test_a_run_goes_on_by_its_name_from_the_copy_that_was_made_before_its_pod_was_deleted(
    podctl, cloud, cache, recipe, in_process
):
    cloud.worker_variables |= QUICK_COMPILE
    with bucket_for(podctl, cloud, cache) as buckets:
        create_pod(in_process, accelerator="v4-8")
        podctl("launch", recipe, *ON_ITS_CPU, "--name=job", "--set=export=my-model", "--set=lora={}")

        podctl("launch", "--pod=tpu", "--on-finish=delete", f"--storage={STORAGE}", "--", "true")

        assert not cloud.live_nodes()
        assert json.loads(rescued(buckets, "job", "my-model/config.json"))["model_type"] == "llama"
        assert [each["path"] for each in podctl.json("checkpoints", "job", "--json")] == [f"{STORAGE}/job/20"]
        assert f"holds {STORAGE}/job/20" in podctl("export", "job", "out")
        create_pod(in_process, accelerator="v4-8")
        podctl("resume", "job", *ON_ITS_CPU, "--set=train.steps=22", "--set=export=false")
        steps = [row["step"] for row in podctl.metrics("job")]
        assert "resuming after step 20" in podctl("logs", "job")

    assert steps == list(range(1, 23))
