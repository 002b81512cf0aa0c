"""One host's input in a process of its own, as on a pod. A process can know only one Hub and one emulator."""

import hashlib
import itertools
import json
import os
import subprocess
import sys

from tests.support.cli import ROOT
from trainer.tasks.registry import pipeline_for


class Host:
    def __init__(self, folder, **variables):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.host"],
            cwd=ROOT,
            env=os.environ | {"HF_HOME": str(folder)} | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def read(self, source, **request):
        """`texts`, each batch's `digests` and `positions`, and the `catalog`; or else an `error`."""
        print(json.dumps({"source": source, **request}), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.kill()
        self._process.communicate()


def _read(source, lanes=4, own=None, catalog=None, saved=None, positions=None, steps=None, **data):
    from tests.support.corpus import as_array, make_recipe, texts_of, until_empty
    from trainer.data.sources.catalog import build_catalog
    from trainer.data.sources.storage import Storage
    from trainer.data.stream.checks import survey
    from trainer.data.tokenization.tokenizer import BYTES

    recipe = make_recipe([source], data={"lanes": lanes, "epochs": 1, **data}, train={"batch_size": 64})
    pipeline = pipeline_for(
        recipe.stream, catalog or build_catalog(recipe.stream, Storage(), saved), BYTES, Storage()
    )
    if not catalog:
        survey(pipeline)
    batches = until_empty(itertools.islice(pipeline.training_batches(own or range(lanes), positions), steps))
    return {
        "texts": sorted(texts_of(batches)),
        "digests": [hashlib.sha256(as_array([batch])).hexdigest() for batch in batches],
        "positions": [batch.positions for batch in batches],
        "catalog": pipeline.catalog,
    }


if __name__ == "__main__":
    from trainer.runtime.buckets import configure_buckets
    from trainer.spec.errors import UserError

    configure_buckets()
    for line in sys.stdin:
        try:
            answer = _read(**json.loads(line))
        except UserError as error:
            answer = {"error": f"{error.message} {error.hint}"}
        print(json.dumps(answer), flush=True)
