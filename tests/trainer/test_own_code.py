"""The user's own layer, optimizer and loss, in this process. `launch/test_own_code.py` has them on a pod."""

import re
import textwrap

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from tests.support.checkpoints import save_random_model
from tests.support.cli import ROOT
from tests.support.corpus import make_recipe
from tests.support.meshes import mesh_of
from tests.support.peer import opened, own_outputs, recipe_from
from tests.support.steps import program_for, train, uneven_rows
from trainer import api
from trainer.data.sources.storage import IN_PLACE
from trainer.models.abstract_model import AbstractModel
from trainer.models.decodable import check_decodable
from trainer.models.decoder import PLAIN
from trainer.models.generator import Generator
from trainer.models.sampling import Sampling
from trainer.planning.compiling import measure
from trainer.runtime.cluster import Cluster, Membership
from trainer.spec.accelerators import parse_accelerator
from trainer.spec.errors import RequestError
from trainer.spec.estimates.memory import checkpoint_bytes
from trainer.spec.estimates.workload import Workload
from trainer.training.step import StepFunctions
from trainer.weights.export import export
from trainer.weights.loading import load_weights

EXAMPLES = ROOT / "recipes/examples"
LAYER, FACTORY = f"{EXAMPLES}/layer.py:Layer", f"{EXAMPLES}/optimizer.py:adamw"
GATED = {"layer": LAYER, "options": {"gated": True}}
IMPORTS = "import jax, jax.numpy as jnp, optax; from flax import nnx; from trainer import api\n"
IDS = np.random.default_rng(0).integers(256, size=(1, 12))


def code(folder, text, name="Own"):
    (folder / "own.py").write_text(IMPORTS + textwrap.dedent(text).strip())
    return f"{folder}/own.py:{name}"


def layer(made="pass", called="return x"):
    """With `made` on line 5, and `called` on line 8."""
    return f"""
        class Own(api.DecoderLayer):
            def __init__(self, setup):
                super().__init__(setup)
                {made}
            def __call__(self, x, context):
                x = super().__call__(x, context)
                {called}
        """


def optimizer(init, update):
    made = f"optax.GradientTransformation(lambda w: {init}, lambda g, s, w: {update})"
    return f"def Own(settings):\n return {made}"


ENDLESS = "return jax.lax.while_loop(lambda x: x.sum() < 0, jnp.abs, x)"
MISTAKES = {
    "layer": {
        "own.py:5: NameError: name 'dim'": layer("self.width = dim"),
        r"own.py:5: .*needs a tuple of 2 logical axes": layer(
            "self.w = api.weight(setup, (2, 2), ('embed',))"
        ),
        "own.py:5: .*'hidden' is no logical axis": layer("self.w = api.weight(setup, (2,), ('hidden',))"),
        "own.py:5: .*the same devices": layer("self.w = api.weight(setup, (2, 2), ('heads', 'ffn'))"),
        "own.py:5: .*needs model.experts": layer("self.more = api.MixtureOfExperts(setup)"),
        r"own.py:2 .*w whose 'embed' axis \(3\) does not split over 2": layer(
            "self.w = api.weight(setup, (3,), ('embed',))"
        ),
        "own.py:2 holds table, which is no float32 weight": layer("self.table = jnp.arange(3)"),
        "own.py:8: TypeError: dot_general": layer(called="return x @ x"),
        "own.py:8: TracerBoolConversionError": layer(called="return x if context.number else -x"),
        "own.py:8: ValueError: Reverse-mode": layer(called=ENDLESS),
        "own.py:2 returns a tuple": layer(called="return x, None"),
        "own.py:2 is no flax.nnx.Module": "def Own(setup): return len",
        "own.py:2: ModuleNotFoundError": "import no_such_package",
        "has no class 'Own'": "class Other: pass",
    },
    "factory": {
        "own.py:2 cannot be called: missing a required argument: 'rho'": "def Own(settings, rho): pass",
        "own.py:2 returns a function, and not": "def Own(settings): return optax.scale_by_adam",
        "own.py:2 points against the gradient": "def Own(settings): return optax.adam(1e-3)",
        "own.py:3: KeyError: 'mean'": optimizer("{}", "(s['mean'], s)"),
        r"unlike the one before: 'n' is float32\[\], not int32": optimizer(
            "{'n': 0}", "(g, {'n': s['n'] / 2})"
        ),
        "updates that are unlike the gradients": optimizer("()", "(g['layers'], s)"),
        "keeps a random key": optimizer("[jax.random.key(0)]", "(g, s)"),
    },
    "loss": {
        "own.py:2: AttributeError: .*'logits'": "def Own(outputs): return outputs.logits",
        r"returns the shape \(16, 16, 32\) as its term": "def Own(outputs): return outputs.hidden",
        "returns a NoneType as its term": "def Own(outputs): pass",
        "returns a metric named 'a b'": "def Own(outputs): return 0, {'a b': 1}",
    },
}


@pytest.mark.parametrize(("key", "message"), [(key, each) for key in MISTAKES for each in MISTAKES[key]])
def test_a_mistake_is_shown_with_its_line_before_the_step_is_compiled(tmp_path, key, message):
    own = {key: code(tmp_path, MISTAKES[key][message])}
    sections = {"layer": {"model": own}, "factory": {"optimizer": own}, "loss": own}[key]
    with pytest.raises(RequestError, match=message):
        program_for({"fsdp": 2}, **sections).check_own_code()


def test_a_mistake_in_a_file_beside_it_is_shown_there(tmp_path):
    (tmp_path / "beside_own.py").write_text("\n\ndef half(x):\n    return x / y")
    loss = code(tmp_path, "from beside_own import half\ndef Own(outputs): return half(outputs.log_z)")
    with pytest.raises(RequestError, match=f"{tmp_path}/beside_own.py:4: NameError"):
        program_for(loss=loss).check_own_code()


def test_a_misspelt_option_is_refused():
    with pytest.raises(RequestError, match="unexpected keyword argument 'gate'"):
        program_for(model={"layer": LAYER, "options": {"gate": True}})


@pytest.mark.slow
@pytest.mark.long
def test_copies_of_adamw_and_of_the_layer_take_the_built_in_steps_with_experts_on_any_mesh():
    model = {"experts": 4, "layers": 1}
    built_in, _ = train(program_for(model=model))

    copies = program_for(
        {"expert": 2, "tensor": 2}, model=model | {"layer": LAYER}, optimizer={"factory": FACTORY}
    )
    history, state = train(copies)

    np.testing.assert_allclose(history, built_in, rtol=1e-5)
    moment = state["optimizer"][1]["state"]["mean"]["layers"]["feed_forward"]["up"]
    assert moment.addressable_shards[0].data.size == moment.size / 4


@pytest.mark.slow
def test_the_z_loss_and_an_own_term_are_minimized_as_token_means_and_reported_apart(tmp_path):
    text = """
        def Own(outputs, decay):
            penalty = decay * (outputs.weights["embedding"] ** 2).sum()
            return penalty + outputs.hidden[..., 0] ** 2, {"place": outputs.batch["positions"]}

        def descent(settings): return optax.identity()
        """
    own, sgd = (
        code(tmp_path, text),
        {"factory": f"{tmp_path}/own.py:descent", "weight_decay": 0, "clip_norm": None},
    )
    program = program_for(
        {"fsdp": 2}, optimizer=sgd, loss=own, options={"decay": 0.3}, z_loss=0.1, accumulation=4
    )
    plain, start, rows = program_for().model, jax.device_get(program.create_state()["weights"]), uneven_rows()

    def by_hand(weights):
        model, is_real = plain.bind(weights), rows["segments"] > 0
        hidden, _ = model(rows["inputs"], rows["segments"], rows["positions"])
        log_z = jax.nn.logsumexp(logits := model.logits(hidden)[..., :259], axis=-1)
        losses = log_z - (logits * jax.nn.one_hot(rows["targets"], 259)).sum(-1)
        term = 0.3 * (weights["embedding"] ** 2).sum() + hidden[..., 0] ** 2
        means = [
            (each * is_real).sum() / is_real.sum() for each in (losses, log_z**2, term, rows["positions"])
        ]
        return means[0] + 0.1 * means[1] + means[2], means

    with jax.set_mesh(plain.mesh):
        gradients, expected = jax.jit(jax.grad(by_hand, has_aux=True))(start)
    reported = []
    _, state = train(program, steps=1, rate=1, on_step=reported.append)

    for path, gradient in flatten_dict(gradients).items():
        moved = flatten_dict(start)[path] - flatten_dict(state["weights"])[path]
        np.testing.assert_allclose(moved, gradient, atol=1e-4 * np.abs(gradient).max() + 1e-7)
    sums = [reported[0]["task_metrics"][name] for name in ("z_loss", "own/loss", "own/place")]
    assert [reported[0]["loss"], *(total / count for total, count in sums)] == pytest.approx(
        np.array(expected), rel=1e-5
    )


@pytest.mark.slow
@pytest.mark.long
def test_flaxs_own_modules_go_through_lora_muon_and_a_checkpoint(tmp_path):
    made = "self.more = nnx.Sequential(nnx.Linear(32, 32, rngs=setup.rngs), jnp.tanh)"
    model = {"layer": code(tmp_path, layer(made, "return x + self.more(x)")), "layers": 1}
    run = opened(save_random_model(tmp_path / "run", model=model, lora={"rank": 2}))
    assert run.load()["layers"]["more"]["layers"][0]["kernel"].shape == (1, 32, 32)

    history, _ = train(
        program_for({"fsdp": 2}, model=model, optimizer={"name": "muon"}, precision="bfloat16")
    )
    assert history[-1, 0] < history[0, 0]


@pytest.mark.slow
def test_an_own_layer_generates_with_the_kv_cache_and_starts_from_a_built_in_ones_weights(tmp_path):
    run = opened(save_random_model(tmp_path / "gated", model=GATED))
    written = list(Generator(run.model, run.load()).generate(IDS[0].tolist(), [], 0, Sampling(4, 0)))
    logits = own_outputs(run.model, run.load(), [[*IDS[0], *written]])
    assert logits[0, 11:-1].argmax(-1).tolist() == written

    def weights_from(origin, **keys):
        sizes = recipe_from(origin, model={"from": str(origin), **keys}).model
        model = AbstractModel(sizes, 259, PLAIN, "float32", mesh_of())
        return flatten_dict(load_weights(model, IN_PLACE, Cluster(Membership())))

    plain = save_random_model(tmp_path / "plain")
    export(opened(plain), str(tmp_path / "published"), "float32", 1 << 30)
    for origin in (plain, tmp_path / "published"):
        assert flatten_dict(run.model.abstract).keys() - weights_from(origin, **GATED).keys() == {
            ("layers", "head_gate")
        }
    hybrid = weights_from(tmp_path / "published", **GATED, layer_every=2)
    queries = weights_from(plain)["layers", "attention", "query"]
    for number, stack in enumerate(("layers", "layers_1")):
        np.testing.assert_array_equal(hybrid[stack, "attention", "query"][0], queries[number])
    with pytest.raises(RequestError, match="layer_every differs"):
        weights_from(plain, **GATED, layer_every=2)
    with pytest.raises(RequestError, match="no place for layers/head_gate"):
        weights_from(tmp_path / "gated", options={"gated": False})
    with pytest.raises(RequestError, match=r"head_gate is float32\[2, 32, 4\], and would now be absent"):
        weights_from(tmp_path / "gated", layer=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("called", "message"),
    [
        ("return x + jnp.roll(x, 1, axis=1)", "mixes tokens outside"),
        ("return x + jnp.arange(x.shape[1])[:, None]", "without context.positions"),
        ("return x + self.attention(x, context)", "does not fit the KV cache"),
    ],
)
@pytest.mark.long_except("roll")
def test_a_layer_that_a_kv_cache_would_get_wrong_is_refused_for_inference(tmp_path, called, message):
    program = program_for({"fsdp": 2}, model={"layer": code(tmp_path, layer(called=called))})
    with pytest.raises(RequestError, match=message):
        check_decodable(program.model)


@pytest.mark.parametrize(
    "sections",
    [
        {"model": GATED, "optimizer": {"factory": FACTORY}},
        {"model": {"post_norms": True}, "optimizer": {"name": "muon"}},
    ],
    ids=["own", "muon"],
)
def test_plan_knows_the_parameters_and_the_state(sections):
    recipe = make_recipe(**sections)
    work, program = Workload(recipe, 259, parse_accelerator("v5e-1")), StepFunctions(recipe, 259, mesh_of())

    work = Workload(recipe, 259, work.accelerator, own_sizes=measure(work, IN_PLACE))

    assert work.parameters == program.parameters
    held = sum(4 * leaf.size for leaf in jax.tree.leaves(program.abstract_state))
    assert checkpoint_bytes(work) == pytest.approx(held, abs=8)


def test_the_public_module_is_what_its_page_lists():
    page = (ROOT / "docs/reference/api.md").read_text()
    assert set(re.findall(r"^### `(\w+)`", page, re.M)) == set(api.__all__)


def test_an_own_loss_reads_unrounded_weights_in_a_bfloat16_run(tmp_path):
    text = """
        def first(outputs):
            return 0.0, {"first": outputs.weights["embedding"][0, 0]}
    """
    program, seen = program_for(precision="bfloat16", loss=code(tmp_path, text, "first")), []
    expected = float(program.create_state()["weights"]["embedding"][0, 0])

    train(program, steps=1, on_step=lambda metrics: seen.append(metrics["task_metrics"]["own/first"]))

    ((total, count),) = seen
    assert total / count == pytest.approx(expected, rel=1e-5)
