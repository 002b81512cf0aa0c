"""Written against `trainer.api` as it was at this version, and never to be edited."""

from trainer import api


class Layer(api.DecoderLayer):
    def __init__(self, setup, start):
        super().__init__(setup)
        self.mix = api.weight(setup, (setup.model.dim,), (None,), std=0, mean=start)

    def __call__(self, x, context):
        return api.constrain(x + self.mix[...] * super().__call__(x, context), "batch", "length", None)


def loss(outputs, weight):
    return weight * outputs.log_z, {"likelihood": outputs.log_likelihoods}
