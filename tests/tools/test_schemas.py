import jsonschema
import pytest

from cleveragents.tools.tool_registry import BUILTIN_TOOLS

OMITTED_KEYS = ("title", "additionalProperties")


def simplify_schema(node, definitions):
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return simplify_schema(definitions[node["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in node:
        return simplify_schema(node.pop("anyOf")[0] | node, definitions)
    fields = {key: value for key, value in node.items() if key not in OMITTED_KEYS and (key != "default" or value)}
    if "properties" in node:
        fields.pop("description", None)
        return fields | {
            "properties": {name: simplify_schema(item, definitions) for name, item in node["properties"].items()}
        }
    return {key: simplify_schema(value, definitions) for key, value in fields.items()}


@pytest.mark.parametrize("name", BUILTIN_TOOLS)
def test_builtin_tool_schema_matches_argument_model(name):
    tool = BUILTIN_TOOLS[name]
    validator_schema = tool._arguments_model.model_json_schema()
    jsonschema.Draft202012Validator.check_schema(tool.schema)
    assert tool.schema == simplify_schema(validator_schema, validator_schema.pop("$defs", {}))
