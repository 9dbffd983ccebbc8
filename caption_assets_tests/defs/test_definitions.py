from importlib import resources

import dagster as dg
import yaml
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from caption_assets.config.schema import CaptionerSettings, Config
from caption_assets.defs.definitions import build_definitions
from caption_assets.defs.planning import ranges
from caption_assets.defs.reports import markdown_table
from caption_assets.project import Project
from caption_assets_tests.support.data import ROOT


def graph(tmp_path, prompt="x"):
    captioners = [
        CaptionerSettings(name="a", model="m", prompt=prompt),
        CaptionerSettings(name="b", model="n"),
    ]
    definitions = build_definitions(Project(tmp_path, Config(captioners=captioners)))
    dg.Definitions.validate_loadable(definitions)
    return {n.key.to_user_string(): n for n in definitions.resolve_asset_graph().asset_nodes}


def test_the_asset_graph(tmp_path):
    nodes = graph(tmp_path)
    assert {name: {k.to_user_string() for k in n.parent_keys} for name, n in nodes.items()} == {
        "raw_shards": set(),
        "resized_images": {"raw_shards"},
        "captions/a": {"resized_images"},
        "captions/b": {"resized_images"},
        "image_embeddings": {"resized_images"},
        "scores": {"image_embeddings", "captions/a", "captions/b"},
        "merged_captions": {"captions/a", "captions/b", "scores"},
        "quality_stats": {"merged_captions"},
    }
    assert nodes["captions/a"].pools == {"gpu"}
    assert nodes["captions/a"].backfill_policy.max_partitions_per_run == 200


def test_a_setting_makes_only_its_assets_stale(tmp_path):
    old, new = graph(tmp_path), graph(tmp_path, "y")
    changed = {name for name in old if old[name].code_version != new[name].code_version}
    assert changed == {"captions/a", "merged_captions"}


@given(st.sets(st.integers(0, 60)), st.integers(0, 8))
def test_ranges_cover_what_is_wanted_and_bridge_small_gaps(wanted, gap):
    spans = ranges(list(range(61)), wanted, gap)
    assert all(any(first <= key <= last for first, last in spans) for key in wanted)
    assert {key for span in spans for key in span} <= wanted
    for key in wanted:
        following = min((other for other in wanted if other > key), default=None)
        ends_a_range = any(key == last for _, last in spans)
        assert ends_a_range == (following is None or following - key - 1 > gap)


def test_markup_in_a_preview_stays_text():
    text = "a|b ![x](y) <b>c</b>\n*d* `e` \\"
    tokens = MarkdownIt().enable("table").parse(markdown_table([{"caption": text}]))
    [_, cell] = [token for token in tokens if token.type == "inline"]
    assert [(part.type, part.content) for part in cell.children] == [
        ("text", text.replace("\n", " "))
    ]


def test_the_clones_dagster_files_agree_with_the_packaged_ones():
    for name in ("dagster.yaml", "workspace.yaml"):
        clone = yaml.safe_load((ROOT / name).read_text())
        clone.pop("storage", None)
        assert clone == yaml.safe_load((resources.files("caption_assets.defs") / name).read_text())
