"""Reading a schema, and the columns of its answers."""

import enum
import json
from typing import Literal

import pyarrow as pa
import pytest
from pydantic import BaseModel

from caption_assets import answers
from caption_assets.errors import UsageError


class Style(enum.Enum):
    photo = "photo"
    drawing = "drawing"


class Thing(BaseModel):
    name: str
    count: int | None
    parts: list["Thing"] = []


class Facts(BaseModel):
    style: Style
    stars: Literal[1, 2]
    sharp: bool | None
    things: list[Thing]
    size: tuple[int, float]
    either: int | str
    rest: dict


def test_a_pydantic_models_fields_become_typed_columns(tmp_path):
    schema = answers.read_schema(Facts.model_json_schema(), tmp_path, "facts")
    thing = pa.struct({"name": pa.string(), "count": pa.int64(), "parts": pa.list_(pa.string())})
    assert answers.columns(schema) == pa.schema(
        {"style": pa.string(), "stars": pa.int64(), "sharp": pa.bool_(), "things": pa.list_(thing)}
        | {"size": pa.list_(pa.float64()), "either": pa.string(), "rest": pa.string()}
    )
    part = {"name": "tail", "count": None}
    given = {"style": "photo", "stars": 2.0, "things": [{"name": "dog", "parts": [part]}]}
    given |= {"size": [3, 0.5], "either": "7", "rest": {"é": 1}}
    empty, full = answers.table(schema, [None, json.dumps(given)]).to_pylist()
    assert empty == dict.fromkeys(Facts.model_fields)
    things = [{"name": "dog", "count": None, "parts": [json.dumps(part)]}]
    assert full == given | {"sharp": None, "things": things, "either": '"7"', "rest": '{"é": 1}'}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    schema = {"type": "object", "properties": {"café": {"enum": ["crème", "noir"]}}}
    text = json.dumps(schema, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "a.json").write_bytes(text.encode(encoding))
    assert answers.read_schema("a.json", tmp_path, "facts") == schema
    assert answers.read_schema(text, tmp_path, "facts") == schema


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("missing.json", "Cannot read .*missing.json, the schema of facts: No such file"),
        ('{"type": "object",}', "not valid JSON .*line 1"),
        ('{"properties": {"a": {"maximum": NaN}}}', "NaN is not a JSON value"),
        ({"properties": {"a": {"type": "text"}}}, r"at \$.properties.a.type"),
        ({"properties": {"a": {"$ref": "other.json#/a"}}}, "nothing is fetched"),
        ({"properties": {"a": {"$ref": "#/$defs/b"}}}, "points to nothing"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "leads back to itself"),
        ({"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}]}}}, "leads back to itself"),
        ({"type": "array", "items": {"type": "string"}}, 'must have "type": "object"'),
        ({"style": "string"}, '"properties", which become the columns'),
        ({"properties": {"Key": {}}}, "'Key' clashes with the column key"),
        ({"properties": {"a": {}, "A": {}}}, "'A' clashes with 'a'"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused_with_the_reason(tmp_path, given, message):
    with pytest.raises(UsageError, match=message):
        answers.read_schema(given, tmp_path, "facts")


def test_an_older_draft_and_a_property_named_like_a_keyword_are_taken(tmp_path):
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"n": {"type": "integer"}},
        "properties": {
            "$ref": {"allOf": [{"$ref": "#/definitions/n"}]},
            "pair": {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]},
        },
    }
    columns = answers.columns(answers.read_schema(schema, tmp_path, "facts"))
    assert columns.types == [pa.int64(), pa.list_(pa.string())]


def test_a_property_with_no_type_holds_any_value_that_fits():
    schema = {"properties": {"size": {"properties": {"width": {"type": "integer"}}}}}
    replies = ['{"size": "large"}', '{"size": {"width": 3}}']
    assert all(answers.validator(schema).is_valid(json.loads(reply)) for reply in replies)
    assert answers.table(schema, replies)["size"].to_pylist() == ['"large"', '{"width": 3}']
