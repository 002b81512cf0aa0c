"""Ask transformers, and ask podctl's decoder the same."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np

from tests.support.cli import ROOT, provisioned
from tests.support.corpus import make_recipe, model_of
from trainer.data.sources.storage import Storage
from trainer.spec.recipe.loader import stored_recipe
from trainer.weights.opened import InferenceModel

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"intermediate_size": 48, "vocab_size": 259, "bos_token_id": 257, "eos_token_id": 258}


class Peer:
    """One process for all questions, since importing PyTorch takes seconds."""

    def __init__(self, folder, program):
        self._folder, self._log = folder, folder / "log"
        command = [provisioned("peers/bin/python"), "-P", ROOT / "tests/support/peer_server.py", program]
        variables = os.environ | {"HF_MODULES_CACHE": str(folder / "modules"), "TQDM_DISABLE": "1"}
        variables["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or `datasets` reports each load to a server
        with self._log.open("w") as log:
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, env=variables
            )

    def __call__(self, function, *arguments):
        print(json.dumps([function, *arguments], default=str), file=self._child.stdin, flush=True)
        answer = self._child.stdout.readline()
        assert answer, self._log.read_text()[-3000:]
        return json.loads(answer)

    def make(self, folder, family="llama", dtype="float32", **options):
        self("make", folder, family, dtype, TINY | options)
        return folder

    def logits(self, name, ids):
        self("logits", name, np.asarray(ids).tolist(), self._folder / "logits")
        return np.fromfile(self._folder / "logits", np.float32).reshape(*np.shape(ids), -1)

    def close(self):
        self._child.kill()
        self._child.communicate()


@contextlib.contextmanager
def started_peer(program=ROOT / "tests/support/peer_program.py"):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Peer(Path(folder), program)) as peer:
        yield peer


def recipe_from(origin, **keys):
    settings = {"model": {"from": str(origin)}, "data": make_recipe().to_settings()["data"], **keys}
    return stored_recipe(settings, "test").resolve().recipe


def opened(origin, **keys):
    return InferenceModel.of(model_of(recipe_from(origin, **keys)), Storage())


def own_outputs(model, weights, ids):
    """Logits, or a reward model's scores."""

    @jax.jit
    def run(weights, ids):
        decoder, positions = model.bind(weights), np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        hidden, _ = decoder(ids, np.ones_like(positions), positions)
        return (
            decoder.logits(hidden)[..., : model.vocab_size]
            if model.variant.generates
            else decoder.scores(hidden)
        )

    with jax.set_mesh(model.mesh):
        return np.asarray(run(weights, np.asarray(ids)))
