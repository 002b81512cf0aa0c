"""The names under which `podctl metrics` and the trackers show an evaluation's results."""

from trainer.spec.events import Event
from trainer.spec.recipe.evaluation import metrics_in


def evaluation_metrics(event: Event) -> dict[str, float]:
    """Of a `held_out` or a `scores` event. Any other has none."""
    if event["event"] == "scores":
        return {
            f"eval/{each.name}": each.value for each in metrics_in(event["results"]) if each.value is not None
        }
    if event["event"] == "held_out":
        others = ("version", "event", "time", "step", "tokens", "sources")
        return {f"held_out_{name}": value for name, value in event.items() if name not in others} | {
            f"held_out/{source}/{name}": found[name]
            for source, found in event.get("sources", {}).items()
            for name in ("loss", "bits_per_byte")
            if found[name] is not None
        }
    return {}
