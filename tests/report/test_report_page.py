"""The report's table and its opened rows, in a real browser."""

import re
import shlex
import struct
import subprocess
import sys

import pytest
from entries import A100, H100, OLD_SOFTWARE, cli, entry, searched, stored
from report_actions import click, fact, found, open_row, texts
from report_entries import ODD_NAMES, WINNER, changed, cold, effort, timed
from support import ROOT

import fe_tuner
from fe_tuner.cache.bundle import SavedModel, write_bundle
from fe_tuner.cache.store import entry_path
from fe_tuner.candidates.forms.reindexing import folding
from fe_tuner.search.bench import Trial
from fe_tuner.search.options import Restrictions

pytest_plugins = ["report_browser"]


def test_the_table_sorts_and_filters(show):
    page = show(timed(0, "layer10", 9.0, 36.0), timed(1, "layer2", 100.0, 100.0), timed(2, "stem", 20.0, 40.0))
    assert texts(page, ".name") == ["layer10", "stem", "layer2"]
    assert texts(page, ".figure") == ["2.00\xd7", "4.00\xd7", "2", "100.0 µs"]
    assert texts(page, "#replay") == texts(page, "nav") == []
    click(page, "Graph")
    assert texts(page, ".name") == ["layer2", "layer10", "stem"]
    click(page, "Tuned (µs)")
    assert texts(page, ".name") == ["layer2", "stem", "layer10"]
    click(page, "Tuned (µs)")
    assert texts(page, ".name") == ["layer10", "stem", "layer2"]
    for words, names in [("LAYER", ["layer10", "layer2"]), ("float16 x=[3,", ["stem"]), ("stem layer", [])]:
        page.get_by_label("Filter graphs").fill(words)
        assert texts(page, ".name") == names
        assert texts(page, ".count") == [f"{len(names)} of 3 rows"]


def test_a_saved_models_layers_come_by_their_share_of_its_step(show, tmp_path):
    layers = [timed(0, "often", 10.0, 11.0), timed(1, "once", 20.0, 90.0), timed(2, "another size", 99.0, 99.0)]
    model = SavedModel("<b>Net", {}, {}, ["(float16[2, 8])"], {layers[0].key: 6, layers[1].key: 1})
    files = [(entry_path(each.key, each.encode()), each.encode()) for each in layers]
    write_bundle(tmp_path / "net.zip", files, model)
    page = show(flags=["--cache", tmp_path / "net.zip"])
    assert texts(page, ".name") == ["often", "once", "another size"]
    assert texts(page, '[data-title="Share of the step"]') == ["75.0%", "25.0%", "\N{EN DASH}"]
    assert texts(page, '[data-title="Calls"]') == ["6", "1", "0"]
    assert texts(page, "#subtitle")[0].endswith("<b>Net(float16[2, 8])")


def test_a_long_table_is_drawn_in_parts_but_filtered_whole(show):
    page = show(*(timed(number, f"g{number}", 10.0, 500.0 - number) for number in range(230)))
    assert len(texts(page, ".name")) == 200
    page.get_by_label("Filter graphs").fill("g229")
    assert texts(page, ".name") == ["g229"]
    page.get_by_label("Filter graphs").fill("")
    click(page, "Show more")
    assert texts(page, ".name") == [f"g{number}" for number in range(230)]
    assert texts(page, ".more") == []


def test_opening_a_graph_draws_its_candidates(show):
    deep = searched(search="deep", budget=3.0)._replace(name="deep")
    result = deep.result
    trials = (*result.trials, Trial("engine 98", "wrong", "off by 0.5"), Trial("engine 99", "wrong", "off by 0.7"))
    program = result.program._replace(choices=(folding(2),))
    folded = changed(timed(0, "folded", 5.0, 5.0), program=program, caveats=("a weakness",))
    page = show(cold(changed(deep, trials=trials))._replace(platform=deep.platform._replace(kind="replay")), folded)
    assert texts(page, "#replay")[0].startswith("REPLAY 1 of 2 results")
    assert texts(page, ".row .badge") == ["replayed", "cold L2", "caveat"]
    assert texts(page, ".chart") == []

    click(page, "deep")
    page.locator(".chart").wait_for()
    assert len(texts(page, ".chart rect")) == sum(bool(trial.time_us) for trial in result.trials)
    assert texts(page, "rect.winner") == [f"{result.time_us:.1f} µs: {result.program}"]
    assert texts(page, "rect.guess") == [f"{result.default_time_us:.1f} µs: {result.first_guess}"]
    assert "cold" in texts(page, "dd")
    page.locator("summary", has_text="2 gave a wrong result").click()
    assert texts(page, "details[open] td") == ["engine 98", "off by 0.5", "engine 99", "off by 0.7"]
    click(page, "deep")
    assert texts(page, ".chart") == []

    click(page, "folded")
    page.locator(".chart").wait_for()
    assert {"width folded by 2", "a weakness", "warm"} <= set(texts(page, "dd"))


def test_two_platforms_are_compared(show):
    page = show(
        *(timed(number, name, 10.0, 50.0) for number, name in enumerate("abcd")),
        timed(0, "a", 40.0, 50.0, gpu=A100),
        timed(1, "b", 10.0, 50.0, gpu=A100),
        cold(timed(2, "c", 90.0, 90.0, gpu=A100)),
        timed(3, "d", 5.0, 50.0, gpu=A100, restrictions=Restrictions(deterministic=True)),
        timed(0, "a", 20.0, 50.0, software=OLD_SOFTWARE),
    )
    page.get_by_label("Platform").select_option(index=1)
    assert texts(page, ".count") == ["4 of 4 rows"]
    click(page, "Compare")
    platform = entry().platform
    page.locator("#side-b").select_option(label=f"{platform.gpu}, {platform.software}")
    assert texts(page, ".name") == ["c", "a", "b"]
    assert texts(page, ".row b") == ["9.00\xd7", "4.00\xd7", "1.00\xd7"]
    assert texts(page, ".row .badge") == ["cold L2 on A only: not counted"]
    assert texts(page, ".figure") == ["2.00\xd7", "1", "0"]
    assert texts(page, "#unmatched") == ["1 only on A, 1 only on B"]
    page.locator("#side-b").select_option(label=f"{platform.gpu}, {OLD_SOFTWARE}")
    assert texts(page, ".row td.number") == ["50.0", "50.0", "40.0", "20.0", "2.00\xd7"]


def test_a_cold_search_and_a_warm_one_each_have_a_row_and_meet_their_like(show):
    page = show(
        timed(0, "a", 10.0, 50.0),
        cold(timed(0, "a", 25.0, 50.0)),
        timed(0, "a", 20.0, 50.0, gpu=A100),
        cold(timed(0, "a", 75.0, 75.0, gpu=A100)),
        timed(1, "b", 10.0, 10.0),
        cold(timed(1, "b", 40.0, 40.0)),
        timed(1, "b", 40.0, 40.0, gpu=A100),
    )
    assert found(page, "H100") == ["a", "a", "b", "b"]
    assert texts(page, ".row b")[:2] == ["5.00\xd7", "2.00\xd7"]
    assert found(page, "H100 cold") == ["a", "b"]
    click(page, "Compare")
    assert texts(page, ".row b") == ["4.00\xd7", "3.00\xd7", "2.00\xd7"]
    assert texts(page, ".row .badge") == ["cold L2"]
    assert texts(page, "#unmatched") == ["0 only on A, 1 only on B"]


def test_show_more_takes_the_keyboard_to_the_first_new_row(show):
    page = show(*(timed(number, f"g{number}", 10.0, 500.0 - number) for number in range(402)))
    for first_new in (200, 400):  # the second time, the button goes away
        page.get_by_role("button", name="Show more").press("Enter")
        assert texts(page, ":focus") == [f"g{first_new}"]
        page.keyboard.press("Tab")
        assert texts(page, ":focus") == [f"g{first_new + 1}"]
    click(page, "Graph")
    assert len(texts(page, ".name")) == 402


def test_open_rows_outlive_sorting_and_filtering(show):
    page = show(timed(0, "b", 1.0, 3.0), timed(1, "c", 1.0, 2.0), timed(2, "a", 1.0, 1.0))
    open_row(page, "b")
    page.locator("summary").click()
    click(page, "Graph")
    assert texts(page, ".name") == ["a", "b", "c"]
    assert found(page, "x=3x8x8x8") == ["a"] and texts(page, ".detail") == []
    found(page, "")
    assert texts(page, ".row:has(+ .detail) .name") == texts(page, "[aria-expanded=true]") == ["b"]
    assert len(texts(page, "details[open]")) == 1
    click(page, "b")
    assert texts(page, ".detail") == texts(page, "[aria-expanded=true]") == []


@pytest.mark.parametrize(
    ("rival_us", "words"), [(99.5, "within 1%, which is a tie"), (95.0, "reads 5.0% lower"), (102.0, None)]
)
def test_a_winner_that_is_not_clearly_fastest_is_explained(show, rival_us, words):
    trials = (Trial(WINNER, "ok", time_us=100.0), Trial("rival", "ok", time_us=rival_us))
    page = show(changed(timed(0, "a", 100.0, 100.0), trials=trials, first_guess=WINNER))
    open_row(page, "a")
    if words:
        (verdict,) = texts(page, ".verdict")
        assert words in verdict and "A tie goes to the first guess" in verdict
    else:
        assert texts(page, ".verdict") == []


def test_the_deep_search_is_told_even_where_a_light_one_has_the_fastest_plan(show):
    def deep(number, name, **fields):
        return effort(timed(number, name, 10.0, 20.0), search="deep", **fields)

    light = (timed(number, name, 9.0, 20.0) for number, name in enumerate("abc"))
    page = show(*light, deep(1, "b", budget=3.0), deep(1, "b", budget=5.0), deep(2, "c", budget=3.0, settled=True))
    assert texts(page, "[data-title='Tuned (µs)']") == ["9.00"] * 3
    assert texts(page, "[data-title='Deep search']") == ["not run", "unfinished", "finished"]
    open_row(page, "b")
    assert "its budget of 5 s was too short" in fact(page, "Deep search")


def test_rows_sort_by_their_distance_from_the_limit_and_unknown_ones_come_last(show):
    def product(name, time_us, **fields):  # 2 * 4096^3 operations at 989 TFLOPS take 139 µs
        return changed(entry(fe_tuner.matmul((4096, 4096), (4096, 4096)), name=name, **fields), time_us=time_us)

    other = H100._replace(model="A new GPU")
    page = show(product("near", 278.0), product("far", 695.0, software=OLD_SOFTWARE), product("new", 1.0, gpu=other))
    click(page, "Over the limit")
    assert texts(page, "[data-title='Over the limit']") == ["5.0\xd7", "2.0\xd7", "unknown"]
    assert texts(page, "[data-title='Time left (µs)']") == ["556.0", "139.0", "\u2013"]
    assert texts(page, ".figure")[-1] == "556.0 µs"
    click(page, "Over the limit")
    assert texts(page, ".name") == ["near", "far", "new"]
    open_row(page, "near")
    assert fact(page, "GPU's limit").startswith("139.0 µs, set by arithmetic at the published 989 TFLOPS")
    click(page, "near")
    open_row(page, "new")
    assert fact(page, "GPU's limit").startswith("unknown: fe_tuner has no published peak rates for A new GPU")


@pytest.mark.parametrize("elsewhere", [False, True])
def test_with_no_cache_the_command_names_a_step_that_leads_to_a_page(show, tmp_path, elsewhere):
    flags = ["--cache", tmp_path / "my plans"] if elsewhere else []
    error = cli("report", tmp_path / "r.html", *flags, status=2).stderr
    cli(*shlex.split(re.search("`fe-tuner (tune --replay.*?)`", error)[1]))
    assert "resnet_stem" in texts(show(flags=flags), ".name")


def test_odd_names_stay_text_in_the_page(show):
    def odd(number, name, **fields):
        trials = (Trial(name, "ok", time_us=2.0), Trial(name + "!", "run", name))
        return changed(timed(number, name, 1.0, 2.0, **fields), trials=trials, caveats=(name,), first_guess=name)

    platforms = ({}, {"gpu": A100._replace(model=ODD_NAMES[1])})
    page = show(*(odd(number, name, **fields) for number, name in enumerate(ODD_NAMES) for fields in platforms))
    page.get_by_label("Platform").select_option(index=1)
    assert sorted(texts(page, ".name")) == sorted(ODD_NAMES)
    for name in ODD_NAMES:
        click(page, name)
        page.locator(".chart").wait_for()
        assert texts(page, "rect.guess") == [f"2.00 µs: {name}"]
        assert name in texts(page, "dd")
        assert f"1 did not run{name}" in texts(page, "summary")
        click(page, name)
    click(page, "Compare")
    assert sorted(texts(page, ".name")) == sorted(ODD_NAMES)
    assert page.title() == "fe_tuner report"
    assert (page.locator("script").count(), page.locator("img, a").count()) == (2, 0)


def test_the_page_forbids_the_network_and_follows_the_colour_scheme(show):
    page = show(entry())
    policy = page.locator("meta[http-equiv=Content-Security-Policy]").get_attribute("content")
    assert policy.startswith("default-src 'none';")
    assert re.fullmatch(r"([a-z-]+ '(none|sha256-[\w+/=]+)'(; )?)+", policy)
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours = page.evaluate("['color', 'backgroundColor'].map(name => getComputedStyle(document.body)[name])")
        ink, paper = (sum(map(int, re.findall(r"\d+", colour))) for colour in colours)
        assert (paper - ink if scheme == "light" else ink - paper) > 500


def test_the_screenshot_script_takes_a_picture(chromium, cache, tmp_path):
    stored(cache, entry())
    subprocess.run([sys.executable, ROOT / "benchmarks/report/screenshot.py", cache, tmp_path / "r.png"], check=True)
    assert struct.unpack(">II", (tmp_path / "r.png").read_bytes()[16:24]) == (1300, 1120)


def test_a_speed_up_over_our_own_kernel_is_named_and_left_out_of_the_figures(show):
    def norm(**fields):
        return changed(timed(1, "norm", 20.0, 160.0, **fields), first_guess="norm kernel (width=16)")

    page = show(timed(0, "conv", 1.0, 2.0), norm())
    assert texts(page, ".row b") == ["8.00\xd7", "2.00\xd7"]
    assert texts(page, ".figure") == ["2.00\xd7", "2.00\xd7", "1", "20.0 µs"]
    assert "without the 1 over fe_tuner's" in texts(page, ".glance p")[1]
    assert found(page, "norm") and texts(page, ".row .badge") == ["over fe_tuner's first guess"]
    assert texts(page, ".figure")[:3] == ["\u2013", "\u2013", "0"]
    open_row(page, "norm")
    assert fact(page, "First guess") == "fe_tuner's, as cuDNN gave no working plan: norm kernel (width=16)"
    click(show(timed(1, "norm", 10.0, 20.0, gpu=A100)), "Compare")
    assert texts(page, ".row .badge") == ["fe_tuner's first guess on B"]


@pytest.mark.parametrize("width", [390, 1300])
def test_the_figures_show_a_long_name_whole(show, width):
    name = "model.decoder.layers.11.feed_forward.up_projection"
    page = show(entry(name=name))
    page.set_viewport_size({"width": width, "height": 800})
    notes = page.locator(".glance p", has_text=name)
    assert notes.evaluate_all("notes => notes.map(note => note.scrollWidth <= note.clientWidth)") == [True, True]


def test_what_a_recording_lacks_is_skipped_and_is_no_failure(show):
    cli("tune", "--replay")
    lines = [line for line in cli("cache", "show", "resnet_3x3").stdout.splitlines() if "not recorded" in line]
    assert lines and all(" skipped " in line for line in lines)
    page = show()
    open_row(page, "resnet_3x3")
    assert texts(page, ".failures") == []
    assert texts(page, "summary .badge") == [f"{len(lines)} skipped"]
