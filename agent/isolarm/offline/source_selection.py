"""Selects the sources that `replay` and `parse` read, and resolves their settings."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from isolarm.api import Source
from isolarm.config.loading import Config, load_config
from isolarm.engine.settings import SourceSettings, SourceSpec
from isolarm.offline import UsageError
from isolarm.registry import get_default_registry
from isolarm.util.validation import suggest_name


def select_sources(
    files: tuple[str, ...],
    config_path: Path | None,
    source_name: str | None,
    overrides: dict[str, object],
) -> tuple[Config, dict[str, SourceSpec]]:
    """Return the config and the sources to read, with the non-empty `overrides` applied.

    With `files`, the result is one file source. Otherwise it is each configured source that
    implements `history`. `source_name` restricts the configured sources to that one.
    """
    overrides = {key: value for key, value in overrides.items() if value}
    config = load_config(config_path) if config_path else Config()
    sources = config.sources
    if source_name:
        if source_name not in sources:
            raise UsageError(
                f"unknown source {source_name!r}; {suggest_name(source_name, sources)}"
            )
        sources = {source_name: sources[source_name]}
    if files:
        sources = _create_file_source(files, sources)
    else:
        sources = {n: spec for n, spec in sources.items() if spec.plugin.history != Source.history}
        if not sources:
            raise UsageError("no source here has a history to replay: give a FILE")
    try:
        settings = SourceSettings.model_validate(overrides, context={"registry": config.registry})
    except ValidationError as error:
        messages = (f"--{detail['loc'][0]}: {detail['msg']}" for detail in error.errors())
        raise UsageError("\n".join(messages)) from None
    keys = set(overrides)
    return config, {name: _copy_options(spec, settings, keys) for name, spec in sources.items()}


def _create_file_source(
    files: tuple[str, ...], sources: dict[str, SourceSpec]
) -> dict[str, SourceSpec]:
    """Return a source for `files`, with the name and settings of the one in `sources`, if any."""
    options = {"type": "file", "paths": files}
    file_spec = get_default_registry().create_spec("source", options, SourceSettings)
    candidates = {name: spec for name, spec in sources.items() if spec.name == "file"} or sources
    if not candidates:
        return {Path(min(files, key=len)).name.partition(".")[0].strip("-") or "input": file_spec}
    if len(candidates) > 1:
        raise UsageError(f"choose whose settings to use: --source {' or '.join(candidates)}")
    [(name, spec)] = candidates.items()
    keys = spec.options.model_fields_set & (set(type(file_spec.options).model_fields) - {"paths"})
    return {name: _copy_options(file_spec, spec.options, keys)}


def _copy_options(spec: SourceSpec, options: BaseModel, keys: set[str]) -> SourceSpec:
    """Return `spec` with the values of `keys` taken from `options`."""
    update = {key: getattr(options, key) for key in keys}
    return replace(spec, options=spec.options.model_copy(update=update))
