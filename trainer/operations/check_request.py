"""`python -m trainer.operations.check_request`: refuse, before a run starts, what its trainer would refuse.

It runs on worker 0's CPU, and reads its request from $PODCTL_REQUEST. It prints the refusal as JSON, or
null. Any other fault, such as an outage or a time-out, is left for the trainer to report or to get past.
"""

import functools
import json
import math
import os
import signal
import sys
from typing import TYPE_CHECKING, Any

from trainer.spec.errors import RequestError
from trainer.spec.recipe.hf_config import CONFIG
from trainer.spec.recipe.schema import Recipe
from trainer.spec.sources.files import is_url
from trainer.spec.storage.checkpoint_files import complete_steps
from trainer.spec.storage.claim import another_runs
from trainer.spec.storage.record_folder import EXPORT
from trainer.spec.storage.store import open_store

if TYPE_CHECKING:
    from trainer.data.stream.pipeline import Pipeline

_MAX_SECONDS = 180
_MAX_BYTES_FOR_A_BATCH = 32 << 20


class _Checks:
    """Each check imports its own libraries, since most launches need neither JAX nor the harness."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._recipe = Recipe.model_validate(request["settings"])
        self._place, self._staged_root = os.path.expanduser(request["place"]), request["staged_root"]
        self._mesh, self._has_saved = request["mesh"], request["has_saved"]
        self._checkpoint = self._place if self._has_saved else self._recipe.checkpoint.branch_from
        self._has_new_data = not self._checkpoint

    @functools.cached_property
    def _pipeline(self) -> "Pipeline":
        from trainer.runtime.buckets import configure_buckets

        configure_buckets(for_orbax=bool(self._checkpoint))
        if not self._checkpoint:
            from trainer.operations.data import open_pipeline as open_new_pipeline

            return open_new_pipeline(self._recipe, self._staged_root)[0]
        from trainer.runtime.cluster import Cluster, Membership
        from trainer.training.input import open_pipeline
        from trainer.weights.loading import open_checkpoint

        cluster, is_parents = Cluster(Membership()), not self._has_saved
        saved = open_checkpoint(self._checkpoint, cluster)[1]
        self._has_new_data = is_parents and saved.recipe.data != self._recipe.data
        return open_pipeline(self._recipe, self._staged_root, saved, cluster, print, is_parents=is_parents)

    def folder(self) -> None:
        if complete_steps(open_store(self._place), self._place):
            raise another_runs(self._place)

    def export(self) -> None:
        wanted = self._recipe.export
        out = os.path.expanduser(wanted) if isinstance(wanted, str) else f"{self._place}/{EXPORT}"
        if open_store(out).read(CONFIG) is not None:
            raise RequestError(
                f"export: {out} already holds a model.", hint="Name a new one: --set export=DIR"
            )

    def data(self) -> None:
        from trainer.data.stream.batch import lane_totals
        from trainer.data.stream.checks import check_kept, survey

        pipeline = self._pipeline
        if self._has_new_data:
            survey(pipeline)
        # A source that keeps nothing shows in the first batch. Large data is left for all hosts to share.
        files = [file for corpus in pipeline.training_corpora().values() for file in corpus.files]
        is_small = (
            sum(math.inf if is_url(file.path) else file.size for file in files) <= _MAX_BYTES_FOR_A_BATCH
        )
        if is_small and not self._checkpoint:
            first = next(pipeline.training_batches(range(self._recipe.lanes)))
            check_kept(pipeline, lane_totals([first.tallies]))

    def reward(self) -> None:
        from trainer.data.sources.storage import Storage
        from trainer.data.stream.user_function import UserFunction

        UserFunction(str(self._recipe.reward_function), "reward function", Storage(self._staged_root))

    def code(self) -> None:
        """The step is traced for a mesh of the pod's shape, on which the user's code may depend."""
        recipe, pipeline = self._recipe, self._pipeline
        import jax

        from trainer.models.decodable import check_decodable
        from trainer.sharding import build_mesh
        from trainer.training.step import StepFunctions

        mesh = build_mesh(self._mesh, jax.devices())
        functions = StepFunctions(recipe, pipeline.vocab_size, mesh, storage=pipeline.storage)
        functions.check_own_code()
        if recipe.has_rollouts or recipe.eval:
            check_decodable(functions.model)

    def tasks(self) -> None:
        from trainer.evaluation.tasks import Tasks

        assert self._recipe.eval
        Tasks(self._recipe.eval, self._pipeline.tokenizer, self._pipeline.storage)


def main() -> None:
    # What the user's code prints must not be taken for the answer.
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    signal.alarm(_MAX_SECONDS)
    request, refusal = json.loads(os.environ.pop("PODCTL_REQUEST")), None
    checks = _Checks(request)
    try:
        for name in request["checks"]:
            getattr(checks, name)()
    except RequestError as error:
        refusal = [error.message, error.hint]
    print(json.dumps(refusal), file=answer, flush=True)
    os._exit(0)  # A reader's thread may still be waiting for the network.


if __name__ == "__main__":
    main()
