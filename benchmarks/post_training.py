"""Whether each task learns, on two workers: `.venv/bin/python -m benchmarks.post_training`.

Run `scripts/test --quick` once first. It follows the walk in docs/post-training.md, and then takes the other
tasks from that walk's chat model.

Each task's `cpu` recipe gets 30 steps. The held-out prompts ask for words that no training prompt has.
"""

import shutil
import statistics
import sys
from pathlib import Path

from benchmarks.bench import bench
from tests.support.chaos import saved_weights
from tests.support.cli import Podctl
from tests.support.pages import commands_under

MIN_ACCURACY, MIN_GAIN_IN_NOISES, MAX_KL = 0.8, 5, 10
FROM_CHAT = ["--pod", "local", "--set", "model.from=run:chat", "--set", "checkpoint.every=20"]
OFTEN = ["--set", "data.held_out.every=1"]


def is_accurate(podctl: Podctl, run: str) -> bool:
    rows = podctl.metrics(run)
    print(f"{run}: first loss {rows[0]['loss']:.4f}, held-out accuracy {rows[-1]['held_out_accuracy']:.1%}")
    return rows[-1]["held_out_accuracy"] > MIN_ACCURACY


def is_rewarded(podctl: Podctl, run: str, noise: float) -> bool:
    rows = podctl.metrics(run)
    first, last, kl = rows[0]["held_out_reward"], rows[-1]["held_out_reward"], max(row["kl"] for row in rows)
    print(
        f"{run}: held-out reward {first:.3f} to {last:.3f}, or {(last - first) / noise:.0f} times the noise "
        f"of {noise:.3f}; KL ends at {rows[-1]['held_out_kl']:.2f}, and is at most {kl:.2f}"
    )
    return last - first > MIN_GAIN_IN_NOISES * noise and kl < MAX_KL


def noise_of(podctl: Podctl) -> float:
    """How one batch's reward varies from step to step while next to nothing is learnt."""
    podctl("launch", "grpo", "--name", "still", *FROM_CHAT, "--set", "optimizer.learning_rate=1e-12")
    return statistics.stdev(row["reward"] for row in podctl.metrics("still"))


def resumes_exactly(podctl: Podctl, run: str) -> bool:
    """From a copy of the checkpoint before its last."""
    last, copy = Path(podctl.status(run)["checkpoint"]), podctl.folder / f"{run}-again"
    step = sorted(int(path.name) for path in last.parent.glob("[0-9]*"))[-2]
    shutil.copytree(last.with_name(str(step)), copy / str(step))
    podctl("resume", copy, "--pod", "local")
    is_same = podctl.losses(copy) == podctl.losses(run)[step:]
    is_same &= saved_weights(copy / last.name) == saved_weights(last)
    print(f"{run}: a resume is {'bit-identical' if is_same else 'DIFFERENT'}", flush=True)
    return is_same


def main(podctl: Podctl) -> bool:
    answers = [
        podctl(*command).strip() for command in commands_under("post-training.md", "From pre-training to PPO")
    ]
    rewards = [row["reward"] for row in podctl.metrics("loud")]
    print(f"The walk: {answers[-2]!r}, then {answers[-1]!r}; reward {rewards[0]:.2f} to {rewards[-1]:.2f}")
    results, noise = [answers[-2].islower(), answers[-1].isupper()], noise_of(podctl)
    results.append(resumes_exactly(podctl, "chat"))
    for task in ("dpo", "reward", "grpo", "ppo"):
        is_pairs = task in ("dpo", "reward")
        podctl("launch", task, "--name", task, *FROM_CHAT, *([] if is_pairs else OFTEN))
        results += [is_accurate(podctl, task) if is_pairs else is_rewarded(podctl, task, noise)]
        results += [resumes_exactly(podctl, task)]
    return all(results)


if __name__ == "__main__":
    with bench() as command:
        sys.exit(not main(command))
