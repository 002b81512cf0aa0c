"""The names of the bundled recipes and their stages, and the published model that they start from."""

from tests.support.cli import ROOT

RECIPES = [*sorted(path.stem for path in (ROOT / "recipes").glob("*.yml")), "chat-sft", "chat-dpo"]
# The published sizes of the model that the post-training recipes start from.
QWEN = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151_936,
    "max_position_embeddings": 32_768,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
