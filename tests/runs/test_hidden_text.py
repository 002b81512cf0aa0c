"""Characters that reorder or hide text are spelled out before a terminal or a page shows them."""

import json
import sys
import unicodedata

import pytest

from podctl.runs.records.record import EVENTS, LOG, Attempt, Run, copy_path
from podctl.runs.records.snapshot import Snapshot
from podctl.runs.supervisor import recording
from podctl.views.console import printable
from tests.support.corpus import make_recipe

HIDING = "pay\u202egnp.exe\u2066\u200b\U000e0041"
# Unicode files these with the format characters, though they are drawn.
VISIBLE = (
    "ARABIC NUMBER",
    "ARABIC SIGN",
    "MARK ABOVE",
    "FOOTNOTE",
    "END OF AYAH",
    "SYRIAC",
    "KAITHI",
    "EGYPTIAN",
)


def test_every_format_character_is_spelled_out():
    every = (chr(number) for number in range(sys.maxunicode + 1))
    hidden = [each for each in every if unicodedata.category(each) in ("Cf", "Zl", "Zp")]

    passed = [unicodedata.name(each) for each in hidden if not printable(f"a{each}b").isascii()]

    assert [name for name in passed if not any(word in name for word in VISIBLE)] == []


@pytest.mark.parametrize(
    "text", ["før\t你好", "\u0645\u06cc\u200c\u0631\u0648\u0645", "👩\u200d🔬 ❤\ufe0f\u200d🔥"], ids=ascii
)
def test_real_writing_stays_as_it_is(text):
    assert printable(text) == text


@pytest.mark.parametrize("command", ["logs", "status", "metrics", "report"])
def test_no_command_passes_them_on(in_process, tmp_path, command):
    settings = make_recipe(checkpoint={"dir": "/nowhere"}).to_settings()
    attempt = Attempt(
        number=1, pod="lab", workers=1, platform=None, cpu_devices=1, settings=settings, started=0
    )
    run = Run(name="job", id="0a1b2c3d", attempts=[attempt])
    recording.save_run(run)
    ending = {"state": "succeeded", "notes": [HIDING]}
    recording.save_final(
        run, attempt, Snapshot.model_validate(Snapshot.blank("job", "lab", 1).model_dump() | ending)
    )
    event = {"version": 1, "event": "step", "time": 1.0, "step": 1, "loss": 1.0, f"own/{HIDING}": 2.0}
    copy_path(run, attempt, 0, EVENTS).write_text(json.dumps(event, ensure_ascii=False) + "\n", "utf-8")
    copy_path(run, attempt, 0, LOG).write_text(f"{HIDING}\n", "utf-8")

    shown = in_process(command, "job")[1] + "".join(
        path.read_text("utf-8") for path in tmp_path.glob("*.html")
    )

    assert r"pay\u202egnp.exe\u2066\u200b" in shown
    assert not set(shown) & {each for each in HIDING if not each.isascii()}
