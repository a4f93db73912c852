import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import sync_playwright

import evo_attack as ea
from evo_attack.data.pictures import save_png
from evo_attack.storage.folder import RunFolder
from evo_attack.testing.toys import SHAPE, Linear, convolutional, random_images

HOSTILE = ["<script>alert(1)</script>", "=1+1", "$\\frac{$", "[red]../x"]


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=path, args=quiet)


PHONE, DESKTOP = {"width": 360, "height": 800}, {"width": 1100, "height": 800}
CUT_OFF = """[...document.querySelectorAll("table:not(.matrix) td")].filter(cell => {
    const [own, box] = [cell, cell.closest(".table")].map(e => e.getBoundingClientRect());
    return own.right > Math.min(box.right, innerWidth) + 1 || cell.scrollWidth > own.width + 1;
}).map(cell => cell.textContent)"""


def opened(browser, folder):
    """The page, once it has shown that it is whole at both widths, and needs nothing else."""
    page, events = browser.new_page(), []
    for name in ("console", "pageerror", "dialog"):
        page.on(name, lambda event: events.append(event))
    page.on("request", lambda r: r.url.startswith(("data:", "file:")) or events.append(r))
    page.goto((folder / "report.html").as_uri())
    assert events == [] and page.locator("script").count() == 0
    assert page.evaluate(
        "document.images.length && [...document.images].every(i => i.naturalWidth)"
    )
    assert page.evaluate("document.compatMode") == "CSS1Compat"
    for size in (DESKTOP, PHONE):
        page.set_viewport_size(size)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        assert page.evaluate(CUT_OFF) == []
    return page


def table(page, heading):
    rows = page.locator(
        "section", has=page.get_by_role("heading", name=heading, exact=True)
    ).locator("tbody tr")
    return [row.locator("td").all_text_contents() for row in rows.all()]


def test_an_attacks_numbers_are_those_of_its_table(browser, tmp_path):
    (tmp_path / "in").mkdir()
    for index, image in enumerate(random_images(40)):
        save_png(image, tmp_path / f"in/<img src=x onerror=alert({index})>.png")
    model = ea.load_model(Linear(), class_names=HOSTILE)
    ea.attack(model, tmp_path / "in", budget=30, out=tmp_path / "run")
    page, rows = opened(browser, tmp_path / "run"), RunFolder(tmp_path / "run").rows()
    fooled = [row for row in rows if row["status"] == "fooled"]
    figures = dict(table(page, "Success"))
    assert figures["Fooled"] == f"{len(fooled)} of 40 ({len(fooled) / 40:.1%})"
    assert figures["Queries in all"].startswith(f"{sum(int(row['queries']) for row in rows):,} in")
    for name, counts, _ in table(page, "Results per class"):
        totals = [sum(row["label_name"] == name for row in some) for some in (fooled, rows)]
        assert name in HOSTILE and counts.startswith("{} of {} ".format(*totals))


def test_a_comparisons_numbers_are_those_of_its_table(browser, tmp_path):
    ea.compare({HOSTILE[0] + HOSTILE[2]: Linear()}, random_images(12), budget=30, out=tmp_path)
    shown = table(opened(browser, tmp_path), "Each method")
    for cells, row in zip(shown, RunFolder(tmp_path).rows(), strict=True):
        assert cells[:3] == [row["threat"], row["method"], row["sees"]]
        assert cells[3].startswith(
            "skipped" if row["skipped"] else f"{row['fooled']} of {row['attacked']} "
        )


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_photo_can_be_enlarged_and_flipped(browser, tmp_path, size):
    shape = (3, 224, 224)
    ea.attack(Linear(shape), random_images(2, shape), ea.FGSM(), out=tmp_path)
    page = opened(browser, tmp_path)
    page.set_viewport_size(size)
    card = page.locator(".card").first
    pictures = card.locator("img:visible")
    small = pictures.first.bounding_box()["width"]
    assert pictures.count() == 3 and small >= (224 if size == DESKTOP else 160)
    pictures.nth(1).click()
    attack, source = pictures.bounding_box(), pictures.get_attribute("src")
    assert attack["width"] > 2 * small and pictures.get_attribute("alt").startswith("Attack")
    card.get_by_text("Original", exact=True).click()
    assert pictures.bounding_box() == attack and pictures.get_attribute("src") != source
    page.keyboard.press("ArrowRight")
    assert pictures.get_attribute("src") == source
    card.get_by_text("Close").click()
    assert pictures.count() == 3


def test_an_audits_first_screen_holds_its_verdict(browser, command):
    dial = ("--max-queries", 1500, "--fail-under", "linf=0.5")
    assert command("audit", "demo:cifar10", "demo:cifar10", *dial, "--out", "first")[0] == 3
    page, audit = opened(browser, Path("first").absolute()), ea.load_result("first")
    page.set_viewport_size(DESKTOP | {"height": 900})
    assert page.locator("h1").text_content() == audit.verdict
    for part in (".gate", ".first-screen"):
        box = page.locator(part).bounding_box()
        assert box["y"] + box["height"] <= 900
    assert page.locator(".first-screen img:visible").bounding_box()["width"] >= 320
    median = audit.least["linf"][audit.changes.attacked].median()
    assert table(page, "How small a change fools it")[0][1].startswith(f"{median:.0f} level")
    assert "`" not in page.locator("body").text_content()
    repeat = shlex.split(page.locator("pre").text_content())
    assert command(*repeat[1:], "--out", "second")[0] == 0
    assert Path("first/results.csv").read_text() == Path("second/results.csv").read_text()


def test_the_pages_of_seeds_targets_and_two_models(browser, tmp_path):
    model, images = ea.load_model(Linear(), class_names=HOSTILE), random_images(12)
    results = ea.attack_many(
        model, images, None, ea.Linf(4 / 255), 30, seeds=[0, 1], target="all", out=tmp_path / "a"
    )
    shown = table(opened(browser, tmp_path / "a"), "From class to class")
    rates = 100 * sum(result.success_by_target() for result in results) / 2
    for name, *cells in shown:
        expected = rates[HOSTILE.index(name)].tolist()
        assert [float(cell or "nan") for cell in cells] == pytest.approx(
            expected, abs=0.51, nan_ok=True
        )
    threats = ea.Threats("linf", linf="4/255", last_budget=0)
    models = {"a": Linear(), HOSTILE[0]: Linear(seed=1)}
    ea.compare(models, images, None, threats, 12, surrogate=Linear(seed=2), out=tmp_path / "b")
    rows = table(opened(browser, tmp_path / "b"), "Before and after")
    assert [row[0] for row in rows] == ["no attack", "L-infinity 4/255"]


def test_a_plot_names_only_the_attackers_that_ran():
    figure = ea.compare(Linear(), random_images(), None, [ea.Linf()], 9).plot()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["by queries"]


def test_fooling_and_training_pages(browser, tmp_path):
    fooled = ea.fool(
        ea.load_model(Linear(), class_names=HOSTILE), SHAPE, budget=99, out=tmp_path / "a"
    )
    assert opened(browser, fooled.folder).locator(".card strong").all_text_contents() == HOSTILE
    method = ea.Training(epochs=2, steps=1, judging_steps=1, final_images=1)
    trained = ea.train(
        convolutional(), random_images(40), torch.arange(40) % 4, method, out=tmp_path / "b"
    )
    assert len(table(opened(browser, trained.folder), "Accuracy by epoch")) == 3


@pytest.mark.parametrize(
    "arguments",
    [
        (
            "linf",
            "demo:mnist",
            "demo:mnist",
            "--limit",
            5,
            "--eps",
            "40/255",
            "--target",
            3,
            "--std",
            0.9,
        ),
        ("apgd", "demo:mnist", "demo:mnist", "--limit", 4, "--restarts", 3, "--runs", 2),
        ("fool", "demo:mnist", "--paper", "--children", 9, "--classes", "1,2"),
        ("compare", "demo:mnist", "demo:mnist", "--limit", 3, "--threats", "linf", "--linf", 0.1),
    ],
)
def test_the_pages_command_repeats_the_run(browser, command, arguments):
    command(*arguments, "--budget", 40, "--out", "first")
    Path("first/report.html").unlink()
    assert command("report", "first")[0] == 0
    repeat = shlex.split(opened(browser, Path("first").absolute()).locator("pre").text_content())
    assert command(*repeat[1:], "--out", "second")[0] == 0
    first, second = (
        [path.read_text() for path in sorted(Path(run).rglob("results.csv"))]
        for run in ("first", "second")
    )
    assert first == second != []


def test_the_page_of_ten_thousand_images_is_small(tmp_path):
    ea.attack(Linear(), random_images(10_000), budget=3, out=tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 10**6


def test_a_folder_cannot_point_outside_itself(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "parts": ["../other"]}))
    with pytest.raises(ea.InputError, match="outside"):
        ea.write_report(tmp_path)


def test_results_show_themselves_in_a_notebook():
    model, images = {"<b>": Linear()}, random_images()
    results = [
        ea.attack(Linear(), images, budget=9),
        ea.fool(Linear(), SHAPE, budget=40),
        ea.compare(model | {"$\\frac{$": Linear()}, images, None, [ea.FGSM(), ea.Linf()], 9),
    ]
    for result in results:
        assert result.plot()._repr_png_().startswith(b"\x89PNG")
        assert "<th>seconds</th>" in result._repr_html_() and "<b>" not in result._repr_html_()
