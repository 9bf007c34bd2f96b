"""Tools defined by structs, so that one definition is both the schema and the check."""

from typing import Any, TypeVar

import msgspec

from kopt.agents.endpoint.chat import Tool, ToolCall

T = TypeVar("T", bound=msgspec.Struct)


class BadCall(Exception):
    """Its message tells the model what to correct."""


def tool(name: str, arguments: type[msgspec.Struct]) -> Tool:
    """The struct's docstring is the description."""
    (root,), definitions = msgspec.json.schema_components([arguments], ref_template="{name}")

    def inline(schema: Any) -> Any:  # some servers do not follow references
        if isinstance(schema, list):
            return [inline(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        if "$ref" in schema:
            return inline(definitions[schema["$ref"]])
        kept = {key: inline(value) for key, value in schema.items() if key not in ("title", "default") and value != []}
        return {"type": "string"} | kept if "enum" in kept else kept  # Gemini refuses an enum without its type

    parameters = inline(root)
    return Tool(name, " ".join(parameters.pop("description").split()), parameters)


def arguments_of(call: ToolCall, expected: Tool, arguments: type[T]) -> T:
    if call.name != expected.name:
        raise BadCall(f"There is no tool `{call.name[:60]}` now. Call `{expected.name}`.")
    if call.arguments is None:
        raise BadCall(f"That was cut off, or was not a call with JSON arguments. Call `{expected.name}`; be brief.")
    given = {name: value for name, value in call.arguments.items() if value is not None}
    try:
        return msgspec.convert(given, arguments, strict=False)
    except msgspec.ValidationError as error:
        raise BadCall(f"The arguments do not fit `{expected.name}`: {str(error)[:300]}.") from None
