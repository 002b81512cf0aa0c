"""What each remat policy keeps for the backward pass. The decoder and the estimates both read this."""

_ATTENTION = ("attended",)
_QKV = (*_ATTENTION, "query", "key", "value", "output")
_GATE = (*_QKV, "dispatched", "gate")
_DOTS = (*_GATE, "up", "down")

# The policies are ordered from the least recomputation to the most. A product is named after its matrix,
# `attended` is the result of attention, and `dispatched` is the tokens that arrive at a device's experts.
KEPT = {"none": _DOTS, "dots": _DOTS, "gate": _GATE, "qkv": _QKV, "attention": _ATTENTION, "full": ()}

_SMALL_LOGITS_BYTES = 512 << 20


def keeps_logits(remat: str, logits_bytes: float) -> bool:
    """Say whether the loss keeps one device's logits for the backward pass, and so computes them once."""
    return "query" in KEPT[remat] or logits_bytes <= _SMALL_LOGITS_BYTES
