"""Derives flags from a function's option dataclasses, with a new `FlagValues` for each call."""

import dataclasses
import textwrap
import typing
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from conformae_jax.config.settings import get_option_type
from conformae_jax.errors import InputError, suggest_near_matches

_DEFINERS: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_list,
}


def parse_flags(function: Callable[..., Any], argv: Sequence[str]) -> list[Any]:
    """Returns the arguments for `function`, from `argv[1:]` and any `--flagfile` there."""
    values = flags.FlagValues()
    for field in _get_option_fields(function):
        _DEFINERS[get_option_type(field)](field.name, None, "", flag_values=values)
    try:
        _, *positional = values(list(argv))
    except flags.UnrecognizedFlagError as error:
        suggestion = suggest_near_matches(f"--{error.flagname}", [f"--{name}" for name in values])
        raise InputError(f"Unknown flag --{error.flagname}.{suggestion} Try --help.") from None
    except (flags.Error, UnicodeError) as error:
        raise InputError(str(error)) from None
    if positional:
        raise InputError(f"Unexpected {positional[0]!r}. Write --flag=value, and quote any spaces.")

    parsed = {name: x for name, x in values.flag_values_dict().items() if x is not None}
    for field in _get_option_fields(function):
        if field.metadata.get("required") and not parsed.get(field.name):
            raise InputError(f"--{field.name} is required. {field.metadata['help']}")
    parsed = {name: tuple(x) if isinstance(x, list) else x for name, x in parsed.items()}
    return [
        group(**{f.name: parsed[f.name] for f in dataclasses.fields(group) if f.name in parsed})
        for group in _get_option_groups(function)
    ]


def format_help(function: Callable[..., Any]) -> str:
    """Returns the help text for the flags of `function`."""
    lines = []
    for field in _get_option_fields(function):
        field_type, metadata = get_option_type(field), field.metadata
        value = (",", "|")[field_type is str].join(metadata.get("choices", ()))
        value = value or {int: "N", float: "X", tuple: "A,B"}.get(field_type, field.name.upper())
        lines.append(f"  --[no]{field.name}" if field_type is bool else f"  --{field.name}={value}")
        text = metadata["help"] + (" Required." if metadata.get("required") else "")
        if field.default not in (None, "", ()) and field_type is not tuple:
            text += f" Default: {field.default}."
        lines += textwrap.wrap(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join([*lines, "  --flagfile=FILE", "      More flags, one per line."])


def _get_option_groups(function: Callable[..., Any]) -> list[Any]:
    return [group for name, group in typing.get_type_hints(function).items() if name != "return"]


def _get_option_fields(function: Callable[..., Any]) -> list[dataclasses.Field]:
    return [field for group in _get_option_groups(function) for field in dataclasses.fields(group)]
