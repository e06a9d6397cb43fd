"""The report in a real browser, on what real GPUs measured.

The H200's entries are as it stored them. The H100's come from replaying its recordings. No GPU's record has a crash,
so one is planted: a worker process really dies on a candidate of a replay.
"""

import json
import re

import faults
import pytest
from entries import GRAPH, cli, entry
from report_actions import click, fact, found, open_row, texts
from support import ROOT

import fe_tuner
from fe_tuner.batch.local import tune_locally
from fe_tuner.batch.work import jobs_for
from fe_tuner.cache import open_store
from fe_tuner.search.options import Options, Restrictions
from fe_tuner.workers.bench import stop_idle_workers
from fe_tuner.workload.expand import Item

pytest_plugins = ["report_browser"]


@pytest.fixture
def page(show, cache, monkeypatch):
    cli("cache", "import", ROOT / "tests/format_1/bundle.zip")
    monkeypatch.setenv("FAULTS", json.dumps({f"check {faults.LISTED[1]}": "segfault"}))
    list(tune_locally(jobs_for([Item("resnet_3x3", GRAPH, Options())]), [faults.machine()], open_store(cache)))
    stop_idle_workers()
    cli("tune", "--replay", "--search", "deep", "--budget", "30")
    return show()


def cells(page, title):
    return dict(zip(texts(page, ".name"), texts(page, f"[data-title='{title}']"), strict=True))


def test_two_platforms_show_their_shapes_limits_and_searches(page):
    assert set(cells(page, "GPU").values()) == {"H200", "H100 80GB HBM3"}
    over, deep = cells(page, "Over the limit"), cells(page, "Deep search")
    # 7.2 MB at 4.8 TB/s take 1.5 µs, and the plan took 10.
    assert (over["form"], over["lengths"]) == ("6.7\xd7", "unknown")
    assert (deep["plain"], deep["form"], deep["long_sum_wgrad"]) == ("not run", "unfinished", "finished")
    assert found(page, "32x3x224x224") == found(page, "(32, 3, 224, 224)") == ["resnet_stem"]
    assert "x=32\xd73\xd7224\xd7224 w=64\xd73\xd77\xd77" in texts(page, ".shape")[0]
    assert found(page, "32, 64, 56, 56") == ["resnet_3x3"]
    assert "long_sum_wgrad" in set(found(page, "bfloat16")) - set(found(page, "float16"))
    click(page, "Compare")
    assert texts(page, "tbody") == ["These platforms have no graph in common."]


def test_crashes_ties_and_stored_reasons_read_well(page, cache):
    stored_reasons = " ".join(trial.reason for each in open_store(cache).entries() for trial in each.result.trials)
    assert "by 0.024 of its scale, where rounding explains 0.024" in stored_reasons
    assert "failed with message: , and code" in stored_reasons
    for name in texts(page, ".name"):
        open_row(page, name)
    headings, everything = "\n".join(texts(page, "summary")), page.locator("#graphs").text_content()
    assert re.search("1 crashed.*Segmentation fault", headings)
    assert "by a little more than the 0.024 of its scale that rounding explains" in headings
    assert re.search(r"by 0\.\d+ to 0\.\d+ of its scale, where rounding explains 0\.024", headings)
    assert "cuDNN does not support this engine with these knobs" in headings
    for fault in ("by 0.024 of its scale", "message: ,", "\u2026", "undefined", "NaN", "null"):
        assert fault not in everything
    assert found(page, "resnet_1x1_wgrad") and "A tie goes to" in texts(page, ".verdict")[0]


def outside_the_screen(page):
    """Whatever is drawn past the sides of the screen, or must be scrolled sideways."""
    return page.evaluate("""() => [...document.querySelectorAll("body *")].filter((node) => {
        const box = node.getBoundingClientRect();
        const scrolls = node.matches(".scroll") && node.scrollWidth > node.clientWidth;
        return scrolls || (box.width > 0 && (box.left < 0 || box.right > innerWidth));
    }).map((node) => node.outerHTML.slice(0, 80))""")


@pytest.mark.parametrize("width", [390, 800, 1241])
def test_names_speed_ups_and_opened_rows_fit_the_screen(page, show, width):
    page.set_viewport_size({"width": width, "height": 800})
    show(entry(name="a_name_with_no_place_to_break_" * 4, restrictions=Restrictions(2**30, deterministic=True)))
    for name in texts(page, ".name"):
        open_row(page, name)
    page.evaluate("document.querySelectorAll('details').forEach((list) => list.open = true)")
    assert outside_the_screen(page) == []
    for row in page.locator(".row:visible").all():
        name, speed_up = row.locator(".name").bounding_box(), row.locator(".lead b").bounding_box()
        assert name["x"] + name["width"] <= speed_up["x"] and abs(name["y"] - speed_up["y"]) < 400  # half the screen
    assert page.locator(".chart text").first.bounding_box()["height"] >= 10
    click(page, "Compare")
    page.locator("#side-b").select_option(index=0)
    assert texts(page, ".name") and outside_the_screen(page) == []


def on_a_phone(page, name):
    page.set_viewport_size({"width": 390, "height": 800})
    open_row(page, name)
    return page


def test_a_long_epilogue_takes_two_lines_of_a_phones_row_and_is_whole_once_opened(show):
    expression = " + ".join(f"gelu_tanh(y * a1 + {number}.5)" for number in range(20))
    graph = fe_tuner.matmul((8, 64), (64, 64), epilogue=expression, operands={"a1": "scalar"})
    page = on_a_phone(show(entry(graph, name="long")), "long")
    assert page.locator(".epilogue").bounding_box()["height"] < 40
    assert fact(page, "Epilogue") == expression and outside_the_screen(page) == []


@pytest.mark.parametrize("search", ["heuristic", "deep"])
def test_a_tap_names_a_bar_however_thin(show, search):
    cli("tune", "--replay", "--search", search)
    page = on_a_phone(show(), "resnet_stem")
    page.locator(".chart").scroll_into_view_if_needed()
    for bar in (page.locator(".chart rect").nth(rank) for rank in (3, 0, -1)):
        box = bar.bounding_box()
        page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] - 5)
        assert texts(page, ".caption") == texts(page, "rect.picked") == [bar.text_content()]


def test_a_phone_shows_a_list_of_candidates_whole(show):
    cli("tune", "--replay")
    page = on_a_phone(show(), "resnet_stem")
    page.get_by_text("The 10 timed candidates as a list").tap()
    shown, seen = page.locator("details[open] .scroll").evaluate("list => [list.scrollHeight, list.clientHeight]")
    assert shown == seen < 1200 and len(texts(page, "details[open] [data-title='Time (µs)']")) == 10
