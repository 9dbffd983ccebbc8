"""From stored claims to flags, pruned final captions, exports and the report."""

import json
import random
import re
import shutil

import pyarrow.parquet as pq
import pytest

from caption_assets.api.marks import mark
from caption_assets.api.redo import add_redo
from caption_assets.claims import Claim
from caption_assets.claims.find import find_claims
from caption_assets.claims.prune import prune
from caption_assets.config.schema import Flags
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.verdicts import _rest
from caption_assets.steps.workspace import Workspace
from caption_assets.tables.build import build_tables
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.projects import scripted, table
from caption_assets_tests.support.sources import write_files

DOG, UNICORN, GHOST = "There is a dog.", "There is a unicorn.", "There is a ghost."
VERIFIER = f'verify_with = "{fakes.DOUBTER}"'
# What `a`, which is verified, and `b` say. With no scores, `a` goes first.
ROWS = {
    "true.jpg": (DOG, "Hm."),
    "mixed.jpg": (f"The image shows a dog. {UNICORN}", ""),
    "doubt.jpg": (f"{GHOST} {DOG}", "Hm."),
    "false.jpg": (UNICORN, "Hm."),
    "lost.jpg": (UNICORN, ""),
    "blank.jpg": ("", "Hm."),
}


@pytest.fixture
def verified(cli, control, tmp_path, monkeypatch):
    """Runs a project of one shard, in which `a` has this mode of `verify`."""

    def run(rows, mode, more="", keys="", shard_size=50):
        scripted(cli.project, tmp_path / "in", rows, more)
        cli.edit("shard_size = 3", f"shard_size = {shard_size}")
        cli.edit('name = "a"\n', f'name = "a"\nverify = "{mode}"\n{VERIFIER}\n{keys}\n')
        cli.edit("enabled = true", "enabled = false")
        return inline.run(cli.project, monkeypatch)

    return run


def rebuild(cli):
    build_tables(Workspace(Project.open(cli.project)), Progress())


def finals(cli):
    rows = cli.sql("select key, caption, flags from final_captions")
    return {row["key"]: (row["caption"], *row["flags"]) for row in rows}


def flags_of_a(cli):
    return dict(table(cli.project, "select key, flags from captions where captioner = 'a'"))


def exported(cli, folder, *options):
    shutil.rmtree(folder, ignore_errors=True)
    ran = cli("export", "--format", "jsonl", "--no-images", "--out", folder, *options)
    rows = map(json.loads, (folder / "captions.jsonl").read_text().splitlines())
    return {row["key"]: (row["caption"], *row["flags"]) for row in rows}, ran.out


def reasons(text):
    return {flag: int(count) for count, flag in re.findall(r"(?m)^ +(\d+) (\w+): ", text)}


def rates(cli):
    return table(cli.project, "select invented_rate, flagged_rate, pruned_share from quality")


def test_flagging_then_pruning_then_other_thresholds_ask_no_model(cli, verified, control, tmp_path):
    assert verified(ROWS, "flag") == []
    assert control.take("questions") and control.take("loads")
    claims = "select c.* exclude (image_id) from claims c join images using (image_id)"
    assert table(cli.project, f"{claims} where key = 'doubt.jpg' order by claim_start") == [
        ("a", GHOST, "ghost", 0.5, 11, 16, 0, 17),
        ("a", DOG, "dog", 1.0, 29, 32, 18, 33),
    ]
    invented = {key for key, flags in flags_of_a(cli).items() if "invented" in flags}
    assert invented == {"mixed.jpg", "false.jpg", "lost.jpg"}
    others = {"true.jpg": (DOG,), "false.jpg": ("Hm.",), "blank.jpg": ("Hm.",)}
    thresholds(cli, invented_below=0.4, prune_below=0.7)
    assert finals(cli) == others | {"doubt.jpg": (f"{GHOST} {DOG}",)}
    assert rates(cli) == [(3 / 6, 4 / 6, 0), (None, 2 / 6, 0)]
    _, said = exported(cli, tmp_path / "out")
    assert reasons(said) == {"invented": 2, "empty": 2} and "invented_below = 0.4" in said

    cli.edit('verify = "flag"', 'verify = "prune"')
    assert finals(cli) == others | {"doubt.jpg": (DOG,), "mixed.jpg": ("A dog.",)}
    mixed = "from captions join final_captions using (key) where captioner = 'a' and key ^@ 'mi'"
    whole = ROWS["mixed.jpg"][0]
    assert table(cli.project, f"select captions.caption, raw_caption, pruned {mixed}") == [
        (whole, whole, "The image shows a dog.")
    ]
    assert flags_of_a(cli)["mixed.jpg"] == ["invented"]
    assert rates(cli)[0] == (3 / 6, 3 / 6, 16 / 29)  # one is empty, and two are pruned away
    graph = Graph(workspace := Workspace(Project.open(cli.project)))
    [check] = [each for each in graph.merge.checks() if each.name == "flagged_rate"]
    assert "50% of the captions of a" in check.run(workspace.shards()[0])[1]
    merged = pq.read_table(cli.project / "store/merged")
    assert merged.column_names[-1] == "pruned" and merged["pruned"].null_count == 8

    # What is left of a caption keeps the flag.
    thresholds(cli, invented_below=0.6, prune_below=0.2)
    assert finals(cli) == others | {"doubt.jpg": ("Hm.",), "mixed.jpg": ("A dog.",)}
    assert control.read("questions") == control.read("loads") == []

    cli.edit('verify = "prune"', 'verify = "off"')
    assert finals(cli)["lost.jpg"] == (UNICORN,)
    assert table(cli.project, "from claims") == []


def thresholds(cli, **values):
    config = cli.project / "captions.toml"
    lines = "".join(f"{key} = {value}\n" for key, value in values.items())
    config.write_text(config.read_text().partition("\n[flags]\n")[0] + f"\n[flags]\n{lines}")


def test_a_caption_of_which_nothing_is_left_is_exported_only_if_asked(cli, verified, tmp_path):
    rows = ROWS | {"faint.jpg": (GHOST, "")}
    more = '[flags]\nprune_below = 0.7\ninvented_below = 0.4\n[variants.main]\nflags = ["refusal"]'
    assert verified(rows, "prune", more) == []
    found, said = exported(cli, out := tmp_path / "out", "--captioner", "a")
    assert found == {"true.jpg": (DOG,), "doubt.jpg": (DOG,), "mixed.jpg": ("A dog.",)}
    assert reasons(said) == {"pruned_away": 3, "empty": 1} and "prune_below = 0.7" in said
    assert 'verify: "prune"' in (out / "README.md").read_text()
    assert exported(cli, out, "--keep-flagged")[0] == found | {
        "false.jpg": ("Hm.",),
        "blank.jpg": ("Hm.",),
        "lost.jpg": (UNICORN, "invented", "pruned_away"),
        "faint.jpg": (GHOST, "pruned_away"),
    }
    (fix := tmp_path / "fix.csv").write_text(f"key,caption\nlost.jpg,{UNICORN}")
    cli("edit", fix)
    assert finals(cli)["lost.jpg"] == (UNICORN,)

    cli.edit('verify = "prune"', 'verify = "flag"')  # the variant's list lacks `invented`
    assert finals(cli)["mixed.jpg"] == (f"A dog. {UNICORN}", "invented")

    cli.edit('verify = "flag"', 'verify = "prune"\noutput = false')
    assert exported(cli, out, "--captioner", "a")[0] == found
    assert flags_of_a(cli)["false.jpg"] == ["invented"]


def test_an_unverified_caption_never_passes(cli, verified, control, tmp_path, monkeypatch):
    more = "[compute]\nmax_attempts = 1\nretry_seconds = 0\n[variants.main]\nflags = []"
    rows = {"dog.jpg": (DOG, ""), "cat.jpg": ("There is a cat.", ""), "blank.jpg": ("", "")}
    assert verified(rows, "off", more) == []
    cli.edit('verify = "off"', 'verify = "flag"')
    assert finals(cli) == {}
    control.set(mumble="cat")
    assert inline.run(cli.project, monkeypatch)
    assert flags_of_a(cli) == {"dog.jpg": [], "cat.jpg": ["unverified"], "blank.jpg": ["empty"]}
    found, said = exported(cli, tmp_path / "out")
    assert found == {"dog.jpg": (DOG,)} and "1 unverified: `verify` is on" in said
    kept, _ = exported(cli, tmp_path / "out", "--keep-flagged")
    assert kept["cat.jpg"] == ("There is a cat.", "unverified")
    control.set()
    assert inline.run(cli.project, monkeypatch) == []
    assert finals(cli).keys() == {"dog.jpg", "cat.jpg"}

    # Verdicts on another text or picture are none.
    [file] = (cli.project / "store/claims").glob("*/*.parquet")
    stored, footer = pq.read_table(file), pq.read_metadata(file).metadata
    for column in ("prompt", "content_hash"):
        place = stored.column_names.index(column)
        with pq.ParquetWriter(file, stored.schema) as writer:
            writer.write_table(stored.set_column(place, column, [["other"] * len(stored)]))
            writer.add_key_value_metadata({"caption_assets": footer[b"caption_assets"]})
        shutil.rmtree(cli.project / "store/merged")
        rebuild(cli)
        assert (finals(cli), table(cli.project, "from claims")) == ({}, [])

    file.write_bytes(b"junk")
    assert inline.run(cli.project, monkeypatch) == []
    assert finals(cli).keys() == {"dog.jpg", "cat.jpg"}


class CutOff(fakes.Script):
    """Counts a token for each word, and is cut off unless it ends with a full stop."""

    def answer(self, request):
        text = self.reply(request)
        reason = "stop" if text.endswith(".") else "length"
        return fakes.Result(request.id, text, reason, 10, len(text.split()))


def test_pruning_mends_only_the_flags_whose_cause_it_drops(cli, verified, monkeypatch):
    long = "There is a {} that is not at all as small as it once was, if it ever was so very small."
    cases = {  # the caption, its flag, and whether that is left
        "cut": (f"{DOG} There is a unicorn that", "truncated", False),
        "still cut": (f"{UNICORN} {DOG} There is a cat that", "truncated", True),
        "loop": (f"{DOG} {UNICORN} {UNICORN} {UNICORN} {UNICORN}", "repetition", False),
        "still loop": (f"{UNICORN} {DOG} {DOG} {DOG} {DOG}", "repetition", True),
        "long": (f"{DOG} {long.format('unicorn')}", "too_long", False),
        "still long": (f"{UNICORN} {long.format('dog')}", "too_long", True),
    }
    monkeypatch.setattr(fakes, "SCRIPT", f"python:{__name__}:CutOff")
    rows = {f"{key}.jpg": (text, "") for key, (text, _, _) in cases.items()}
    assert verified(rows, "prune", "[flags]\ntoken_window = 21") == []
    sql = "select key, (flags, pruned_flags) from captions where captioner = 'a'"
    assert dict(table(cli.project, sql)) == {
        f"{key}.jpg": ([flag, "invented"], [flag] * left) for key, (_, flag, left) in cases.items()
    }
    mended = ["cut.jpg", "loop.jpg", "long.jpg", "still cut.jpg"]  # the last by trimming
    assert finals(cli) == dict.fromkeys(mended, (DOG,))


def test_the_sources_text_is_flagged_or_pruned(cli, verified):
    texts = {"true": DOG, "mixed": f"Caf\u00e9 \U0001f984 time. {UNICORN}", "false": UNICORN}
    rows = {f"{key}.jpg": ("", "", text) for key, text in texts.items()} | {"none.jpg": ("", "")}
    more = f'[final]\nuse_source_text = true\n[source_text]\nverify = "flag"\n{VERIFIER}'
    assert verified(rows, "off", more) == []
    assert finals(cli) == {"true.jpg": (DOG,)}
    flagged = "select key, source_flags from images where len(source_flags) > 0 order by key"
    assert table(cli.project, flagged) == [("false.jpg", ["invented"]), ("mixed.jpg", ["invented"])]
    doubted = "select captioner, sentence, source_text[claim_start + 1:claim_end] from claims "
    doubted += "join images using (image_id) where support < 0.1"
    assert table(cli.project, doubted) == [("source_text", UNICORN, "unicorn")] * 2
    cli.edit('verify = "flag"', 'verify = "prune"')
    assert finals(cli) == {"true.jpg": (DOG,), "mixed.jpg": ("Caf\u00e9 \U0001f984 time.",)}

    shutil.rmtree(cli.project / "store/claims")
    rebuild(cli)
    assert finals(cli) == {}
    assert [flags for _, flags in table(cli.project, flagged)] == [["unverified"]] * 3
    cli.edit("[final]", '[filter]\nwhere = "len(source_flags) = 0"\n[final]')
    assert '"source_flags" not found' in cli("run", code=2).err


def test_a_verified_redo_changes_no_other_shard(cli, verified, monkeypatch, tmp_path):
    write_files(tmp_path / "in", {"2.jpg": b"junk"})  # a shard with no caption at all
    assert verified({"0.jpg": (DOG, ""), "1.jpg": (UNICORN, "")}, "prune", shard_size=1) == []
    before = cli.stamps("merged/*")
    given = {"captioner": "a", "prompt": f"again {f'{DOG} {UNICORN}'[::-1]}"}
    add_redo(Project.open(cli.project), "chosen_from is null", given, print)
    assert inline.run(cli.project, monkeypatch) == []
    assert finals(cli) == {"0.jpg": (DOG,), "1.jpg": (DOG,)}
    assert len(before.items() & cli.stamps("merged/*").items()) == 2


def test_marks_join_up_to_the_text_and_strike_what_pruning_drops():
    rng, limits = random.Random(0), Flags(invented_below=0.4, prune_below=0.7)
    sentences = [DOG, UNICORN, GHOST, "A cat lies on a <b>rug</b>.", "It is nice.", "\n\n"]
    for _ in range(60):
        text = " ".join(rng.choices(sentences, k=rng.randint(1, 6))).strip()
        support = {each.claim: rng.choice([None, 0.1, 0.5, 0.9]) for each in find_claims(text)}
        claims = [each._replace(support=support[each.claim]) for each in find_claims(text)]
        pieces = mark(text, claims, left := prune(text, claims, 0.7), limits)
        assert "".join(piece.text for piece in pieces) == text
        kept = "".join(piece.text for piece in pieces if not piece.dropped)
        assert kept.lower().split() == left.lower().split()
        doubts = {each for piece in pieces for each in piece.doubts}
        assert doubts == {each for each in claims if each.support in (0.1, 0.5)}
        assert not any(piece.dropped for piece in mark(text, claims, None, limits))


@pytest.mark.parametrize(
    ("text", "pruned", "struck"),
    [
        ("A dog. An ogre. It is big. Also, a cat.", "A dog. A cat.", "An ogre. It is big. Also,"),
        ("1. A dog.\n2. An ogre.\n3. A cat.", "1. A dog.\n2. A cat.", "2. An ogre."),
        ("An ogre.,a cat", "a cat", "An ogre.,"),
    ],
)
def test_what_goes_with_a_doubted_sentence_is_struck_too(text, pruned, struck):
    start = text.index("An ogre.")
    ogre = Claim("ogre", start + 3, start + 7, start, start + 8, 0.0)
    pieces = mark(text, [ogre], pruned, Flags())
    assert "".join(p.text if p.dropped else " " for p in pieces).split() == struck.split()


def test_only_what_is_cut_from_a_sentence_is_struck():
    text = "It has a red bus, an ogre and a cat."
    claims = [c._replace(support=float(c.claim in ("bus", "cat"))) for c in find_claims(text)]
    pruned = prune(text, claims, 0.5)
    assert pruned == "It has a bus and a cat."
    pieces = mark(text, claims, pruned, Flags())
    assert "".join(p.text for p in pieces if p.dropped).split() == ["red", ",", "an", "ogre"]


@pytest.mark.parametrize(
    ("last", "finish_reason"),
    [("It has a bed, an ogre and a cat on", "length"), ("It has a bed and an ogre on", "stop")],
)
def test_a_reply_that_was_cut_off_stays_so_unless_it_loses_its_end(last, finish_reason):
    text = f"{DOG} {last}"
    claims = [c._replace(support=float(c.claim != "ogre")) for c in find_claims(text)]
    rest = _rest({"caption": text, "output_tokens": 9, "finish_reason": "length"}, claims, 0.5)
    assert "bed" in rest["caption"] and "ogre" not in rest["caption"]
    assert rest["finish_reason"] == finish_reason


def test_claims_that_share_words_are_one_mark():
    claims = [Claim("red bus", 2, 9, 0, 10, 0.2), Claim("bus", 6, 9, 0, 10, 0.5)]
    _, bus, _ = mark("A red bus.", claims, None, Flags(invented_below=0.4, prune_below=0.7))
    assert (bus.text, bus.doubts, bus.invented) == ("red bus", tuple(claims), True)


@pytest.mark.slow
def test_the_report_marks_doubts_and_is_still_searched(cli, verified, page, tmp_path):
    markup = "<img src=x onerror=\"document.title='run'\"> \U0001f415 is a dog."
    rows = ROWS | {"odd.jpg": (f"{markup} {UNICORN}", "Hm.", f"{DOG} {GHOST}")}
    more = "[flags]\ninvented_below = 0.4\nprune_below = 0.7\n"
    assert verified(rows, "prune", f'{more}[source_text]\nverify = "flag"\n{VERIFIER}') == []
    cli("report", "--out", file := tmp_path / "report.html")
    page.goto(file.as_uri())
    card = page.locator("[data-key='odd.jpg']")
    assert card.locator("p.searched").all_text_contents() == list(rows["odd.jpg"])
    assert card.locator("del").all_text_contents() == [UNICORN]
    marks = "all => all.map(mark => [mark.textContent, mark.className, mark.dataset.support])"
    assert card.locator("mark").evaluate_all(marks) == [
        ["unicorn", "invented", "0.00"],
        ["ghost", "doubted", "0.50"],
    ]
    assert page.title() == "Captions of s"
    assert "57.1%" in page.locator(".bars", has_text="invented").inner_text()
    page.select_option("#flag", "invented")
    assert page.inner_text("#shown") == "4 of 7"
    page.fill("#search", "ghost.")
    assert page.inner_text("#shown") == "1 of 7"
