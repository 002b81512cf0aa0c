"""The bytes of a train step's activations on one device, for one microbatch."""

from trainer.spec.estimates.workload import StepWork
from trainer.spec.parallelism.experts import expert_buffer
from trainer.spec.parallelism.mesh import (
    EMBEDDING_CHUNKS,
    WEIGHT_AXES,
    Shape,
    padded_vocabulary,
    size_of,
    vocabulary_chunk,
)
from trainer.spec.parallelism.remat import KEPT, keeps_logits

_FLOAT32 = 4
_TILE_WIDTH = 128  # A TPU pads an array's last axis to this.
# The arrays of the feed-forward block's width that its backward pass needs, if nothing is recomputed.
_HIDDEN_ARRAYS = {"silu": 6, "gelu": 8, "gelu_tanh": 8, "relu": 5, "relu2": 6}


class Activations:
    def __init__(self, work: StepWork, mesh: Shape, platform: str = "tpu") -> None:
        self._work, self._mesh, self._model = work, mesh, work.recipe.model
        model, tokens, item, tensor = self._model, work.tokens_on(mesh), work.item_bytes, mesh["tensor"]
        self._tokens, self._widening = tokens, _FLOAT32 / item
        self._whole_stream = tokens * model.dim * item
        is_split = work.recipe.data.sequence_length % (mesh["context"] * tensor) == 0
        self._stream = self._whole_stream / (tensor if is_split else 1)
        self._head_padding = -(-model.head_dim // _TILE_WIDTH) * _TILE_WIDTH / model.head_dim
        self._queries = tokens * model.heads * model.head_dim * item / tensor
        self._keys = tokens * max(model.kv_heads // tensor, 1) * model.head_dim * item
        self._all_keys = self._keys * self._head_padding * mesh["context"]
        self._per_head = tokens * model.heads / tensor * _FLOAT32
        is_plain = model.kernel_names(platform)["attention"] == "reference"
        self._scores = self._per_head * work.recipe.row_length if is_plain else 0
        self._hidden = tokens * work.weights.feed_forward / (3 * model.dim) / tensor * item
        rows = expert_buffer(model, tokens, mesh["expert"]).rows if model.experts else 0
        self._routing = tokens * max(model.experts, _TILE_WIDTH) * _FLOAT32 if model.experts else 0
        self._expert_rows, self._expert_hidden = rows * model.dim * item, rows * model.ffn_dim / tensor * item

    def saved_per_layer(self, remat: str) -> float:
        """Return what a layer keeps from the forward pass for the backward pass."""
        if remat == "none":
            return self._all_residuals()
        model, hidden = self._model, self._hidden + self._expert_hidden
        by_name = {
            "attended": self._queries * self._head_padding + self._per_head,
            "query": self._queries,
            "key": self._keys,
            "value": self._keys,
            # A product that is only added to the layer's result is needed by no gradient.
            "output": self._stream if model.has_post_norms or not model.parallel_block else 0,
            "dispatched": self._expert_rows + self._routing,
            "gate": hidden,
            "up": hidden,
            "down": self._stream if model.has_post_norms else 0,
        }
        saved = self._stream + sum(by_name[name] for name in KEPT[remat])
        if remat == "dots":  # It keeps unnamed products too, which include those of the user's own layer.
            return (saved + self._adapters()) * max(self._work.own_sizes.sharded_weights, 1)
        return saved

    def _all_residuals(self) -> float:
        work, model = self._work, self._model
        norms = work.size.stream_norms * 2 * self._widening * self._stream + 2 * self._stream
        if model.qk_norm:
            norms += 2 * self._widening * (self._queries + self._keys) + 4 * self._per_head
        attention = (2 * self._head_padding + 1) * self._queries + 2 * self._all_keys + 3 * self._per_head
        feed_forward = _HIDDEN_ARRAYS[model.activation] * self._hidden + 3 * self._expert_hidden
        router_input = (1 + self._widening) * self._whole_stream if model.experts else 0
        routing = router_input + self._routing + self._expert_rows
        return norms + attention + 3 * self._scores + feed_forward + routing + self._adapters()

    def _adapters(self) -> float:
        lora = self._work.recipe.lora
        return len(lora.targets) * self._tokens * lora.rank * self._work.item_bytes if lora else 0

    def layer_temporaries(self) -> float:
        work, counts = self._work, self._work.weights
        item, tensor = work.item_bytes, self._mesh["tensor"]
        gathered = counts.dense * item / tensor
        experts = counts.experts * item / (tensor * self._mesh["expert"])
        attention = 4 * self._queries * self._head_padding + 4 * self._all_keys + 2 * self._scores
        feed_forward = 4 * self._hidden + 5 * self._expert_hidden + 3 * self._expert_rows
        if self._mesh["expert"] > 1:  # The sorted tokens and their results, each perhaps padded to travel.
            feed_forward += 4 * self._model.experts_per_token * self._whole_stream
        streams = 2 * self._stream + 2 * self._whole_stream
        # The experts' weights and some of their gradients become live only after attention has finished.
        return gathered + streams + feed_forward + max(attention, 4 / 3 * experts)

    def kept_logits(self, remat: str) -> float:
        held, chunk = self._vocabulary()
        per_entry = self._tokens * self._work.item_bytes
        is_kept = self._work.size.has_unembedding and keeps_logits(remat, per_entry * held)
        per_chunk = per_entry * chunk + 4 * _FLOAT32 * self._tokens  # with each token's sums
        return -(-held // chunk) * per_chunk if is_kept else 0

    def loss_temporaries(self) -> float:
        """Count the hidden states and their gradient, and one chunk of the logits and of the table."""
        chunk = self._vocabulary()[1] if self._work.size.has_unembedding else 0
        logits, matrix = (chunk * size * _FLOAT32 for size in (self._tokens, self._model.dim))
        return 2 * self._stream + (1 + self._widening) * self._whole_stream + logits + matrix

    def embedding_temporaries(self) -> float:
        """Count two chunks of the table's gradient, and each token's part of it in float32."""
        chunks = EMBEDDING_CHUNKS if size_of(self._mesh, WEIGHT_AXES) > 1 else 1
        table = self._work.weights.table * self._work.item_bytes / self._mesh["tensor"]
        return min(2 / chunks, 1) * table + (1 + 2 * self._widening) * self._whole_stream

    def sampling(self) -> float:
        """Count the KV cache and a layer's prefill, which accumulation does not split."""
        work = self._work
        whole = Activations(work.changed({"train.accumulation": 1}), self._mesh)
        return 2 * self._model.layers * whole._all_keys + whole.layer_temporaries()

    def _vocabulary(self) -> tuple[int, int]:
        """Return the entries that a device holds, and those that the loss scores at once."""
        held = padded_vocabulary(self._work.vocab_size) // self._mesh["tensor"]
        return held, vocabulary_chunk(held, self._model.dim)
