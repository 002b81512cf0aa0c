import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import use_abstract_mesh

from tests.support.corpus import make_recipe
from tests.support.lowering import abstract_mesh
from tests.support.meshes import mesh_of
from trainer.kernels.choice import Kernels
from trainer.models.cross_entropy import score_tokens
from trainer.models.decoder import Decoder
from trainer.models.embedding import embed_tokens
from trainer.models.layers import product
from trainer.spec.families import PRESETS
from trainer.tasks.pretrain import NextToken
from trainer.training.step import StepFunctions

pytestmark = pytest.mark.unit

VOCAB = 259
SEGMENTS = np.array([[1] * 5 + [2] * 7 + [0] * 4])
POSITIONS = np.array([[*range(5), *range(7), 0, 0, 0, 0]])
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(1, 16))


PALM = {"kv_heads": 1, "parallel_block": True, "tied_embeddings": True, "sliding_window": 3}


def uneven_model(**options):
    """With large weights and uneven norm scales, so that no term can hide."""
    sizes = make_recipe(model=options).model
    model = nnx.eval_shape(lambda: Decoder(sizes, VOCAB, Kernels(), jnp.float32, jax.random.key(0)))
    rng = np.random.default_rng(1)

    def draw(path, weight):
        return rng.normal("scale" in jax.tree_util.keystr(path), 0.3, weight.shape).astype("f")

    return nnx.merge(nnx.graphdef(model), jax.tree.map_with_path(draw, nnx.state(model)))


@nnx.jit
def _hidden(model, tokens):
    return model(tokens, SEGMENTS, POSITIONS)[0][0]


def hidden_of(model, tokens):
    with jax.set_mesh(mesh_of()):
        return np.asarray(_hidden(model, tokens))


def hidden_by_hand(weights, tokens, heads=4, kv_heads=2, parallel_block=False, sliding_window=99, **_):
    """One document, one head and one position at a time, in float64, from the papers' formulas."""

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * scale["scale"]

    def rotated(x):
        half = x.shape[-1] // 2
        turns = np.exp(1j * np.outer(np.arange(len(x)), 10_000.0 ** (-np.arange(half) / half)))
        turned = (x[:, :half] + 1j * x[:, half:]) * turns
        return np.hstack([turned.real, turned.imag])

    x = weights["embedding"][tokens]
    for index in range(2):
        layer = jax.tree.map(lambda stacked, index=index: stacked[index], weights["layers"])
        h, attention, ffn = norm(x, layer["attention_norm"]), layer["attention"], layer["feed_forward"]
        keys, values = (np.split(h @ attention[name], kv_heads, axis=1) for name in ("key", "value"))
        outputs = []
        for head, q in enumerate(np.split(h @ attention["query"], heads, axis=1)):
            k, v = keys[head * kv_heads // heads], values[head * kv_heads // heads]
            scores = np.exp(rotated(q) @ rotated(k).T / np.sqrt(q.shape[1]))
            seen = [slice(max(t + 1 - sliding_window, 0), t + 1) for t in range(len(x))]
            outputs.append([scores[t, of] @ v[of] / scores[t, of].sum() for t, of in enumerate(seen)])
        x = x + np.hstack(outputs) @ attention["output"]
        h = h if parallel_block else norm(x, layer["feed_forward_norm"])
        x = x + (h @ ffn["gate"] / (1 + np.exp(-h @ ffn["gate"])) * (h @ ffn["up"])) @ ffn["down"]
    return norm(x, weights["final_norm"])


@pytest.mark.parametrize("options", [{}, PALM], ids=["llama", "palm"])
def test_a_packed_row_gives_each_documents_own_states_and_loss(options):
    model = uneven_model(**options)
    weights = jax.tree.map(lambda w: np.asarray(w, np.float64), nnx.to_pure_dict(nnx.state(model)))
    hidden = np.vstack([hidden_by_hand(weights, TOKENS[0, of], **options) for of in (slice(5), slice(5, 12))])
    logits = hidden @ (weights["embedding"].T if options else weights["unembedding"])[:, :VOCAB]
    targets = np.roll(TOKENS, 3)
    batch = {"inputs": TOKENS, "targets": targets, "segments": SEGMENTS, "positions": POSITIONS}

    with jax.set_mesh(mesh_of()):
        objective = NextToken(make_recipe())
        loss, tokens = nnx.jit(objective.totals)(model, batch).loss, objective.count(batch)

    np.testing.assert_allclose(hidden_of(model, TOKENS)[:12], hidden, atol=1e-4)
    assert tokens == 12
    assert loss == pytest.approx(
        (np.log(np.exp(logits).sum(1)) - logits[range(12), targets[0, :12]]).sum(), 1e-5
    )


@pytest.mark.parametrize("options", [{}, {"experts": 4}], ids=["dense", "experts"])
def test_a_token_changes_no_earlier_state_and_none_of_another_document(options):
    model = uneven_model(**options)
    for position in range(12):
        changed = TOKENS.copy()
        changed[0, position] = (changed[0, position] + 1) % VOCAB

        moved = (hidden_of(model, changed) != hidden_of(model, TOKENS)).any(axis=1)

        assert moved.tolist() == [
            t >= position and SEGMENTS[0, t] == SEGMENTS[0, position] for t in range(16)
        ]


@pytest.mark.parametrize(
    ("vocab", "padded", "mesh"),
    [(1201, 1280, {}), (1201, 1280, {"fsdp": 2, "context": 2, "tensor": 2}), (259, 384, {"tensor": 8})],
)
def test_the_loss_in_stretches_equals_the_whole_one(vocab, padded, mesh):
    rng = np.random.default_rng(0)
    hidden, table = rng.standard_normal((2, 600, 8), "f"), rng.standard_normal((padded, 8), "f")
    targets = np.arange(1, 1201).reshape(2, 600) % vocab

    def whole(hidden, table, targets, vocab):
        return jnp.take_along_axis(jax.nn.log_softmax(hidden @ table[:vocab].T), targets[..., None], -1)[
            ..., 0
        ]

    def with_gradients(likelihoods):
        mean = jax.value_and_grad(lambda *pair: likelihoods(*pair, targets, vocab).mean(), (0, 1))
        return jax.tree.leaves(jax.jit(mean)(hidden, table))

    def log_likelihoods(*arguments):
        return score_tokens(*arguments).log_likelihoods

    def untied(hidden, table, *others):
        return log_likelihoods(hidden, table.T, *others, ("embed", "vocab"))

    expected = with_gradients(whole)
    with jax.set_mesh(mesh_of(**mesh)):
        for likelihoods in (log_likelihoods, untied):
            for found, wanted in zip(with_gradients(likelihoods), expected, strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-7)


def test_full_remat_never_holds_large_logits_whole():
    recipe = make_recipe(model={"remat": "full"}, data={"sequence_length": 64}, train={"batch_size": 128})
    step = StepFunctions(recipe, 50_000, mesh_of()).compile_train_step()
    assert step.memory_analysis().temp_size_in_bytes < 128 * 64 * 50_000 * 4 / 4


def test_a_confident_token_keeps_its_gradient_in_bfloat16():
    """Its probability is 0.9991, which bfloat16 would round to 1."""
    hidden, table = jnp.ones((1, 1, 1), "bfloat16"), jnp.zeros((128, 1)).at[1].set(7)

    def log_likelihood(table):
        return score_tokens(hidden, table, np.array([[1]]), 2).log_likelihoods.sum()

    with jax.set_mesh(mesh_of()):
        gradient = jax.jit(jax.grad(log_likelihood))(table)

    np.testing.assert_allclose(gradient[:2, 0], np.array([-1, 1]) / (1 + np.exp(7)), rtol=1e-2)


@pytest.mark.parametrize("time", [1, 600])
@pytest.mark.parametrize("mesh", [{}, {"data": 2, "fsdp": 2, "tensor": 2}, {"fsdp": 8}], ids=str)
def test_the_embedding_in_chunks_sums_a_frequent_tokens_gradient_in_float32(mesh, time):
    """A sum of ones in bfloat16 would stop at 256."""
    rng = np.random.default_rng(0)
    table = jnp.asarray(rng.standard_normal((384, 16)), "bfloat16")
    tokens = np.where(rng.random((8, time)) < 0.9, 200, rng.integers(384, size=(8, time)))

    @jax.jit
    def rows_and_gradient(table):
        rows, pull_back = jax.vjp(lambda table: embed_tokens(table, tokens), table)
        return rows, *pull_back(jnp.ones_like(rows))

    with jax.set_mesh(mesh_of(**mesh)):
        rows, gradient = rows_and_gradient(table)

    np.testing.assert_array_equal(rows, np.asarray(table)[tokens])
    counts = np.bincount(tokens.ravel(), minlength=384)
    np.testing.assert_allclose(np.asarray(gradient, "f"), counts[:, None].repeat(16, 1), rtol=1e-2)


@pytest.mark.parametrize(
    ("preset", "vocab", "published"),
    [
        ("llama-7b", 32_000, 6_738_415_616),
        ("llama-13b", 32_000, 13_015_864_320),
        ("llama-70b", 32_000, 68_976_648_192),
        ("mixtral-8x7b", 32_000, 46_702_792_704),
        ("gemma3-1b", 262_144, 999_885_952),
        ("gemma3-27b", 262_208, pytest.approx(27.01e9, abs=5e6)),
        ("smollm3-3b", 128_256, 3_075_098_624),
        ("olmo2-7b", 100_352, 7_298_617_344),
        ("palm-8b", 256_000, pytest.approx(8.63e9, abs=5e6)),
        ("palm-62b", 256_000, pytest.approx(62.50e9, abs=5e6)),
    ],
)
def test_presets_have_the_published_number_of_parameters(preset, vocab, published):
    assert StepFunctions(make_recipe(model=PRESETS[preset]), vocab, mesh_of(fsdp=8)).parameters == published


def test_only_a_cpu_gets_the_custom_gradient_of_a_projection():
    def program_on(mesh):
        with use_abstract_mesh(mesh):
            return str(jax.make_jaxpr(lambda x: product(x, x[0].T, "float32"))(np.ones((1, 2, 3), "f")))

    assert "custom_vjp" in program_on(mesh_of().abstract_mesh)
    assert "custom_vjp" not in program_on(abstract_mesh("v6e", fsdp=4))
