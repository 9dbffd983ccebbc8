"""The page in a real Chromium, against the real command."""

import contextlib
import re
import signal

import psutil
import pytest

from caption_assets import CaptionProject
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.commands import gone, wait_for
from caption_assets_tests.support.pictures import encode, picture, write_photos
from caption_assets_tests.support.projects import project, table
from caption_assets_tests.support.review import MARKUP, serving
from caption_assets_tests.support.sources import write_files

pytestmark = pytest.mark.slow


@pytest.fixture
def expect(page):
    """Playwright's assertions. The test also fails if a script does, or opens a dialog."""
    from playwright.sync_api import expect

    faults = []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    expect.set_options(timeout=120_000)
    yield lambda selector, tab=page: expect(tab.locator(selector))
    assert not faults


@pytest.fixture
def url(port):
    return f"http://127.0.0.1:{port}/"


@pytest.fixture
def served(folder, cli, port):
    with serving(cli, port) as process:
        yield process


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def exported(cli, tmp_path):
    out = tmp_path / "out"
    cli("export", "--format", "sidecar", "--names", "original", "--out", out)
    return {file.stem: file.read_text().strip() for file in out.rglob("*.txt")}


def test_corrections_from_the_keyboard_outlive_a_kill_and_are_exported(
    served, page, expect, url, cli, tmp_path
):
    page.goto(url)
    expect("article").to_have_count(9)
    expect("article:nth-child(5) .name").to_have_text(f"wild/{MARKUP}")
    expect("article:nth-child(5) p").to_have_text("ohwx, <script>alert(1)</script> is here.")
    press(page, "Enter")
    expect("#caption").to_have_value("a cat on a mat.")
    expect("#tokens").to_have_text("10 of 24 tokens")
    press(page, "e", "Backspace")
    page.keyboard.type(", asleep.")
    press(page, "Enter")
    expect("#key").to_have_text("pets/dog.jpg")
    expect("#image .saved").to_have_text("Saved: the caption of pets/cat.jpg")
    press(page, "Escape", "1", "j", "x", "j", "x", "u")  # sooner than the replies come
    expect("#image .saved").to_have_text("Undone: excluded pets/none.jpg")
    press(page, "Escape")
    expect("article .edited").to_have_count(2)

    page.click("[data-bulk=replace]")
    page.fill("[name=old]", "man")
    page.fill("[name=new]", "child")
    expect("#examples ins").to_have_text(["child"])
    page.click("#apply")
    expect("#top .saved").to_have_text("Saved: changed 1 caption")
    assert not [m for m in psutil.Process(served.pid).memory_maps() if "libtorch" in m.path]
    served.kill()
    served.wait()

    captions = exported(cli, tmp_path)
    assert "dog_copy" not in captions
    assert [captions[name] for name in ("cat", "dog", "bus")] == [
        "ohwx, a cat on a mat, asleep.",
        "ohwx, a dog.",
        "ohwx, a bus and a child.",
    ]
    assert table(cli.project, "select count(*) from edits where exclude") == [(1,)]


@pytest.mark.acceptance
def test_each_filter_is_in_the_address_so_that_back_and_reload_work(served, page, expect, url):
    page.goto(url)
    for name, value, first, count in [
        ("show", "rejected", "torn", 1),
        ("show", "skipped", "tiny", 1),
        ("flag", "invented", "myth", 1),
        ("captioner", "b", "cat", 7),
        ("variant", "long", "cat", 9),
        ("sort", "worst", "bus", 9),
        ("sort", "disagreement", "myth", 9),
        ("label", "wild", "img", 5),
        ("words", "walks", "dog", 2),
        ("where", "width < 20", "tiny", 1),
        ("meaning", "red", "bus", 7),
    ]:
        expect("article").to_have_count(9)
        if (field := page.locator(f"#filter [name={name}]")).evaluate("e => e.matches('select')"):
            field.select_option(value)
        else:
            field.fill(value)
            field.press("Enter")
        assert f"{name}=" in page.url
        for _ in ("as chosen", "reloaded"):
            expect("article").to_have_count(count)
            expect("article:first-child .name").to_contain_text(first)
            expect(f"#filter [name={name}]").to_have_value(value)
            page.reload()
        expect("article").to_have_count(count)
        page.go_back()
        expect(f"#filter [name={name}]").to_have_value("")

    page.select_option("[name=show]", "duplicates")
    expect("#grid h3").to_have_text(["pets/dog.jpg and 1 copy"])
    page.click("article >> nth=1")
    expect("#copies button").to_have_count(2)
    page.reload()
    expect("#key").to_have_text("pets/dog_copy.jpg")
    press(page, "s")
    expect("article .score >> nth=0").to_have_text(re.compile(r"≈ (1\.000|0\.99\d)"))
    page.go_back()
    expect("#position").to_have_text("2 of 2")
    page.go_back()
    expect("#image").to_be_hidden()

    page.fill("[name=where]", "exists (from read_text('captions.toml'))")
    press(page, "Enter")
    expect("#where-error").to_contain_text("cannot read read_text()")
    expect("[data-bulk=exclude]").to_be_disabled()
    helpers = psutil.Process(served.pid).children()
    assert len(helpers) == 2
    served.kill()
    wait_for(lambda: all(gone(each.pid) for each in helpers))


@pytest.mark.acceptance
def test_an_image_shows_doubts_answers_and_what_the_rules_do(served, page, expect, url, ids):
    page.goto(f"{url}?image={ids['myth']}")
    expect("del mark.invented").to_have_text("unicorn")
    expect("#texts dd").to_have_text(["bird", "photo"])
    expect("#prefix").to_have_text("ohwx, ")
    assert page.locator("#large img").evaluate("e => e.decode().then(() => e.naturalWidth)") == 48
    page.fill("#caption", "A park. " + "It is very green. " * 5)
    expect("#tokens.error").to_have_text("33 of 24 tokens")
    expect("#reworded").to_contain_text("ohwx, A big park. It is")
    press(page, "Escape")
    expect("#image .saved").to_contain_text("Saved")
    press(page, "r")
    expect("#caption").to_have_value("there is a dog.")


@contextlib.contextmanager
def replies_held(page, call):
    """As a slow server would."""
    held = []
    page.route(
        f"**/api/{call}", lambda route: route.continue_() if held is None else held.append(route)
    )
    yield
    waiting, held = held, None
    for route in waiting:
        route.continue_()


@pytest.mark.acceptance
def test_keys_that_outrun_the_server_mean_what_they_would_have(served, page, expect, url, cli):
    page.goto(url)
    expect("article").to_have_count(9)
    with replies_held(page, "image"):
        press(page, "Enter", "e")
        page.keyboard.type(" Its fur is 1 fox's/red.")  # nearly every command
        press(page, "Enter", "Control+a")
        page.keyboard.type("Rexx")
        press(page, "Backspace", "Escape", "j", "x")
    expect("#image .saved").to_have_text("Saved: excluded pets/dog_copy.jpg")

    page.goto(f"{url}?words=myth")  # after the last image, there is no editor for them
    expect("article").to_have_count(1)
    with replies_held(page, "image"):
        press(page, "Enter", "e", "!", "Enter", "x", "u")
    expect("#image .saved").to_have_text("Saved: the caption of wild/myth.jpg")
    expect("#save").to_contain_text("This is the last")
    edits = cli.sql("select caption, exclude from edits join images using (image_id) order by key")
    assert [tuple(row.values()) for row in edits] == [
        ("a cat on a mat. Its fur is 1 fox's/red.", False),
        ("Rex", False),
        (None, True),
        ("there is a dog.!", False),
    ]


@pytest.mark.acceptance
def test_a_change_of_many_is_of_the_filter_that_was_just_typed(served, page, expect, url):
    page.goto(f"{url}?image={'0' * 32}")
    expect("#top .saved").to_contain_text("No image has the id")
    assert "image=" not in page.url
    with replies_held(page, "find"):
        page.fill("[name=where]", "label = 'pets'")
        page.click("[data-bulk=exclude]")
    expect("#apply").to_have_text("Exclude 4 images")


@pytest.mark.acceptance
def test_the_second_tab_is_told_and_loses_nothing(served, page, expect, url, ids):
    other = page.context.browser.new_page()
    for tab, text in ((page, "First."), (other, "Second.")):
        tab.goto(f"{url}?image={ids['cat']}")
        expect("#caption", tab).to_have_value("a cat on a mat.")
        tab.fill("#caption", text)
    press(page, "Escape")
    expect("#image .saved").to_contain_text("Saved")
    press(other, "Enter")
    expect("#unsaved blockquote", other).to_have_text("First.")
    expect("#image .saved", other).to_have_text("Not saved")
    expect("#caption", other).to_have_value("Second.")
    press(other, "Enter", "Enter", "Enter")  # in haste, which answers nothing
    other.fill("#caption", "a cat on a mat.")  # what is in the box counts, though it began so
    expect("#unsaved blockquote", other).to_have_text("First.")
    other.click("#retry")
    expect("#caption").to_have_value("a cat on a mat.")  # the first tab follows by itself
    press(page, "u")
    expect("#image .saved").to_contain_text("changed again since")


@pytest.mark.acceptance
def test_a_save_that_fails_says_so_and_can_be_tried_again(
    folder, cli, port, page, expect, url, ids
):
    with serving(cli, port):
        page.goto(f"{url}?image={ids['cat']}")
        expect("#caption").to_have_value("a cat on a mat.")
        press(page, "x")
        expect("#image .saved").to_contain_text("Saved")
    page.fill("#caption", "Mine.")
    press(page, "Enter")
    expect("#unsaved").to_contain_text("The server does not answer")
    expect("#key").to_have_text("pets/cat.jpg")
    with serving(cli, port) as process:
        with replies_held(page, "image"):  # the redraw after a save
            page.click("#retry")
            expect("#image .saved").to_contain_text("Saved: the caption")
            assert page.is_hidden("#unsaved")
        page.reload()
        expect("#state").to_contain_text("Excluded")
        press(page, "u", "u")  # the second is of the server that was killed
        expect("#image .saved").to_contain_text("Undone: excluded")
        press(page, "2")
        expect("#image .saved").to_contain_text("Saved: b's text")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert table(folder, "select caption, exclude from edits") == [("a cat.", False)]


@pytest.mark.acceptance
def test_excluding_and_redoing_many(served, page, expect, url, cli, tmp_path):
    page.goto(f"{url}?label=pets")
    expect("article").to_have_count(4)
    page.click("[data-bulk=exclude]")
    expect("#examples > div").to_have_count(4)
    page.click("text=Exclude 4 images")
    expect("article.excluded").to_have_count(4)
    press(page, "u")
    expect("article.excluded").to_have_count(0)

    page.select_option("[name=show]", "lacking")
    expect("article").to_have_count(1)
    page.click("[data-bulk=redo]")
    page.fill("[name=prompt]", "again " + "A second try."[::-1])
    page.click("text=Redo 1 image")
    expect("#activity").to_contain_text("is done")
    expect("#notice").to_contain_text("No image matches")
    assert exported(cli, tmp_path)["none"] == "ohwx, a second try."


@pytest.mark.acceptance
def test_it_follows_a_run_from_its_start_and_holds_none_up(
    cli, control, port, page, expect, url, tmp_path
):
    photos = write_photos(tmp_path / "in", "ant/1.jpg", "ant/2.jpg", "bee/1.jpg", "bee/2.jpg")
    project(cli.project, photos, top="shard_size = 2")  # and a refresh only every five minutes
    control.set(wait_after=2)  # either shard may be resized first
    with serving(cli, port):
        page.goto(url)
        expect("#notice").to_contain_text("There are no tables")
        run = cli.start("run")
        try:
            expect("#activity").to_have_text("A run is at work")
            expect("article p:not(.quiet)").to_have_count(2)
            expect("article p.quiet").to_have_text(["No caption"] * 2)
            press(page, "Enter")
            page.fill("#caption", "An ant.")
            press(page, "Escape", "Escape")
            expect("#top .saved").to_contain_text("Saved")
        finally:
            control.set()
            output = run.communicate()[0]
        assert run.returncode == 0, output
        assert "caption-assets review" in output
        assert "Waiting for another run" not in output
        expect("article p").to_contain_text(["An ant.", "a ant", "a bee", "a bee"])
        expect("#activity").to_be_hidden()
    assert exported(cli, tmp_path).keys() == {"1", "2"}
    assert table(cli.project, "select caption from edits") == [("An ant.",)]


@pytest.mark.acceptance
def test_the_grid_loads_as_it_scrolls_and_comes_back_to_its_place(
    cli, control, port, page, expect, url, tmp_path, monkeypatch
):
    photos = write_photos(tmp_path / "in", *(f"x/{n:03}.jpg" for n in range(200)))
    CaptionProject(cli.project).configure(photos, models=[f"python:{fakes.__name__}:Instant0"])
    inline.run(cli.project, monkeypatch)
    with serving(cli, port):
        page.goto(url)
        expect("article").to_have_count(60)
        for count in (120, 180, 200):
            page.evaluate("scrollTo(0, document.body.scrollHeight)")
            expect("article").to_have_count(count)
        page.click("text=x/180.jpg")
        expect("#position").to_have_text("181 of 200")
        page.reload()
        expect("#position").to_have_text("181 of 200")
        press(page, "k")  # into a page that is not loaded
        expect("#key").to_have_text("x/179.jpg")
        press(page, "Escape", "ArrowUp")
        expect("article[aria-current] .name").to_have_text(re.compile(r"x/17[3-5]"))
        page.click("#earlier")
        expect("article").to_have_count(140)


@pytest.mark.acceptance
def test_groups_of_copies_stay_whole_across_pages(
    cli, control, port, page, expect, url, tmp_path, monkeypatch
):
    files = {f"{n // 7}/{n % 7}.jpg": encode(picture(n // 7)) for n in range(70)}
    photos = write_files(tmp_path / "in", files)
    CaptionProject(cli.project).configure(photos, models=[f"python:{fakes.__name__}:Instant0"])
    inline.run(cli.project, monkeypatch)
    [(last,)] = table(cli.project, "select image_id from images where key = '9/0.jpg'")
    with serving(cli, port):
        page.goto(f"{url}?show=duplicates&at={last}")
        expect("#grid h3").to_have_text(
            ["Of one picture: at least 3 copies", "9/0.jpg and 6 copies"]
        )
        press(page, *"kkkk")
        expect("article[aria-current] .name").to_have_text("8/3.jpg")
        expect("#grid h3").to_have_text([f"{n}/0.jpg and 6 copies" for n in range(10)])
        expect("article .name").to_have_text(list(files))
