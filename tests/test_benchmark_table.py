import pytest

from benchmarks import table
from benchmarks.table import HEADER, Section, record

PAGE = f"""## Training

{HEADER}| Step | eager | old |
| Step | eager, tuned | old |

The method.

## Input

| Another | table |
|---|---|
| Step | eager |

{HEADER}| Step | eager | old |

## Muon

No table yet.

## Launch and recovery

{HEADER}"""


@pytest.fixture
def page(tmp_path, monkeypatch):
    path = tmp_path / "README.md"
    path.write_text(table.PAGE.read_text())
    monkeypatch.setattr(table, "PAGE", path)
    monkeypatch.setattr(table, "_machine", lambda: "2x Z80")
    return path


def test_a_row_is_replaced_in_place_and_a_new_one_ends_its_sections_table(page):
    page.write_text(PAGE)

    record(Section.TRAINING, "Step", "eager", [1000, 3000, 1500], [500, 1000, 1000], "tokens/s")
    record(Section.INPUT, "Resume", "curl", 3, 2, "s", as_difference=True)

    replaced = "| Step | eager | 1,500 tokens/s | 1,000 tokens/s | 2 (1.5 to 3) | podctl | 2x Z80 |\n"
    added = "| Resume | curl | 3 s | 2 s | +1.00 s | **peer** | 2x Z80 |\n"
    expected = PAGE.replace("| Step | eager | old |\n", replaced, 1)
    assert page.read_text() == expected.replace("\n## Muon", f"{added}\n## Muon")


@pytest.mark.parametrize(
    ("ours", "unit", "cells"),
    [
        (1, "s", "0.5 | podctl"),
        (1, "tokens/s", "0.5 | **peer**"),
        (2.008, "GiB", "1.004 | **peer**"),
        ([1, 3, 4], "s", "1.5 (0.5 to 2) | tie"),
    ],
)
def test_the_better_side_is_the_one_that_wins_every_round(page, ours, unit, cells):
    record(Section.INPUT, "New", "peer", ours, 2, unit)

    assert f"| {cells} | 2x Z80 |" in page.read_text()


def test_a_section_without_a_table_does_not_borrow_the_next_ones(page):
    page.write_text(PAGE)

    with pytest.raises(LookupError, match="## Muon"):
        record(Section.MUON, "Tokens", "AdamW", 1, 2, "thousand")
    assert page.read_text() == PAGE


def test_the_published_page_has_a_table_for_every_section(page):
    for section in Section:
        record(section, "New", "peer", 1, 2, "s")

    assert page.read_text().count("| New | peer |") == len(Section)
