"""`final_variants` and the tables of answers, in a project with several tasks."""

import json
import shutil

import pytest

from caption_assets import CaptionProject
from caption_assets.api.progress import TerminalProgress
from caption_assets.api.run import summarize
from caption_assets.defs.execute import execute
from caption_assets.errors import UsageError
from caption_assets.pipeline.graph import Graph
from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.workspace import Workspace
from caption_assets.tables import build
from caption_assets.tables.final import create_final
from caption_assets.tables.query import connect
from caption_assets.tables.write import TableWriter
from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import write_photos
from caption_assets_tests.support.projects import script_captioner, table
from caption_assets_tests.support.sources import write_files

CAT = {"kind": "cat", 'the "tags"': ["a", "b"], "box": {"x": 0.5}}
# What a, b, long and facts say. A scorer prefers the longer text, unless that says "wrong".
SAID = {
    "0.jpg": ("The image shows a dog.", "Dog.", "A dog. It ru", CAT),
    "1.jpg": ("A wrong bee.", "", "A bee that", CAT),
    "2.jpg": ("Paris at night.", "", "A wrong town.", CAT),
    "3.jpg": ("A hen. It pecks at the grain in a yard.", "", "A hen.", {"kind": "hen"}),
}
SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["cat", "hen"]},
        'the "tags"': {"type": "array", "items": {"type": "string"}},
        "box": {"type": "object", "properties": {"x": {"type": "number"}}},
    },
}


@pytest.fixture(scope="module")
def captioned(tmp_path_factory):
    """Its `long` is cut off at every image."""
    home, names = tmp_path_factory.mktemp("variants"), ("a", "b", "long", "facts")
    rows = [
        {"file_name": key, "text": "Alt text."}
        | {n: t[::-1] for n, t in zip(names, [*texts, json.dumps(facts)], strict=True)}
        for key, (*texts, facts) in SAID.items()
    ]
    write_photos(home / "in", *SAID)
    config = f'[[sources]]\nname = "s"\npath = "{home}/in"\n[flags]\nduplicate_images = 3\n'
    config += f'[score]\nenabled = true\nmodel = "{fakes.JUDGE}"\n'
    config += script_captioner("a") + script_captioner("b")
    config += script_captioner("long", 'variant = "long"')
    config += script_captioner("facts", 'schema = "facts.json"') + "# more\n"
    files = {
        "in/metadata.jsonl": "\n".join(map(json.dumps, rows)),
        "project/captions.toml": config,
        "project/facts.json": json.dumps(SCHEMA),
        "control/rules.json": '{"truncate": "long "}',
    }
    write_files(home, files)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(fakes.VARIABLE, str(home / "control"))
        assert inline.run(home / "project", patch) == []
    return home / "project"


@pytest.fixture
def project(captioned, cli, control):
    shutil.copytree(captioned, cli.project)
    return CaptionProject(cli.project)


def finals(project, variant="main"):
    rows = project.sql("select key, caption from final_variants where variant = ?", [variant])
    return dict(row.values() for row in rows.to_pylist())


def exported(folder, variants, **options):
    with connect(project := Project.open(folder)) as database:
        create_final(database, project, variants, **options)
        rows = database.sql("select variant || ' ' || key, caption from final").fetchall()
        why = "select variant || ' ' || key || ' ' || captioner, flags from disqualified"
        return dict(rows), dict(database.sql(f"{why} join images using (image_id)").fetchall())


def test_only_the_captioners_of_one_variant_compete(captioned):
    rows = table(captioned, "select variant, key, chosen_from, caption, flags from final_variants")
    assert rows == [
        ("main", "0.jpg", "a", "A dog.", []),
        ("main", "2.jpg", "a", "Paris at night.", []),
        ("main", "3.jpg", "a", SAID["3.jpg"][0], []),
        ("long", "0.jpg", "long", "A dog.", []),
        ("long", "3.jpg", "long", "A hen.", []),
    ]
    main = "select * exclude (variant) from final_variants where variant = 'main'"
    assert table(captioned, "from final_captions") == table(captioned, main)
    assert table(captioned, "select captioner, against from win_rates") == [("a", "b"), ("b", "a")]


def test_the_summaries_say_what_each_variant_lacks_and_not_what_it_mends(captioned):
    long = "select flagged_rate, truncated_rate from quality where captioner = 'long'"
    assert table(captioned, long) == [(0.25, 1)]
    graph = Graph(workspace := Workspace(Project.open(captioned)))
    [check] = [each for each in graph.merge.checks() if each.name == "flagged_rate"]
    assert check.run(workspace.shards()[0]) == (False, "75% of the captions of b are flagged")
    with TerminalProgress(True) as progress:
        advice = summarize(workspace.project, progress, captions=True).advice
    start = advice.index("2 of the 4 have one in the variant long")
    assert advice[start + 1] == "  2 with only flagged captions"


def test_answers_are_typed_columns_and_may_recur(captioned):
    assert [row[:2] for row in table(captioned, "describe answers_facts")] == [
        *(("image_id", "VARCHAR"), ("key", "VARCHAR"), ("kind", "VARCHAR")),
        *(('the "tags"', "VARCHAR[]"), ("box", "STRUCT(x DOUBLE)")),
    ]
    assert table(captioned, "select * exclude (image_id) from answers_facts order by key")[2:] == [
        ("2.jpg", "cat", ["a", "b"], {"x": 0.5}),
        ("3.jpg", "hen", None, None),
    ]
    assert table(captioned, "select duplicate_rate from quality")[-1] == (0,)


def test_a_query_sees_a_changed_rule_and_no_model_is_called(project, cli, control):
    rules = '[variants.main]\nprefix = "ohwx, "\nmax_tokens = 12\nreplace = {dog = "sks dog"}\n'
    cli.edit("# more", f"{rules}[variants.long]\nflags = []\n[final]\nuse_source_text = true")
    assert cli.pairs("select key, caption from final_captions") == {
        "0.jpg": "ohwx, a sks dog.",
        "1.jpg": "ohwx, Alt text.",
        "2.jpg": "ohwx, Paris at night.",
        "3.jpg": "ohwx, a hen.",
    }
    kept = "select key, flags from final_variants where variant = 'long' and len(flags) > 0"
    assert cli.pairs(kept) == {"1.jpg": ["truncated"], "2.jpg": ["mismatch"]}

    project.edit([{"key": "0.jpg", "caption": "ohwx, A sks dog. A dog. It runs."}])
    assert finals(project)["0.jpg"] == "ohwx, A sks dog. A sks dog."
    cli.edit('"ohwx, "\nmax_tokens = 12', '"By me. "')
    assert finals(project)["3.jpg"] == f"By me. {SAID['3.jpg'][0]}"
    assert not control.read("loads")


def test_an_edit_is_of_one_variant_and_an_exclusion_of_all(project, tmp_path):
    (file := tmp_path / "fix.csv").write_text(
        "key,variant,caption,exclude\n"
        "1.jpg,,A bee.,\n1.jpg,long,A bee in full.,\n3.jpg,main,,\n3.jpg,long,A fowl.,x\n"
    )
    result = project.edit(file)
    assert (result.corrected, result.excluded) == (2, 2)
    assert finals(project) == {"0.jpg": "A dog.", "1.jpg": "A bee.", "2.jpg": "Paris at night."}
    assert finals(project, "long") == {"0.jpg": "A dog.", "1.jpg": "A bee in full."}
    assert project.edit(file).unchanged == 4

    project.edit([{"key": "3.jpg", "exclude": False}, {"key": "1.jpg", "caption": None}])
    assert "1.jpg" not in finals(project)
    assert list(finals(project, "long").values()) == ["A dog.", "A bee in full.", "A fowl."]
    for rows, message in [
        ([{"variant": "short", "caption": "A."}], "variant is 'short'; write one of main, long"),
        ([{"variant": "long", "exclude": True}, {"exclude": False}], "row 2: an earlier row says"),
    ]:
        with pytest.raises(UsageError, match=message):
            project.edit([{"key": "0.jpg", **row} for row in rows])


def test_an_imported_prefix_and_suffix_go_when_the_rules_change(project, cli):
    cli.edit("# more", '[variants.long]\nprefix = "ohwx, "\nsuffix = " HDR"')
    project.edit([{"key": "0.jpg", "variant": "Long", "caption": "ohwx, my dog. HDR"}])
    assert finals(project, "long")["0.jpg"] == "ohwx, my dog. HDR"
    cli.edit('"ohwx, "\nsuffix = " HDR"', '"sks, "')
    assert finals(project, "long")["0.jpg"] == "sks, my dog."


def test_an_exported_csv_corrects_the_variant_that_it_holds(project, tmp_path, capfd):
    project.export(tmp_path / "out", format="csv", variant=["long", "main"], images=False)
    file, before = tmp_path / "out/captions.csv", finals(project)
    file.write_bytes(file.read_bytes().replace(b"A hen.", b"A fowl."))
    project.edit(file)
    assert (finals(project), finals(project, "long")["3.jpg"]) == (before, "A fowl.")
    assert "caption_main, caption_long are not imported" in capfd.readouterr().err


def test_a_card_lists_no_rule_that_was_not_applied(project, cli, tmp_path):
    cli.edit("# more", '[variants.main]\nprefix = "ohwx, "')
    project.export(tmp_path / "out", format="jsonl", captioner="facts", images=False)
    assert not [file for file in (tmp_path / "out").iterdir() if "ohwx" in file.read_text()]


@pytest.mark.acceptance
def test_a_field_that_datasets_takes_for_a_path_is_named(project, tmp_path, monkeypatch):
    schema = {"properties": SCHEMA["properties"] | {"best_file_name": {"type": "string"}}}
    (project.folder / "facts.json").write_text(json.dumps(schema))
    assert inline.run(project.folder, monkeypatch) == []
    notes = project.export(tmp_path / "out", format="imagefolder").notes
    assert "takes the field best_file_name for a picture's path" in "".join(notes)


@pytest.mark.acceptance
def test_no_correction_goes_unseen_into_a_variant_that_nothing_writes(project, cli, capfd):
    project.edit([{"key": "0.jpg", "variant": "long", "caption": "Mine."}])
    cli.edit('variant = "long"', 'variant = "wordy"')
    for name in "ab":
        cli.edit(f'name = "{name}"', f'name = "{name}"\nvariant = "short"')
    with pytest.raises(UsageError, match=r"row 1: no captioner writes main.* short, wordy"):
        project.edit([{"key": "0.jpg", "caption": "A pup."}])
    assert "1 corrections are of a variant that no captioner writes: long" in capfd.readouterr().err
    assert project.edit([{"key": "0.jpg", "caption": "", "exclude": True}]).excluded == 1


def test_an_image_that_the_filter_skips_has_no_final_caption_but_keeps_its_edit(
    project, cli, capfd
):
    cli.edit("# more", "[final]\nuse_source_text = true\n[filter]\nwhere = \"key > '2'\"")
    project.edit([{"key": "0.jpg", "variant": "long", "caption": "Mine."}])
    assert "[filter] skips 1 of the corrected images" in capfd.readouterr().err
    assert (list(finals(project)), list(finals(project, "long"))) == (["2.jpg", "3.jpg"], ["3.jpg"])
    cli.edit("key > '2'", "true")
    project.edit([])
    assert (finals(project)["1.jpg"], finals(project, "long")["0.jpg"]) == ("Alt text.", "Mine.")


def test_an_export_gets_the_rows_under_its_options_and_the_reasons(captioned):
    rows, why = exported(captioned, ["long"])
    assert rows == {"long 0.jpg": "A dog.", "long 3.jpg": "A hen."}
    assert why == {"long 1.jpg long": ["truncated"], "long 2.jpg long": ["mismatch"]}

    rows, why = exported(captioned, ["main", "long"], captioner="b", keep_flagged=True)
    assert (rows["main 0.jpg"], rows["long 1.jpg"], len(rows)) == ("Dog.", "A bee that", 5)
    assert why == {f"main {n}.jpg b": ["empty"] for n in (1, 2, 3)}

    rows, _ = exported(captioned, ["main"], captioner="facts")
    assert json.loads(rows["main 0.jpg"]) == CAT
    with pytest.raises(UsageError, match="belongs to the variant long"):
        exported(captioned, ["main"], captioner="long")
    with pytest.raises(UsageError, match=r"no variant 'short'\. Choose from main, long"):
        exported(captioned, ["short"])


def test_a_tokenizer_that_does_not_load_is_refused_before_any_captioning(project, cli, control):
    cli.edit("# more", '[variants.long]\nmax_tokens = 77\ntokenizer = "./t5"')
    said = cli("run", "--max-new-tokens", 9, code=2).err
    assert "Cannot load tokenizer = './t5' under [variants.long]" in said
    assert not control.read("loads")


@pytest.mark.acceptance
def test_a_run_from_dagster_refuses_that_tokenizer_too(project, cli, control, monkeypatch):
    inline.use(monkeypatch)
    cli.edit("# more", '[variants.long]\nmax_tokens = 77\ntokenizer = "./t5"')
    cli.edit('prompt = "long ', 'prompt = "longer ')
    with pytest.raises(UsageError, match="Cannot load tokenizer"):
        execute(Project.open(cli.project), Progress())
    assert not control.read("loads")


@pytest.mark.acceptance
def test_each_variants_edit_follows_a_renamed_picture(project, cli, captioned, monkeypatch):
    project.edit([{"key": "0.jpg", "variant": v, "caption": f"My {v}."} for v in ("main", "long")])
    photos = shutil.copytree(captioned.parent / "in", cli.project.parent / "in")
    cli.edit(str(captioned.parent / "in"), str(photos))
    (photos / "0.jpg").rename(photos / "new.jpg")
    (file := photos / "metadata.jsonl").write_text(file.read_text().replace("0.jpg", "new.jpg"))
    assert inline.run(cli.project, monkeypatch) == []
    assert finals(project)["new.jpg"] == "My main."
    assert finals(project, "long") == {"3.jpg": "A hen.", "new.jpg": "My long."}


@pytest.mark.acceptance
def test_a_table_of_answers_comes_and_goes_with_its_captioner(project, cli, monkeypatch):
    monkeypatch.setattr(build, "_MOST_CHANGED", 99)  # so that a small project is updated too
    build.build_tables(Workspace(Project.open(cli.project)), Progress())
    monkeypatch.delattr(TableWriter, "build")
    again = script_captioner("facts", 'schema = "facts.json"').replace('"facts"', '"again"')
    for old, new, tables in (("# more", again, ["again", "facts"]), (again, "", ["facts"])):
        cli.edit(old, new)
        assert inline.run(cli.project, monkeypatch) == []
        names = [name for (name,) in table(cli.project, "show tables") if "answers" in name]
        assert names == [f"answers_{name}" for name in tables]
        assert [len(project.table(name)) for name in names] == [4] * len(names)
