import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.support.corpus import make_recipe
from trainer.kernels.attention import REFERENCE
from trainer.models.decoder import Decoder
from trainer.objectives.pretrain import next_token_loss
from trainer.sharding import build_mesh
from trainer.spec.presets import PRESETS
from trainer.step import Program

VOCAB = 259
SEGMENTS = np.array([[1] * 5 + [2] * 7 + [0] * 4])
POSITIONS = np.array([[*range(5), *range(7), 0, 0, 0, 0]])
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(1, 16))


@pytest.fixture(scope="module")
def model():
    """With large weights and uneven norm scales, so that no term can hide."""
    model = Decoder(make_recipe().model, VOCAB, REFERENCE, jnp.float32, jax.random.key(0))
    chance = np.random.default_rng(1)
    nnx.update(
        model, jax.tree.map(lambda w: w + chance.normal(0, 0.3, w.shape).astype("f"), nnx.state(model))
    )
    return model


def logits_of(model, tokens):
    return np.asarray(nnx.jit(Decoder.__call__)(model, tokens, SEGMENTS, POSITIONS))[0, :, :VOCAB]


def llama_by_hand(weights, tokens, heads=4, kv_heads=2):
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
            outputs.append(
                [scores[t, : t + 1] @ v[: t + 1] / scores[t, : t + 1].sum() for t in range(len(x))]
            )
        x = x + np.hstack(outputs) @ attention["output"]
        h = norm(x, layer["feed_forward_norm"])
        x = x + (h @ ffn["gate"] / (1 + np.exp(-h @ ffn["gate"])) * (h @ ffn["up"])) @ ffn["down"]
    return norm(x, weights["final_norm"]) @ weights["unembedding"][:, :VOCAB]


def test_a_packed_row_gives_each_documents_own_logits_and_loss(model):
    weights = jax.tree.map(lambda w: np.asarray(w, np.float64), nnx.to_pure_dict(nnx.state(model)))
    expected = np.vstack([llama_by_hand(weights, TOKENS[0, :5]), llama_by_hand(weights, TOKENS[0, 5:12])])
    targets = np.roll(TOKENS, 3)
    batch = {"inputs": TOKENS, "targets": targets, "segments": SEGMENTS, "positions": POSITIONS}

    loss, tokens = nnx.jit(next_token_loss)(model, batch)

    np.testing.assert_allclose(logits_of(model, TOKENS)[:12], expected, atol=2e-4)
    assert tokens == 12
    assert loss == pytest.approx(
        (np.log(np.exp(expected).sum(1)) - expected[range(12), targets[0, :12]]).sum(), 1e-5
    )


@pytest.mark.parametrize("position", range(12))
def test_a_token_changes_no_earlier_logit_and_none_of_another_document(model, position):
    changed = TOKENS.copy()
    changed[0, position] = (changed[0, position] + 1) % VOCAB

    moved = (logits_of(model, changed) != logits_of(model, TOKENS)).any(axis=1)

    assert moved.tolist() == [t >= position and SEGMENTS[0, t] == SEGMENTS[0, position] for t in range(16)]


@pytest.mark.parametrize(
    ("preset", "published"),
    [("llama-7b", 6_738_415_616), ("llama-13b", 13_015_864_320), ("llama-70b", 68_976_648_192)],
)
def test_presets_have_the_published_number_of_parameters(preset, published):
    mesh = build_mesh({"data": 1, "fsdp": 8, "tensor": 1}, jax.devices())
    assert Program(make_recipe(model=PRESETS[preset]), 32_000, mesh).parameters == published
