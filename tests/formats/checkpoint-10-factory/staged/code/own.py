import optax


def lion(settings, beta2):
    return optax.scale_by_lion(settings.beta1, beta2)
