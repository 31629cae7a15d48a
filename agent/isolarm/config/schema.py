"""Generates the config's JSON Schema, with each plugin's options selected by its `type`."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from isolarm.api import Options
from isolarm.config.loading import Config
from isolarm.config.reference import COMMON_OPTIONS, describe_options, get_summary
from isolarm.registry import Registry, SpecValidator, build_options_model

_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_VALIDATORS = [SpecValidator(kind, common) for kind, common in COMMON_OPTIONS.items()]
_VALIDATORS.append(SpecValidator("detector", Options))  # an ensemble's members have no `weight`


def _get_definition_name(validator: SpecValidator) -> str:
    return f"{validator.kind}-with-{validator.common.__name__}"


class _SchemaGenerator(GenerateJsonSchema):
    """Adds the input forms that validators accept but pydantic cannot infer."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def function_plain_schema(self, schema: Any) -> JsonSchemaValue:
        function = schema["function"]["function"]
        if isinstance(function, SpecValidator) and function in _VALIDATORS:
            # A placeholder: pydantic would try to resolve a $ref in its own definitions.
            return {"pending_ref": _get_definition_name(function)}
        return super().function_plain_schema(schema)

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        strict = super().function_before_schema(schema)
        if "json_schema_input_schema" in schema:
            return strict
        if strict.get("type") == "array":
            return {"anyOf": [strict, strict.get("items", {})]}
        return {"anyOf": [strict, {"type": ["string", "number", "boolean"]}]}

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        result = super().model_schema(schema)
        result.pop("title", None)
        properties = result.get("properties", {})
        options = describe_options(schema["cls"]) if issubclass(schema["cls"], Options) else []
        for name, default, text, _ in options:
            strict = properties.get(name, {})
            for key in ("title", "description", "default"):
                strict.pop(key, None)
            single_values = [strict["items"]] if "items" in strict else []
            null_schemas = [{"type": "null"}] if schema["cls"] is Config else []
            properties[name] = {
                "description": f"{text} Default: {default}" if default else text,
                "anyOf": [strict, *single_values, _VARIABLE, *null_schemas],
            }
        return result

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {}


def build_config_schema(registry: Registry) -> dict[str, Any]:
    plugins = {validator: registry.load_all(validator.kind) for validator in _VALIDATORS}
    models = {
        (validator, name): build_options_model(plugin, validator.common)
        for validator, classes in plugins.items()
        for name, plugin in classes.items()
    }
    unique_models: dict[type[Options], None] = dict.fromkeys([Config, *models.values()])
    references, combined = models_json_schema(
        [(model, "validation") for model in unique_models], schema_generator=_SchemaGenerator
    )
    # The schemas of these models are inlined, so they leave the shared definitions.
    definitions = combined["$defs"]
    schemas = {
        model: definitions.pop(reference["$ref"].rpartition("/")[2])
        for (model, _), reference in references.items()
    }
    for validator, classes in plugins.items():
        types, cases, shorthands = [], [], []
        for name, plugin in classes.items():
            schema = schemas[models[validator, name]]
            types.append({"const": name, "description": get_summary(plugin)})
            condition = {"properties": {"type": {"const": name}}, "required": ["type"]}
            properties = {"type": True, **schema.get("properties", {})}
            cases.append({"if": condition, "then": schema | {"properties": properties}})
            if not schema.get("required"):
                shorthands.append(types[-1])
        section = {"required": ["type"], "properties": {"type": {"anyOf": types}}, "allOf": cases}
        definition = {"if": {"type": "object"}, "then": section, "else": {"anyOf": shorthands}}
        definitions[_get_definition_name(validator)] = definition
    root = {"$schema": _SchemaGenerator.schema_dialect, "title": "isolarm config"}
    return dict(_resolve_references(root | schemas[Config] | {"$defs": definitions}))


def _resolve_references(node: Any) -> Any:
    if isinstance(node, list):
        return [_resolve_references(child) for child in node]
    if not isinstance(node, dict):
        return node
    if isinstance(node.get("pending_ref"), str):
        return {"$ref": f"#/$defs/{node['pending_ref']}"}
    return {key: _resolve_references(child) for key, child in node.items()}
