"""A captioner's `schema`: reading it, and the typed columns of its answers."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from caption_assets.errors import UsageError
from caption_assets.text_files import decode

Schema = dict[str, Any]
_JSON = "json"  # the shape of a value that is kept as JSON text
_SCALARS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "null": pa.string(),
    _JSON: pa.string(),
}
_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_OWN_COLUMNS = ("image_id", "key")  # of `answers_<name>`
# A key of `_SCALARS`, a list of its items' shape, or the shape of each property.
Shape = str | list["Shape"] | dict[str, "Shape"]


def schema_file(given: str | Schema | None, folder: Path) -> Path | None:
    """None unless a captioner's `schema` names one."""
    if isinstance(given, str) and not given.lstrip().startswith("{"):
        return folder / Path(given).expanduser()
    return None


def read_schema(given: str | Schema, folder: Path, captioner: str) -> Schema:
    """`given` is the schema, its JSON text, or the path of its file from `folder`."""
    origin = f"the schema of {captioner}"
    if file := schema_file(given, folder):
        origin = f"{file}, {origin}"
        try:
            given = decode(file.read_bytes()).text
        except OSError as error:
            raise UsageError(
                f"Cannot read {origin}: {error.strerror}. `schema` is the path of a JSON Schema "
                "file from the project's folder, or a table."
            ) from None
    try:
        schema = loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise UsageError(f"Fix {origin}: it is not valid JSON ({error}).") from None
    if problem := _problem(schema):
        raise UsageError(f"Fix {origin}: {problem}.")
    return schema


def columns(schema: Schema) -> pa.Schema:
    """A field for each property, in order. One with no better type holds JSON text."""
    return pa.schema([(name, _arrow_type(shape)) for name, shape in _shapes(schema).items()])


def table(schema: Schema, replies: Sequence[str | None]) -> pa.Table:
    """A row for each stored answer, and a row of nulls for None."""
    shapes = _shapes(schema)
    rows = [_cell(shapes, json.loads("{}" if reply is None else reply)) for reply in replies]
    return pa.Table.from_pylist(rows, columns(schema))


def loads(text: str) -> Any:
    """Python's parser would take NaN and Infinity, which are no JSON."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON value")

    return json.loads(text, parse_constant=refuse)


def validator(schema: Schema) -> Validator:
    """Of the draft that the schema names. Its empty registry fetches nothing."""
    named = schema if isinstance(schema.get("$schema"), str) else {}
    return validator_for(named, Draft202012Validator)(schema, registry=Registry())


def _problem(schema: Any) -> str | None:
    if not isinstance(schema, dict):
        return 'it must be a JSON Schema, such as {"type": "object", "properties": {...}}'
    try:
        json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()  # as workers get it
        validator(schema).check_schema(schema)
        for each in subschemas(schema):
            _flattened(each, schema)
    except SchemaError as error:
        return f"it is no valid JSON Schema, as at {error.json_path} {error.message}"
    except ValueError as error:
        return str(error)
    root = _flattened(schema, schema)
    if root.get("type", "object") not in ("object", ["object"]) or not root.get("properties"):
        return 'it must have "type": "object" and "properties", which become the columns'
    taken = {name: f"the column {name} that every answer has" for name in _OWN_COLUMNS}
    for name in root["properties"]:
        if not name.strip():
            return "a property has no name; give it one"
        if other := taken.get(name.lower()):
            return f"as a column, the property {name!r} clashes with {other}; rename it"
        taken[name.lower()] = repr(name)
    return None


def subschemas(schema: Schema) -> Iterator[Schema]:
    """The schema and each one that it holds or refers to, once."""
    waiting, seen = [schema], set()
    while waiting:
        each = waiting.pop()
        if isinstance(each, dict) and id(each) not in seen:
            seen.add(id(each))
            yield each
            items = each.get("items")  # a list in draft 7
            waiting += items if isinstance(items, list) else []
            waiting += DRAFT202012.subresources_of(each)
            waiting += [
                _target(each[key], schema) for key in ("$ref", "$dynamicRef") if key in each
            ]


def _target(reference: str, root: Schema) -> Any:
    if not reference.startswith("#"):
        raise ValueError(
            f"$ref {reference!r} points outside it, and nothing is fetched; copy that into $defs"
        )
    try:
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        return resolver.lookup(reference).contents
    except Unresolvable:
        raise ValueError(f"$ref {reference!r} points to nothing in it") from None


def _flattened(schema: Any, root: Schema, within: tuple[int, ...] = ()) -> Schema:
    """With the keywords of its `$ref` and `allOf` beside its own, for telling its type."""
    if not isinstance(schema, dict):
        return {}
    if id(schema) in within:
        raise ValueError("a $ref leads back to itself")
    within = (*within, id(schema))
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        _flattened(option, root, within)  # only to find such a circle
    parts = [_target(schema["$ref"], root)] if "$ref" in schema else []
    parts = [_flattened(part, root, within) for part in parts + schema.get("allOf", [])]
    flat: Schema = {}
    for part in [*parts, schema]:
        flat |= part | {"properties": flat.get("properties", {}) | part.get("properties", {})}
    return flat


def _shapes(schema: Schema) -> dict[str, Shape]:
    properties = _flattened(schema, schema)["properties"]
    return {name: _shape(each, schema, ("#",)) for name, each in properties.items()}


def _shape(schema: Any, root: Schema, within: tuple[str, ...]) -> Shape:
    """`within` holds each `$ref` that led here, as no Arrow type can hold itself."""
    flat = _flattened(schema, root)
    if "$ref" in flat:
        if flat["$ref"] in within:
            return _JSON
        within = (*within, flat["$ref"])
    if "const" in flat or "enum" in flat:
        values = [flat["const"]] if "const" in flat else flat["enum"]
        return _common([_NAMES.get(type(value), _JSON) for value in values])
    if (options := flat.get("anyOf") or flat.get("oneOf")) and "type" not in flat:
        return _common([_shape(option, root, within) for option in options])
    kinds = flat.get("type", _JSON)  # without one, `properties` lets any other value through
    shapes: list[Shape] = []
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        if kind == "array":
            items = list(flat.get("prefixItems", []))
            if flat.get("items") is not False and len(items) < flat.get("maxItems", len(items) + 1):
                items.append(flat.get("items"))
            shapes.append([_common([_shape(item, root, within) for item in items])])
        elif kind == "object":
            fields = {k: _shape(v, root, within) for k, v in flat.get("properties", {}).items()}
            distinct = {name.lower() for name in fields if name}  # as DuckDB's structs need
            shapes.append(fields if fields and len(distinct) == len(fields) else _JSON)
        else:
            shapes.append(kind)
    return _common(shapes)


def _common(shapes: list[Shape]) -> Shape:
    """The one that holds them all. Every column takes nulls."""
    rest = [shape for shape in shapes if shape != "null"] or ["null"]
    if all(shape == rest[0] for shape in rest):
        return rest[0]
    return "number" if all(shape in ("integer", "number") for shape in rest) else _JSON


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, dict):
        return pa.struct([(name, _arrow_type(each)) for name, each in shape.items()])
    return pa.list_(_arrow_type(shape[0])) if isinstance(shape, list) else _SCALARS[shape]


def _cell(shape: Shape, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(shape, dict):
        return {name: _cell(each, value.get(name)) for name, each in shape.items()}
    if isinstance(shape, list):
        return [_cell(shape[0], item) for item in value]
    if shape == _JSON:
        return json.dumps(value, ensure_ascii=False)
    return int(value) if shape == "integer" else float(value) if shape == "number" else value
