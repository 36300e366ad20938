import html
import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import samestep
from samestep.reporting.gallery import gallery
from samestep.reporting.table import print_runs

ODD = '<img src="x.png"><script>document.title = 1</script>&amp; é'
START = {"time": "2026-01-01 10:00", "step": 0, "hardware": "CPU", "processes": 1, "workers": 2}

# The report allows no script, so this page looks at it from outside.
INSPECTOR = """<iframe src="report.html" width="WIDTH" height="800"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  all("details").forEach(details => details.open = true);
  document.querySelector("pre").textContent = JSON.stringify({
    title: page.title,
    text: page.body.innerText,
    scripts: all("script").length,
    addresses: all("[src], [href]").map(e => (e.src || e.href).slice(0, 15)),
    pictures: all("img").map(e => e.naturalWidth),
    drawn: all("img").map(e => [e.width, e.height, getComputedStyle(e).imageRendering]),
    seconds: all("audio").map(e => e.duration),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    cut: all("td, .bar").filter(e => e.getBoundingClientRect().right > WIDTH).length,
    bars: all(".bar").map(e => e.getBoundingClientRect().width),
    labels: all("td").map(e => getComputedStyle(e, "::before").content),
    curves: all(".curve polyline").map(e => [e.getBBox().width, getComputedStyle(e).stroke]),
  });
};</script>"""


def losses(values, split="train"):
    return [{"step": step, "split": split, "loss": v} for step, v in enumerate(values, 1)]


def page_of(*runs):
    return samestep.report(*runs).read_text("utf-8")


def text_of(*runs):
    return html.unescape(re.sub(r"<[^>]*>", "", page_of(*runs).partition("<body>")[2]))


def points(page, shape="polyline"):
    pairs = re.search(f'<{shape} points="([^"]*)"', page)[1].split()
    return [tuple(map(float, pair.split(","))) for pair in pairs]


@pytest.fixture
def in_browser(tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--allow-file-access-from-files",
        "--dump-dom",
    ]
    flags += [f"--user-data-dir={tmp_path}/profile", "--host-resolver-rules=MAP * ~NOTFOUND"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")

    def inspect(*runs, width):
        samestep.report(*runs, out="alone/report.html")
        (page := tmp_path / "alone/inspector.html").write_text(INSPECTOR.replace("WIDTH", width))
        done = subprocess.run([chromium, *flags, page.as_uri()], capture_output=True, check=True)
        return json.loads(html.unescape(re.search("<pre>(.*)</pre>", done.stdout.decode())[1]))

    return inspect


@pytest.mark.slow
def test_a_browser_shows_all_of_a_run_from_one_file_with_users_text_as_text(make_run, in_browser):
    sample = {"index": 3, "source": ODD, "cause": "no such codec"}
    folder = make_run(
        "<b>run",
        task=ODD,
        settings={"classes": [ODD]},
        records=[*losses([3, 2, 1]), {"step": 4, "split": "train", "skipped": True, ODD: 1}],
        status="failed",
        error=ODD,
        val={"auc": 0.9, "auc_low": 0.8, "auc_high": 0.95, ODD: 1},
        skipped_steps=1,
        bad_samples=[sample],
        left_out=[sample | {"cause": "cut short"}],
        starts=[START, START | {"step": 2, "hardware": ODD}],
        seconds={"step": 10, "data": 30},
    )
    folder.pictures.mkdir()
    Image.new("RGB", (900, 300)).save(folder.pictures / '"><i>map.png')
    seen = in_browser(folder.path, width="400")
    assert seen["title"] == "<b>run · samestep"
    assert (seen["scripts"], seen["addresses"], seen["pictures"]) == (0, ["data:image/png;"], [900])
    assert seen["overflow"] == 0
    assert seen["curves"][0][0] > 100
    assert seen["curves"][0][1] != "none"
    # The task twice, the error, a score, a chart, the hardware, two samples and a setting.
    assert seen["text"].count(ODD) == 9
    for fact in (
        "0.8000 to 0.9500",
        "The bottleneck: waiting for data",
        "Restarted once",
        "samestep replay 'runs/<b>run' --step 4",
        "no such codec",
        "cut short",
    ):
        assert fact in seen["text"]


@pytest.mark.slow
def test_a_browser_shows_a_sweep_with_one_colour_for_each_setting(make_run, in_browser):
    for lr in (1, 2):
        for seed in (0, 1):
            settings = {"optimizer.lr": lr, "seed": seed}
            make_run(f"{lr}{seed}", "toy", settings, losses([lr, seed]), val={"loss": lr + seed})
    seen = in_browser("runs", width="1200")
    a, b, c, d = (colour for _, colour in seen["curves"])
    assert a == b != c == d
    assert "2.500 ± 0.71" in seen["text"]


@pytest.mark.slow
def test_a_phone_shows_every_cell_of_a_table_and_whole_bars(make_run, in_browser):
    for seed in (0, 1):
        facts = {"val": {"accuracy": seed}, "starts": [START], "seconds": {"step": 9, "setup": 3}}
        make_run(f"a-run-with-a-long-name-{seed}", settings={"seed": seed}, **facts)
    seen = in_browser("runs", width="390")
    assert (seen["overflow"], seen["cut"]) == (0, 0)
    assert any("accuracy" in label for label in seen["labels"])
    assert seen["bars"][0] == pytest.approx(3 * seen["bars"][4], rel=0.01) and seen["bars"][0] > 30


@pytest.mark.slow
def test_a_browser_shows_pictures_sounds_and_texts(make_run, make_samples, in_browser):
    run = make_run("a").path
    sounds = {f"{kind}.Wav": kind for kind in ("PCM_16", "FLOAT", "DOUBLE")}
    text = {"<i>.TXT": ODD.encode() + b"\xff\0\r\nend"}
    make_samples(run, 0, {"digit.PNG": (8, 8), "more/wide.png": (2000, 50)} | sounds | text)
    seen = in_browser(run, width="400")
    assert (seen["scripts"], seen["overflow"], seen["pictures"]) == (0, 0, [8, 2000])
    assert seen["drawn"][0] == [128, 128, "pixelated"]
    assert seen["seconds"] == [1, 1, 1]
    assert f"{ODD}\ufffd\\x00\nend" in seen["text"] and "<i>" in seen["text"]


def test_the_latest_samples_come_first_and_then_evenly_spread_ones(make_run, make_samples):
    run = make_run("a").path
    for step in range(0, 710, 10):
        make_samples(run, step, {"story.txt": b"told at %d." % step})
    make_samples(run, 710, {})
    text = text_of(run)
    assert re.findall(r"told at (\d+)", text) == ["700", *map(str, range(0, 700, 100))]
    assert "8 of 71 steps" in text


def test_samples_that_cannot_be_shown_are_named_and_hide_no_other(make_run, make_samples):
    run = make_run("a").path
    files = {"good.png": (8, 8), "good.wav": "FLOAT", "film.mp4": b"", "huge.wav": b""}
    folder = make_samples(run, 1, files | {"long.txt": b"x" * 10**6, "empty.wav": b""})
    (folder / "cut.png").write_bytes((folder / "good.png").read_bytes()[:-20])
    os.truncate(folder / "huge.wav", 2**30)
    (folder / "gone.txt").symlink_to("nowhere")
    page = page_of(run)
    assert (page.count("<img"), page.count("<audio"), page.count("x…")) == (1, 1, 1)
    assert len(page) < 100_000
    assert (
        "Left out: cut.png, empty.wav (damaged); film.mp4 (not PNG, WAV or TXT); "
        "gone.txt (not a file); huge.wav (too large)."
    ) in page


def test_no_damage_to_a_sample_costs_the_report(make_run, make_samples):
    run, rng = make_run("a").path, random.Random(0)
    for path in list(make_samples(run, 1, {"a.png": (8, 8), "a.wav": "DOUBLE"}).iterdir()):
        whole = path.read_bytes()[:200]
        for at in range(100):
            changed = whole[:at] + rng.choice([b"\0\0", b"\xff\xff"]) + whole[at + 2 :]
            path.write_bytes(rng.choice([whole[:at], changed, changed]))
            assert "Step 1" in "".join(gallery(run / "samples", 10**6))


def test_samples_share_a_bounded_page_in_which_the_latest_go_first(
    make_run, make_samples, monkeypatch
):
    monkeypatch.setattr("samestep.reporting.html.MAX_SAMPLE_BYTES", 350_000)
    for name in "ab":
        run = make_run(name).path
        for step in range(10):
            make_samples(run, step, {"noise.png": (200, 200)})
    page = page_of("runs")
    assert len(page) < 370_000
    assert re.findall(r"Step (\d)", page) == ["9", "0", "4"] * 2
    assert page.count("<img") == 6


def test_many_samples_are_counted_as_people_count(make_run, make_samples):
    make_samples(make_run("a").path, 1, {f"{number}.txt": b"" for number in range(100)})
    assert "Left out: 32.txt, 33.txt, 34.txt and 65 more (no room)" in text_of("runs")


def test_sets_and_phases_get_a_chart_each_and_the_rate_of_weight_is_a_speed(make_run):
    records = []
    for step in (0, 2):
        web = {"loss": 3 - step, "accuracy": step} | {f"ap/{n}": step for n in range(50)}
        val = web | {f"web/{name}": value for name, value in web.items()} | {"books/loss": step}
        train = {"weight_per_second": 9, "critic/grad_norm": 1, "critic/loss": 1, "weight": 5}
        records += [{"step": step, "split": "val", **val}, {"step": 1, "split": "train", **train}]
    page = page_of(make_run("a", records=records, val=val).path)
    assert ["".join(found) for found in re.findall('<h2>(.*?)<|aria-label="(.*?)"', page)][:10] == [
        *("Validation", "web/accuracy", "web/loss", "books/loss"),
        *("Training", "critic/loss", "critic/grad_norm", "weight"),
        *("Speed", "weight_per_second"),
    ]


def test_a_branch_names_its_origin(make_run):
    make_run("a", origin={"run": "runs/<b>", "step": 1500})
    assert "branched from runs/<b> at step 1,500" in text_of("runs")


def test_a_curve_is_drawn_to_the_scale_of_its_axis(make_run):
    page = page_of(make_run("a", records=losses([4, 0, 3, 1])).path)
    ticks = {text: float(y) for y, text in re.findall(r'y="([\d.]+)" dy[^>]*>([^<]*)', page)}
    assert [y for _, y in points(page)] == [ticks[label] for label in "4031"]


@pytest.mark.parametrize(
    ("values", "labels"),
    [([994, 1014], "995 1000 1005 1010 1015"), ([0, 2000], "0 500 1k 1.5k 2k")],
)
def test_close_ticks_are_not_written_in_thousands(make_run, values, labels):
    page = page_of(make_run("a", records=losses(values)).path)
    assert re.findall(r'dy="4"[^>]*>([^<]*)', page) == labels.split()


def test_one_more_megabyte_looks_like_one(make_run):
    records = [{"step": step, "split": "train", "memory_mb": 1000 + step} for step in (1, 2)]
    (_, before), (_, after) = points(page_of(make_run("a", records=records).path))
    assert 0 < before - after < 1


@pytest.mark.parametrize(("best", "is_named"), [("max:accuracy", True), ("last", False)])
def test_weights_that_no_score_chose_are_not_called_the_best(make_run, best, is_named):
    run = make_run("a", settings={"evaluate": {"best": best}}, best_step=10)
    assert ("best at step 10" in text_of(run.path)) == is_named


def test_a_picture_that_cannot_be_shown_is_named(make_run):
    (pictures := make_run("a").pictures).mkdir()
    Image.new("RGB", (8, 8)).save(pictures / "good.png")
    (pictures / "cut.png").write_bytes((pictures / "good.png").read_bytes()[:-20])
    page = page_of("runs")
    assert page.count("<img") == 1 and "Left out: cut.png (damaged)." in page


def test_curves_that_add_nothing_are_left_out(make_run):
    records = []
    for step in (1, 2):
        val = {"accuracy": 1, "baseline": 1, "auc": step, "auc_low": step, "auc_high": step}
        records += [
            {"step": step, "split": "train", "lr": step, "lr/body": step, "lr/head": 9},
            {"step": step, "split": "val", **val},
        ]
    page = page_of(make_run("a", records=records, val=val).path)
    assert re.findall('aria-label="([^"]*)"', page) == ["accuracy", "auc", "lr", "lr/head"]


def test_a_long_log_stays_small_and_keeps_its_spike(make_run):
    values = [1.0] * 50_000
    values[25_000] = 9.0
    page = page_of(make_run("a", records=losses(values)).path)
    assert len(page) < 40_000
    x, y = min(points(page, "polygon"), key=lambda point: point[1])
    assert abs(x - 200) < 2
    assert y < min(y for _, y in points(page)) - 100


@pytest.mark.slow
def test_any_figures_and_a_damaged_log_give_a_report(make_run):
    odd = [0, 1, -1, 1e-320, 1e-30, 1e307, -1e307, 10**400, float("nan"), None, "x", [], True]
    for seed in range(100):
        rng = random.Random(seed)
        folder = make_run(str(seed), records=losses(rng.choices(odd, k=rng.randint(0, 4))))
        with open(folder.metrics, "ab") as file:
            file.write(rng.randbytes(20) + b'\n{"step": -1, "split": 1, "a": 2}\n{"step": 9, "sp')
        assert not re.search(r"\b(nan|inf)\b", page_of(folder.path))


@pytest.mark.parametrize(
    ("seconds", "choices", "named", "setting"),
    [
        ({"step": 60, "data": 40}, {}, "waiting for data", "workers=4"),
        ({"step": 60, "evaluate": 40}, {}, "validation", "evaluate.every (now 10%)"),
        ({"step": 10, "checkpoint": 40}, {}, "saving checkpoints", "checkpoint.every"),
        ({"step": 10, "setup": 90}, {"compile": True}, "setting up", "compile=false"),
        ({"step": 60, "setup": 40, "data": 1}, {}, "training steps", "device=cuda"),
        ({"step": 9}, {"precision": "bf16", "compile": False}, "training", "try compile=true"),
    ],
)
def test_the_bottleneck_is_named_with_its_setting(make_run, seconds, choices, named, setting):
    text = text_of(make_run("a", seconds=seconds, starts=[START], choices=choices).path)
    assert f"The bottleneck: {named}" in text
    assert setting in text


def test_the_report_goes_beside_what_it_is_about(make_run):
    a, b, c = (make_run(name).path for name in ("a", "b", "deep/c"))
    assert samestep.report(a) == a / "report.html"
    assert samestep.report(a, b) == samestep.report("runs") == Path("runs/report.html")
    assert samestep.report(a, c) == Path("report.html")
    assert "3 runs" in samestep.report("runs", a, out="new/x.html").read_text("utf-8")
    with pytest.raises(samestep.InputError, match=r"must end in \.html"):
        samestep.report(a, out=a / "config.yaml")
    with pytest.raises(samestep.InputError, match="no run at new"):
        samestep.report("new")


@pytest.mark.parametrize("name", ["ap/class{}", "ap_class{}"])
def test_a_thousand_scores_are_all_listed_and_few_are_drawn(make_run, name):
    def scores(step):
        classes = {name.format(number): (number + step) / 2000 for number in range(1000)}
        return {"accuracy": step / 4, "loss": 1 / step, **classes, "mae/a": step, "mae/b": step}

    records = [{"step": step, "split": "val", **scores(step)} for step in (1, 2)]
    for seed in (0, 1):
        make_run(str(seed), settings={"seed": seed}, records=records, val=scores(2))
    others = ["mae/a", "mae/b"] if "/" in name else [name.format(number) for number in range(38)]
    for page, count in [(page_of("runs/0"), 1), (page_of("runs"), 2)]:
        assert re.findall('aria-label="([^"]*)"', page) == ["accuracy", "loss", *others]
        cards = re.search('<dl class="scores">(.*?)</dl>', page)[1]
        assert re.findall("<dt>(.*?)</dt>", cards) == ["accuracy", "loss", *others]
        listed = re.findall(r"<dt>((?:ap|mae|acc|loss).*?)</dt><dd>(.*?)</dd>", page)
        assert sorted((key, float(value)) for key, value in listed) == sorted(
            [*scores(2).items()] * count
        )
        assert page.count("<th>") < 50 and "Not drawn" in page


def test_each_further_run_adds_the_same_work(make_run):
    def lines_run(folder):
        """In `reporting`. Unlike a time, this is the same on a busy machine."""
        count = 0

        def trace(frame, _event, _argument):
            nonlocal count
            is_ours = frame.f_globals.get("__name__", "").startswith("samestep.reporting")
            count += is_ours
            return trace if is_ours else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            print_runs(samestep.runs(folder))
            samestep.report(folder, out="a.html")
        finally:
            sys.settrace(previous)
        return count

    for count in (10, 20, 30):
        for number in range(count):
            settings = {"seed": number} if number % 2 else {}
            make_run(f"{count}/{number}", settings=settings, records=losses([1]), val={"loss": 1})
    samestep.report("runs/10", out="a.html")  # The first call imports.
    ten, twenty, thirty = (lines_run(f"runs/{count}") for count in (10, 20, 30))
    assert thirty - twenty == twenty - ten


def test_a_datasets_own_advice_follows_a_wait_for_data(make_run):
    run = make_run("a", seconds={"step": 1, "data": 9}, starts=[START], if_slow="Set <b>fast</b>.")
    assert "Set <b>fast</b>." in text_of(run.path)
