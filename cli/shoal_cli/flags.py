"""Turns settings classes into flags.

A setting is declared once, as `name: Annotated[type, "help", "--alias", ...] = default` in a frozen dataclass. It can
then be given as `--name`, with dashes or underscores, or as `SHOAL_NAME` in the environment; the flag wins. A
class whose fields are such dataclasses has all of their settings, and takes them by name.
"""

import argparse
import dataclasses
import difflib
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_TRUTHS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class _Setting:
    name: str
    kind: Any  # of one value
    many: bool
    help: str
    aliases: tuple[str, ...]
    default: object
    secret: bool

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def variable(self) -> str:
        return f"SHOAL_{self.name.upper()}"

    def convert(self, text: str, source: str) -> object:
        if get_origin(self.kind) is Literal:
            if text not in (choices := get_args(self.kind)):
                raise ValueError(f"{source} must be one of {', '.join(choices)}, got {text!r}")
            return text
        try:
            return _TRUTHS[text.strip().lower()] if self.kind is bool else self.kind(text)
        except (KeyError, ValueError):
            wanted = {int: "a whole number", float: "a number", bool: "true or false"}[self.kind]
            raise ValueError(f"{source} must be {wanted}, got {text!r}") from None


class _Collect(argparse.Action):
    """Keeps every spelling that was used, so that two which contradict each other can be refused."""

    def __call__(self, _: object, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        vars(namespace).setdefault(self.dest, {}).setdefault(flag, []).extend(
            [values] if isinstance(values, str) else values or ["true"]
        )


class Flags:
    """The flags of one command, which may come from several settings classes."""

    def __init__(self, command: str, description: str, classes: Sequence[type], fixed: Mapping[str, object]) -> None:
        """Settings in `fixed` take those values and get no flag. Where classes share a name, the first declares it."""
        self._classes, self._fixed = classes, fixed
        self._parser = argparse.ArgumentParser(
            prog=f"shoal {command}",
            usage="%(prog)s [flags]",
            description=description,
            epilog="Any flag can also be set in the environment: --some-flag is SHOAL_SOME_FLAG.",
            allow_abbrev=False,
        )
        declared = [setting for cls in classes for setting in _settings(cls) if setting.name not in fixed]
        self._settings: dict[str, _Setting] = {}
        for setting in declared:
            if self._settings.setdefault(setting.name, setting) is setting:
                self._add(setting)

    def parse(self, arguments: Sequence[str], environment: Mapping[str, str]) -> list[Any]:
        """An instance of each class. Raises ValueError."""
        namespace, unknown = self._parser.parse_known_args([_with_dashes(argument) for argument in arguments])
        if unknown:
            flags = [flag for setting in self._settings.values() for flag in (setting.flag, *setting.aliases)]
            close = difflib.get_close_matches(unknown[0].partition("=")[0], flags, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"`{self._parser.prog} --help` lists the flags."
            raise ValueError(f"{self._parser.prog} does not take {unknown[0]!r}. {advice}")
        values = dict(self._fixed)
        for name, setting in self._settings.items():
            given: dict[str, list[str]] = getattr(namespace, name, {})
            text = environment.get(setting.variable)
            # An empty variable counts as unset, except that an empty secret is a mistake that must not open a server.
            if not given and text is not None and (text or setting.secret):
                given = {setting.variable: text.replace(",", " ").split() if setting.many else [text]}
            if given:
                values[name] = _value(setting, given)
            elif setting.default is dataclasses.MISSING:
                raise ValueError(f"{setting.flag} is required. {setting.help}")
            else:
                values[name] = setting.default
        return [cls(**{setting.name: values[setting.name] for setting in _settings(cls)}) for cls in self._classes]

    def _add(self, setting: _Setting) -> None:
        text = setting.help.rstrip(".") + "."
        choices = "|".join(get_args(setting.kind)) if get_origin(setting.kind) is Literal else None
        nargs: int | str | None = 0 if setting.kind is bool else "+" if setting.many else None
        if setting.default is True:  # Only a value can turn it off.
            text, choices, nargs = f"{text} Default: true.", "true|false", "?"
        elif setting.default not in (dataclasses.MISSING, None, (), "") and setting.kind is not bool:
            text += f" Default: {setting.default}."
        self._parser.add_argument(
            setting.flag,
            *setting.aliases,
            action=_Collect,
            nargs=nargs,
            default=argparse.SUPPRESS,
            metavar=choices or {int: "N", float: "X"}.get(setting.kind, "TEXT"),
            help=text.replace("%", "%%"),
        )


def _settings(cls: type) -> Iterator[_Setting]:
    hints = get_type_hints(cls, include_extras=True)
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from _settings(hints[field.name])
            continue
        kind, text, *aliases = get_args(hints[field.name])
        if get_origin(kind) in (Union, types.UnionType):
            kind = get_args(kind)[0]
        if many := get_origin(kind) is tuple:
            kind = get_args(kind)[0]
        yield _Setting(field.name, kind, many, text, tuple(aliases), field.default, secret=not field.repr)


def _value(setting: _Setting, given: dict[str, list[str]]) -> object:
    if setting.many:
        return tuple(setting.convert(text, source) for source, texts in given.items() for text in texts)
    # Repeating a flag overrides it, as scripts expect. Two names for it with different values is a mistake.
    values = {source: setting.convert(texts[-1], source) for source, texts in given.items()}
    if len(set(values.values())) > 1:
        both = " and ".join(f"{source} {value}" for source, value in values.items())
        raise ValueError(f"{both} are the same setting, and contradict each other")
    return next(iter(values.values()))


def _with_dashes(argument: str) -> str:
    return re.sub(r"^--[\w-]+(?==|$)", lambda flag: flag[0].replace("_", "-"), argument)
