"""The report's data, its command, its page in a real browser, and the CSV file."""

import base64
import csv
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import zlib

import pytest
from entries import A100, GRAPH, OLD_SOFTWARE, cli, cli_json, entry, numbered, searched, snapshot, stored
from support import ROOT, run_python

import fe_tuner
from fe_tuner.cli.csv_file import write_csv
from fe_tuner.ops.kernel import Kernel
from fe_tuner.report.data import collect, details
from fe_tuner.search.bench import Trial
from fe_tuner.search.options import Restrictions

ODD_NAMES = ["<script>document.title='run'</script>", "</script><!--<img src=x>", "[red]x", "../x", "=1+1", "$data é層"]
WINNER = str(entry().result.program)


def changed(base, **fields):
    return base._replace(result=base.result._replace(**fields))


def timed(number, name, time_us, default_time_us, **fields):
    trials = (Trial("engine 0", "ok", time_us=default_time_us), Trial(WINNER, "ok", time_us=time_us))
    base = entry(numbered(number), name=name, **fields)
    return changed(base, time_us=time_us, default_time_us=default_time_us, trials=trials)


def cold(base):
    return changed(base, effort=base.result.effort._replace(cold_l2=True))


def marked(shown, role):
    return [(candidate["name"], candidate["time_us"]) for candidate in shown["candidates"] if candidate[role]]


# The data


def test_each_graph_platform_and_restrictions_gets_its_best_search(cache):
    store = stored(
        cache,
        entry(name="older", created=1.0),
        entry(name="best", created=2.0),
        entry(name="newest but hasty", limit=2, created=3.0),
        entry(name="restricted", restrictions=Restrictions(deterministic=True, max_workspace=0)),
        entry(name="other GPU", gpu=A100),
        entry(name="older cuDNN", software=OLD_SOFTWARE),
        entry(name="replayed", kind="replay"),
    )
    data = collect(store)
    rows = {row["name"]: row for row in data["rows"]}
    assert set(rows) == {"best", "restricted", "other GPU", "older cuDNN", "replayed"}
    assert rows["restricted"]["restrictions"] == "max_workspace=0, deterministic=True"
    assert [name for name, row in rows.items() if data["platforms"][row["platform"]]["replay"]] == ["replayed"]
    assert len(data["platforms"]) == 4


def test_a_deep_search_shows_its_true_count_and_its_final_times(cache):
    deep = searched(search="deep", budget=3.0)
    result, shown = deep.result, details(deep)
    (row,) = collect(stored(cache, deep))["rows"]
    assert row["tried"] == result.effort.tried > shown["kept"]
    assert len(shown["candidates"]) + sum(len(group["candidates"]) for group in shown["failures"]) == shown["kept"]
    assert marked(shown, "winner") == [(str(result.program), row["time_us"])]
    assert marked(shown, "first_guess") == [(result.first_guess, row["default_time_us"])]


def test_the_first_guess_is_marked_even_after_an_earlier_winner_of_its_speed():
    trials = (
        Trial("earlier", "ok", time_us=20.1),
        Trial("guess", "ok", time_us=20.5),
        Trial(WINNER, "ok", time_us=10.1),
    )
    shown = details(changed(entry(), trials=trials, time_us=10.0, default_time_us=20.0, first_guess="guess"))
    assert marked(shown, "first_guess") == [("guess", 20.0)]
    assert marked(shown, "winner") == [(WINNER, 10.0)]


def test_failures_are_grouped_by_reason_and_never_charted():
    trials = (
        Trial("a", "build", "status 3000"),
        Trial("b", "build", "status 3000"),
        Trial("c", "build", "status 4000"),
        Trial("d", "wrong", "y differs from the float64 reference by 0.25"),
        Trial("e", "wrong", "y differs from the float64 reference by 1e+03", time_us=1.0),
    )
    shown = details(changed(entry(), trials=trials))
    assert [(group["reason"], [name for name, _ in group["candidates"]]) for group in shown["failures"]] == [
        ("y differs from the float64 reference by …", ["d", "e"]),
        ("status 3000", ["a", "b"]),
        ("status 4000", ["c"]),
    ]
    assert "e" not in [candidate["name"] for candidate in shown["candidates"]]


# The command


def test_the_page_holds_no_plans_or_sources_or_paths(cache, tmp_path):
    base, blob = entry(), b"native code " * 3
    kernel = Kernel("copy", "void secret_source()", ("y",), 1, 32)
    program = base.result.program._replace(steps=(*base.result.program.steps, kernel))
    stored(cache, changed(base, program=program, built=base.result.built._replace(blobs=(blob,))))
    cli("report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    (row,) = json.loads(re.search('type="application/json">(.*?)</script>', page)[1])["rows"]
    everything = page + zlib.decompress(base64.b64decode(row["details"])).decode()
    assert WINNER in everything
    for private in ("native code", base64.b64encode(blob).decode(), "secret_source", str(tmp_path)):
        assert private not in everything


@pytest.mark.parametrize(
    ("arguments", "path"),
    [([], "report.html"), (["a.html"], "a.html"), (["-o", "b.html"], "b.html"), (["--output", "c/d.html"], "c/d.html")],
)
def test_the_command_writes_one_file_and_may_replace_it(cache, tmp_path, monkeypatch, arguments, path):
    stored(cache, *(entry(numbered(i), name=name) for i, name in enumerate(ODD_NAMES)), entry(kind="replay"))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = snapshot(tmp_path)
    assert "REPLAY: 1 of 7" in cli("report", *arguments).stdout
    assert cli_json("report", *arguments) == {"report": path, "graphs": 7, "results": 7, "platforms": 2, "replayed": 1}
    assert [new for new in snapshot(tmp_path) if new not in before and new.is_file()] == [tmp_path / "here" / path]


def test_a_bundle_is_reported_without_gpu_libraries(cache, tmp_path):
    stored(cache, entry(name="bundled"))
    cli("cache", "export", tmp_path / "plans.zip")
    code = """
        from fe_tuner.cli import app
        app(["report", sys.argv[1], "--cache", sys.argv[2]], standalone_mode=False)
        print({"cudnn", "cupy"} & set(sys.modules))
    """
    assert run_python(code, tmp_path / "r.html", tmp_path / "plans.zip").endswith("set()\n")
    assert '"name":"bundled"' in (tmp_path / "r.html").read_text("utf-8")


def test_a_missing_or_empty_cache_is_an_error(cache, tmp_path):
    assert f"no cache or bundle at {cache}" in cli("report", tmp_path / "r.html", status=2).stderr
    cache.mkdir()
    assert f"no plan in {cache}" in cli_json("report", tmp_path / "r.html", status=2)["error"]
    assert not (tmp_path / "r.html").exists()


def test_a_damaged_entry_costs_only_itself(cache, tmp_path):
    store = stored(cache, entry(), entry(numbered(0)))
    (cache / store.paths(GRAPH.key)[0]).write_bytes(b"torn")
    done = cli("report", tmp_path / "r.html")
    assert "1 graph on" in done.stdout
    assert "damaged" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.yaml"], "model.yaml exists and is not an HTML page"),
        (["notes.html"], "notes.html exists and is not an HTML page"),
        (["cache"], "cache exists and is not an HTML page"),
        (["model.yaml/r.html"], "cannot write model.yaml/r.html"),
        (["a.html", "-o", "b.html"], "name the output once"),
    ],
)
def test_a_bad_output_is_refused_and_nothing_changes(cache, tmp_path, monkeypatch, arguments, message):
    stored(cache, entry())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.yaml").write_text("graphs: []")
    (tmp_path / "notes.html").write_text("remember the <html> tag")
    before = snapshot(tmp_path)
    assert message in cli("report", *arguments, status=2).stderr
    assert snapshot(tmp_path) == before


# The page


@pytest.fixture(scope="module")
def chromium():
    pytest.importorskip("playwright")
    return shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium on PATH")


@pytest.fixture
def show(chromium, cache, tmp_path):
    """Opens the report on some entries. Any error in the page, or any other request, fails the test."""
    from playwright.sync_api import sync_playwright

    path, requests, errors = tmp_path / "report.html", [], []
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

    def opened(*entries):
        stored(cache, *entries)
        cli("report", path)
        page.goto(path.as_uri())
        return page

    with sync_playwright() as playwright:
        # Chromium's sandbox cannot start as root.
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet, chromium_sandbox=os.geteuid() != 0)
        page = browser.new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        yield opened
        browser.close()
    assert errors == []
    assert requests == [path.as_uri()]


def texts(page, selector):
    return page.locator(f"{selector}:visible").all_text_contents()


def click(page, button):
    page.get_by_role("button", name=re.compile(f"^{re.escape(button)}( [↑↓])?$".replace("/", r"\/"))).click()


def test_the_table_sorts_and_filters(show):
    page = show(timed(0, "layer10", 9.0, 36.0), timed(1, "layer2", 100.0, 100.0), timed(2, "stem", 20.0, 40.0))
    assert texts(page, ".name") == ["layer10", "stem", "layer2"]
    assert texts(page, ".figure") == ["2.00\xd7", "4.00\xd7", "2"]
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
    program = result.program._replace(form="width folded by 2")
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
    assert texts(page, ".row td") == ["a", "conv", "50.0", "50.0", "40.0", "20.0", "2.00\xd7"]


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
    subprocess.run([sys.executable, ROOT / "benchmarks/screenshot.py", cache, tmp_path / "r.png"], check=True)
    assert struct.unpack(">II", (tmp_path / "r.png").read_bytes()[16:24]) == (1300, 900)


# The CSV file


def through_csv(path, rows):
    write_csv(path, rows)
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def test_csv_has_every_column_and_plain_values(tmp_path):
    rows = [{"name": 'a, "b"\nc', "time": -1.5, "note": None}, {"tried": -3, "name": "d", "note": ["x", (1, 2)]}]
    assert through_csv(tmp_path / "r.csv", rows) == [
        ["name", "time", "note", "tried"],
        ['a, "b"\nc', "-1.5", "", ""],
        ["d", "", "x; 1; 2", "-3"],
    ]
    assert through_csv(tmp_path / "r.csv", []) == []


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1"])
def test_csv_formulas_stay_text(tmp_path, text):
    rows = [{text: text}, {text: [text, "b"]}]
    assert through_csv(tmp_path / "r.csv", rows) == [[f"'{text}"], [f"'{text}"], [f"'{text}; b"]]


def test_csv_keeps_odd_names_and_tells_excel_its_encoding(tmp_path):
    lines = through_csv(tmp_path / "r.csv", [{"name": name} for name in [*ODD_NAMES, "\udcff"]])
    assert [name.removeprefix("'") for (name,) in lines] == ["name", *ODD_NAMES, "\\udcff"]
    assert (tmp_path / "r.csv").read_bytes().startswith(b"\xef\xbb\xbfname\r\n")
    assert os.listdir(tmp_path) == ["r.csv"]


@pytest.mark.parametrize("name", ["file/r.csv", "folder", "pipe"])
def test_an_unwritable_csv_is_our_error(tmp_path, name):
    (tmp_path / "file").write_text("kept")
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    before = snapshot(tmp_path)
    with pytest.raises(fe_tuner.ArgumentError, match=re.escape(f"cannot write {tmp_path / name}")):
        write_csv(tmp_path / name, [{"a": 1}])
    assert snapshot(tmp_path) == before
