"""The exceptions that the command shows without a traceback."""

import difflib
import re
from collections.abc import Iterable

_PARAMETER = re.compile(r"`([a-z][a-z_]*)(?:=([^`]*))?`")


class InputError(ValueError):
    """An invalid file, label or setting. The message names the value and the remedy.

    It names a parameter in backticks, as `rank` or `rank=64`, which the command shows as a flag.
    """

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the parameters in the message."""
        return tuple(dict.fromkeys(name for name, _ in _PARAMETER.findall(str(self))))


class DivergenceError(FloatingPointError):
    """A loss or a score is not finite, so no rank or model that depends on it can be trusted."""


class TerminatedError(SystemExit):
    """Training saved a checkpoint and stopped on SIGTERM. Uncaught, it prints only its message."""


def render_flags(message: str) -> str:
    """Returns `message` with each parameter as the command's flag, such as --rank=64."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if value in (None, "True", "False"):
            return f"--no{name}" if value == "False" else f"--{name}"
        return f"--{name}={value}"

    return _PARAMETER.sub(format_flag, message)


def suggest_near_matches(value: str, choices: Iterable[str]) -> str:
    """Returns a sentence that lists the choices nearest to `value`, or "" if none is near."""
    spellings: dict[str, list[str]] = {}
    for choice in choices:
        spellings.setdefault(choice.casefold(), []).append(choice)
    query = value.casefold()
    keys = difflib.get_close_matches(query, spellings, n=3, cutoff=0.7)
    keys = keys or sorted((choice for choice in spellings if query in choice), key=len)[:3]
    matches = [repr(choice) for key in keys for choice in spellings[key]]
    return f" Did you mean {', '.join(matches)}?" if matches else ""
