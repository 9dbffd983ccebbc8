import csv
import re

import pytest

from caption_assets.api import report
from caption_assets_tests.support import inline
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import scripted
from caption_assets_tests.support.sources import write_files

MARKUP = "</script><img src=x onerror=\"document.title='run'\"> & <b>bold</b>"
ODD_KEY = '=<i>"x".jpg'
ROWS = {
    "0.jpg": ("A dog.", MARKUP),
    "1.jpg": ("A wrong cat.", "A cat."),
    ODD_KEY: ("A bird.", "A bird."),
}


@pytest.fixture
def written(cli, judged, tmp_path):
    write_files(tmp_path / "in", {"<u>broken.jpg": b"junk"})
    judged(ROWS)
    cli("report", "--out", tmp_path / "report.html")
    return tmp_path / "report.html"


def keys(file):
    return set(re.findall('data-key="(.*?)"', file.read_text()))


def coverage(file):
    return " ".join(re.search('id="coverage">(.*?)</p>', file.read_text(), re.S)[1].split())


def drafts_shown(page):
    cards = page.eval_on_selector_all(
        "article",
        """cards => cards.map(card => [card.dataset.key,
            card.querySelector("textarea").value, card.querySelector("input").checked])""",
    )
    return {key: (text, excluded) for key, text, excluded in cards if text or excluded}


def drafts_downloaded(page, file):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(file)
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return {r["key"]: (r["caption"], r["exclude"] == "true") for r in csv.DictReader(stream)}


@pytest.mark.slow
def test_drafts_stay_with_their_image(cli, written, page, tmp_path):
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(written.as_uri())
    page.fill("#search", "dog")
    page.get_by_label("Correction").fill("A pug.")
    page.fill("#search", "wrong")
    page.get_by_label("Exclude").check()
    page.fill("#search", "dog")
    drafts = {"0.jpg": ("A pug.", False), "1.jpg": ("", True)}

    page.goto((write_files(tmp_path, {"other.html": "Elsewhere"}) / "other.html").as_uri())
    for come_back in (page.go_back, page.reload):
        come_back()
        page.fill("#search", "")
        assert drafts_shown(page) == drafts
        page.select_option("#kind", "apart")
    file = tmp_path / "c.csv"
    assert drafts_downloaded(page, file) == drafts

    # A new report has neither image. What was typed after the download is still offered.
    page.locator("[data-key='0.jpg'] textarea").fill("A fat pug.")
    cli("edit", file)
    cli("report", "--out", written)
    page.reload()
    assert drafts_shown(page) == {}
    assert page.inner_text("#elsewhere").endswith(": 0.jpg")
    assert drafts_downloaded(page, file) == {"0.jpg": ("A fat pug.", False)}
    page.reload()
    assert page.is_disabled("#download")


@pytest.mark.slow
def test_drafts_download_where_the_browser_refuses_storage(written, page, tmp_path):
    page.add_init_script("Object.defineProperty(window, 'localStorage', {get() { throw Error() }})")
    page.goto(written.as_uri())
    page.locator("[data-key='0.jpg'] textarea").fill("A pug.")
    assert drafts_downloaded(page, tmp_path / "c.csv") == {"0.jpg": ("A pug.", False)}


@pytest.mark.slow
def test_it_is_read_filtered_and_corrected_in_a_browser(cli, written, page, tmp_path):
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda r: r.url.startswith(("data:", "file:", "blob:")) or trouble.append(r))
    page.goto(written.as_uri())

    def shown():
        return page.eval_on_selector_all("article", "cards => cards.map(card => card.dataset.key)")

    assert page.get_by_text(MARKUP, exact=True).count() == 1
    assert page.get_by_text("<u>broken.jpg").count() == 1
    assert page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)") == [48] * 3
    page.select_option("#kind", "apart")
    assert shown() == ["1.jpg", "0.jpg"]
    page.select_option("#flag", "mismatch")
    assert shown() == ["1.jpg"]
    page.get_by_label("Exclude").check()
    page.select_option("#flag", "")
    page.select_option("#kind", "")
    page.fill("#search", "BIRD")
    assert shown() == [ODD_KEY]
    page.get_by_label("Correction").fill(typed := '=1+1, "é"\nand more')
    with page.expect_download() as download:
        page.get_by_text("Download 2 corrections").click()
    download.value.save_as(file := tmp_path / "corrections.csv")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert (trouble, page.title()) == ([], "Captions of s")

    with file.open(encoding="utf-8-sig", newline="") as stream:
        assert not any(cell.startswith("=") for row in csv.reader(stream) for cell in row)
    cli("edit", file)
    final = cli.pairs("select key, caption from final_captions")
    assert final == {"0.jpg": MARKUP, ODD_KEY: typed}


def test_cards_stop_at_their_budget(cli, written, monkeypatch):
    assert written.read_text().count("<article") == 3
    monkeypatch.setattr(report, "_CARD_BYTES", 5000)
    cli("report", "--out", written)
    assert written.read_text().count("<article") == 1
    assert "shows 1 of the 4 images. Left out: 2 that do not fit, 1 rejected." in coverage(written)


def test_100_images_are_all_shown_and_more_fill_the_page(cli, control, tmp_path, monkeypatch):
    rows = {f"{n}.jpg": (f"A dog {n}.", f"A cat {n}.") for n in range(100)}
    config = scripted(cli.project, tmp_path / "in", rows) / "captions.toml"
    config.write_text(config.read_text().replace("shard_size = 3", ""))
    inline.use(monkeypatch)
    assert not inline.run(cli.project, monkeypatch)
    cli("report", "--out", file := tmp_path / "r.html")
    assert (len(keys(file)), coverage(file)) == (100, "This page shows every image.")
    monkeypatch.setattr(report, "_EACH", 30)
    cli("report", "--out", file)
    assert len(keys(file)) == 90
    assert "shows 90 of the 100 images. Left out: 10 that do not fit." in coverage(file)


def test_edited_images_are_counted_and_one_taken_back_returns(cli, written, tmp_path):
    def edit(*rows):
        write_files(tmp_path, {"e.csv": "\n".join(["key,caption,exclude", *rows])})
        cli("edit", tmp_path / "e.csv")
        cli("report", "--out", written)

    edit("0.jpg,Mine.,", "1.jpg,,true")
    assert "1 of the 4 images. Left out: 1 already corrected, 1 excluded, 1 rejected." in coverage(
        written
    )
    edit("0.jpg,,")
    assert len(keys(written)) == 2 and "0.jpg" in keys(written)


def test_images_with_no_caption_are_shown_unless_they_are_excluded(cli, tmp_path):
    cli("prepare", write_photos(tmp_path / "in", "a.jpg", "b.jpg"))
    cli("edit", write_files(tmp_path, {"e.csv": "key,exclude\nb.jpg,true"}) / "e.csv")
    cli("report", "--out", file := tmp_path / "r.html")
    assert keys(file) == {"a.jpg"}
    assert coverage(file) == "This page shows 1 of the 2 images. Left out: 1 excluded."
    assert "<b>1</b>without one" in file.read_text()
    assert "no captions yet" in file.read_text()


def test_a_cleaned_caption_has_its_whole_reply_beside_it(cli, judged, tmp_path):
    judged({"0.jpg": ("<think>Hm.</think>A dog.", "A cat.")})
    cli("report", "--out", file := tmp_path / "r.html")
    assert re.findall('The whole reply.*?text">(.*?)<', file.read_text()) == [
        "&lt;think&gt;Hm.&lt;/think&gt;A dog."
    ]
