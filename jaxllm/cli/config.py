"""`--config FILE.toml`."""

import json
import re
import tomllib
from typing import BinaryIO, cast

import click

from jaxllm.checks import suggestion
from jaxllm.cli.text import name_of, read_text
from jaxllm.engine.options import CONSTRAINTS
from jaxllm.errors import LocatedError, field_of

_PLACES = "jaxllm.config"  # In click's `meta`: the command's context, and where the file sets each option.
# The options that a command lacks although they bear on what it gives, so that it may not pass over them.
_LACKED = {
    "generate": ["calibration", "head"],
    "chat": ["calibration", "head", "n", "tools"],
    "serve": ["calibration", "head", "n", "system", "tools", *CONSTRAINTS],
    "quantize": ["adapter"],
    "info": ["head"],
    "bench": ["adapter", "head"],
}


def read_config(context: click.Context, _: click.Parameter, file: BinaryIO | None) -> None:
    """The file's values become the defaults, so flags override them. One file can serve every command."""
    if file is None:
        return
    text = read_text(file)
    try:
        settings = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"{name_of(file)} is not TOML: {error}") from error
    commands = [*cast(click.Group, context.find_root().command).commands.values(), context.command]
    options = {
        flag[2:].replace("-", "_"): option
        for command in commands
        for option in command.params
        for flag in option.opts
        if flag.startswith("--") and option.expose_value
    }
    places: dict[str, str] = {}
    context.default_map, context.meta[_PLACES] = {}, (context, places)
    for key, value in settings.items():
        where = _where(name_of(file), text, key)
        if not (option := options.get(key.replace("-", "_"))):
            raise click.BadParameter(f"{where}: unknown option {key!r}{suggestion(key, options)}")
        if option.name in places:
            raise click.BadParameter(f"{where}: {key} is set twice; see {places[option.name]}")
        asks_nothing = value is False or (key, value) == ("n", 1)
        if key.replace("-", "_") in _LACKED[name := str(context.command.name)] and not asks_nothing:
            message = f"`{name}` cannot apply {key}, and would give another result without it; leave it out"
            raise click.BadParameter(f"{where}: {message}")
        if isinstance(value, dict) and option.name == "logit_bias":
            value = [f"{token}={bias}" for token, bias in value.items()]
        if isinstance(value, dict) and option.name == "json_schema":
            value = json.dumps(value, default=str)  # TOML has dates.
        if isinstance(value, dict) or (isinstance(value, list) and not option.multiple):
            expected = "a list, not a table" if option.multiple else "one value, not a list or a table"
            raise click.BadParameter(f"{where}: {key} must be {expected}")
        # Parsed like flags, so that 1.5 is not cut to an integer.
        texts = [str(each) for each in (value if isinstance(value, list) else [value])]
        default = texts if option.multiple else texts[0]
        if option in context.command.params and not isinstance(option.type, click.File):
            try:
                option.type_cast_value(context, default)
            except click.BadParameter as error:
                raise click.BadParameter(f"{where}: {key}: {error.message}") from error
        context.default_map[str(option.name)] = default
        places[str(option.name)] = where


def with_its_place(context: click.Context, error: Exception) -> str:
    """The message of an error about a value from the file gains its line."""
    if _PLACES in context.meta and (field := field_of(error)):
        command, places = context.meta[_PLACES]
        if command.get_parameter_source(field) is click.core.ParameterSource.DEFAULT_MAP:
            return f"{places[field]}: {error.unnumbered if isinstance(error, LocatedError) else error}"
    return str(error)


def _where(name: str, text: str, key: str) -> str:
    """tomllib keeps no positions."""
    match = re.search(rf"""^[ \t\["']*{re.escape(key)}["' \t]*[=.\]]""", text, re.MULTILINE)
    if not match:
        return name
    number = text.count("\n", 0, match.start()) + 1
    return f"{name}, line {number}"
