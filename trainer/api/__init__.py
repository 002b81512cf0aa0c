"""What the user's own code may import. Only what `docs/reference/api.md` lists stays compatible."""

from trainer.api.dataset import join_pod, open_dataset
from trainer.api.dataset_state import DatasetRestore, DatasetSave
from trainer.models.attention import Attention
from trainer.models.context import LayerContext, LayerSetup
from trainer.models.decoder_layer import DecoderLayer
from trainer.models.experts import MixtureOfExperts
from trainer.models.layers import FeedForward, RMSNorm, weight
from trainer.sharding import constrain
from trainer.tasks.objective import Outputs

__all__ = [
    "Attention",
    "DatasetRestore",
    "DatasetSave",
    "DecoderLayer",
    "FeedForward",
    "LayerContext",
    "LayerSetup",
    "MixtureOfExperts",
    "Outputs",
    "RMSNorm",
    "constrain",
    "join_pod",
    "open_dataset",
    "weight",
]
