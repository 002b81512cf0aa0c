"""Compute Engine's published schema (its discovery document), as Google's API client ships it.

It decides which paths, parameters, fields and values the tests' server takes, and checks what that answers.
"""

import functools
import importlib.util
import json
import re
from pathlib import Path

NEW_FIELD = "addedNextYear"
_NEW_VALUE = {"@type": "type.googleapis.com/some.Unknown", "kind": "AN_ENUM_OF_THE_FUTURE", "items": 7}
_TYPES = {
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": (int, float),
    "array": list,
    "object": dict,
}


class Mismatch(Exception):
    pass


@functools.cache
def _document():
    (package,) = importlib.util.find_spec("googleapiclient").submodule_search_locations
    return json.loads(Path(package, "discovery_cache/documents/compute.v1.json").read_bytes())


@functools.cache
def _methods(verb, depth):
    methods = (
        each for resource in _document()["resources"].values() for each in resource["methods"].values()
    )
    return [
        (re.compile(re.sub(r"\{\+?(\w+)\}", r"(?P<\1>[^/]+)", method["path"])), method)
        for method in methods
        if method["httpMethod"] == verb and method["path"].count("/") == depth
    ]


def method_for(verb, path):
    """With the parameters that are in the path. None if the API has no such call."""
    found = [
        (method, match)
        for pattern, method in _methods(verb, path.count("/"))
        if (match := pattern.fullmatch(path))
    ]
    if not found:
        return None
    method, match = min(found, key=lambda each: len(each[1].groups()))
    return method, match.groupdict()


def check_request(method, parameters, body):
    for name, value in parameters.items():
        if name not in method["parameters"]:
            raise Mismatch(f"Unknown parameter '{name}'")
        if not re.fullmatch(method["parameters"][name].get("pattern", ".*"), value):
            raise Mismatch(f"Invalid value for field '{name}': '{value}'")
    if missing := [
        name for name, each in method["parameters"].items() if each.get("required") and name not in parameters
    ]:
        raise Mismatch(f"Required field '{missing[0]}' not specified")
    if "request" in method:
        return _walk(method["request"], body, "resource", method["id"])
    if body:
        raise Mismatch("This call takes no body")
    return None


def checked_reply(method, reply):
    """With a field in every message that no client knows yet."""
    return _walk(method["response"], reply, "reply", None)


def _walk(schema, value, place, method_id):
    """`method_id` is that of a request. A new field is one that the server knows, so it may be sent back."""
    schema = _document()["schemas"][schema["$ref"]] if "$ref" in schema else schema
    if not isinstance(value, _TYPES[schema["type"]]) or (
        schema["type"] == "string"
        and not (
            value in schema.get("enum", [value])
            and re.fullmatch(schema.get("pattern", "(?s).*"), value)
            and (value.isdecimal() or "int64" not in schema.get("format", ""))
        )
    ):
        raise Mismatch(f"Invalid value for field '{place}': {value!r}")
    if schema["type"] == "array":
        return [_walk(schema["items"], each, f"{place}[{n}]", method_id) for n, each in enumerate(value)]
    if schema["type"] != "object":
        return value
    if "additionalProperties" in schema:
        inner = schema["additionalProperties"]
        return {key: _walk(inner, each, f"{place}.{key}", method_id) for key, each in value.items()}
    fields, walked = schema["properties"], {}
    for name in value.keys() - {NEW_FIELD}:
        if name not in fields or (method_id and fields[name].get("readOnly") and name != "kind"):
            raise Mismatch(f"Unknown or read-only field '{place}.{name}'")
        walked[name] = _walk(fields[name], value[name], f"{place}.{name}", method_id)
    for name, field in fields.items():
        if method_id in field.get("annotations", {}).get("required", ()) and name not in value:
            raise Mismatch(f"Required field '{place}.{name}' not specified")
    return walked if method_id else {**walked, NEW_FIELD: _NEW_VALUE}


def passes(condition, item):
    """A list's `filter`, with one comparison."""
    if not condition:
        return True
    field, operator, literal = condition.split(" ", 2)
    value = str(item.get(field))
    return {
        "eq": lambda: re.fullmatch(literal, value),
        "=": lambda: value == literal,
        "!=": lambda: value != literal,
    }[operator]()
