"""What a Trainer's `optim` and `optim_args` mean for halfstep."""

import importlib
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, get_args

from halfstep.errors import ArgumentError
from halfstep.optim.keywords import Keywords
from halfstep.optim.optimizer import Optimizer
from halfstep.optim.wrap.wrapped import Wrapped

# The keys that are the adapter's and not the optimizer's.
SAVE_MASTERS, SAVE_WEIGHTS = ADAPTER_KEYS = "save_masters", "save_weights"

# Trainer puts these in the groups or the schedule, where a value from here would be lost.
_TRAINING_ARGUMENTS = {
    "lr": "learning_rate",
    "learning_rate": "learning_rate",
    "weight_decay": "weight_decay",
}
_WORDS = {"none": None, "null": None}
_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_KEY = r"""["']?([A-Za-z_][\w-]*)["']?\s*(?:=|:(?![/\\]))"""
_PAIR = re.compile(rf"{_KEY}\s*(.*)", re.DOTALL)
_SEPARATOR = re.compile(rf"[,;\n]|\s(?={_KEY})")
_CALL = re.compile(r"(?:halfstep\.)?(\w+)\s*\((.*)\)", re.DOTALL)


def _public_classes() -> dict[str, type]:
    package = importlib.import_module("halfstep")
    found = {name.lower(): getattr(package, name) for name in package.__all__}
    return {name: value for name, value in found.items() if isinstance(value, type)}


def rules() -> dict[str, type[Optimizer]]:
    """Each optimizer that `halfstep` exports, by its name for `optim`."""
    return {
        f"halfstep_{name}": kind
        for name, kind in _public_classes().items()
        if issubclass(kind, Optimizer) and kind not in (Optimizer, Wrapped)
    }


def name_in(args: Any) -> str:
    optim = getattr(args, "optim", "")
    return str(getattr(optim, "value", optim))


def rule_named_by(args: Any) -> type[Optimizer] | None:
    return rules().get(name_in(args))


def settings_for(rule: type[Optimizer], args: Any) -> dict[str, Any]:
    """The settings that come from training arguments, as for transformers' own Lion and Adam."""
    settings, accepted = {"lr": args.learning_rate}, inspect.signature(rule).parameters
    if "betas" in accepted:
        settings["betas"] = (args.adam_beta1, args.adam_beta2, *accepted["betas"].default[2:])
        if "eps" in accepted:
            settings["eps"] = args.adam_epsilon
    elif "adamw" in accepted:
        settings["adamw"] = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return settings


def for_optimizer(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if key not in ADAPTER_KEYS}


def merged(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, and over them the optimizer's part of `given`. Muon's `adamw` is merged too."""
    found = {**settings, **for_optimizer(given)}
    if "adamw" in settings and isinstance(given.get("adamw"), Mapping):
        found["adamw"] = {**settings["adamw"], **given["adamw"]}
    return found


def checked(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Refuses what the constructor of `kind` would take and then misread."""
    accepted = inspect.signature(kind).parameters
    for key, value in values.items():
        if key in _TRAINING_ARGUMENTS and issubclass(kind, Optimizer):
            raise ArgumentError(
                f"optim_args has {key}. Set the training argument {_TRAINING_ARGUMENTS[key]}."
            )
        if key not in ADAPTER_KEYS and (near := get_close_matches(key, ADAPTER_KEYS, 1, 0.85)):
            raise ArgumentError(f"optim_args has {key}. Did you mean {near[0]}?")
        annotation = Keywords.__annotations__.get(key)
        is_flag = key == SAVE_MASTERS or bool in (annotation, *get_args(annotation))
        is_flag = is_flag or (key in accepted and isinstance(accepted[key].default, bool))
        if is_flag and isinstance(value, str | tuple):  # Any text would count as true.
            raise ArgumentError(f"In optim_args, {key} must be true or false, not {value!r}.")
    return values


def parse(given: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """The values in text such as "moments=8bit, betas=(0.9, 0.95)", or in a mapping from YAML."""
    values: dict[str, Any] = {}
    for typed, value in given.items() if isinstance(given, Mapping) else pairs(given or ""):
        if (key := key_of(typed)) in values:
            raise ArgumentError(f"optim_args has {key} twice.")
        if isinstance(value, str):
            value = _path(value) if key.endswith("path") else _value(value)
        if key in ("moments", "loss_scale") and isinstance(value, str):
            value = value.lower()
        values[key] = tuple(value) if isinstance(value, list) else value
    return values


def key_of(typed: str) -> str:
    return typed.lower().replace("-", "_")


def pairs(text: str) -> list[tuple[str, str]]:
    """Each key with the text of its value."""
    text = text.strip()
    found: list[tuple[str, str]] = []
    for item in _items(text[1:-1] if text[:1] + text[-1:] == "{}" else text):
        if pair := _PAIR.fullmatch(item):
            if not pair[2]:
                raise ArgumentError(f"optim_args has no value for {pair[1]}.")
            found.append((pair[1], pair[2]))
        elif found and _number(item) is not None:  # As in "betas=0.9,0.95".
            found[-1] = found[-1][0], f"{found[-1][1]},{item}"
        else:
            raise ArgumentError(f"optim_args takes key=value pairs, and {item!r} is not one.")
    return found


def _items(text: str) -> Iterator[str]:
    """Cuts at the separators that are outside brackets and quotes."""
    start, closers = 0, list[str]()
    for at, letter in enumerate(text):
        if closers[-1:] == [letter]:
            closers.pop()
        elif closers[-1:] in (['"'], ["'"]):
            continue
        elif letter in "([{\"'":
            closers.append(_BRACKETS.get(letter, letter))
        elif letter in ")]}":
            raise ArgumentError(f"optim_args has a stray {letter} in {text!r}.")
        elif not closers and _SEPARATOR.match(text, at):
            yield from filter(None, [text[start:at].strip()])
            start = at + 1
    if closers:
        raise ArgumentError(f"optim_args lacks a closing {closers[-1]} in {text!r}.")
    yield from filter(None, [text[start:].strip()])


def _number(text: str) -> int | float | None:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return None


def _is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] and text[0] in "\"'"


def _path(text: str) -> str | None:
    return text[1:-1] if _is_quoted(text) else _WORDS.get(text.lower(), text)


def _value(text: str) -> Any:
    if len(items := list(_items(text))) > 1:
        return tuple(map(_value, items))
    text = text[1:-1] if _is_quoted(text) else text
    if (word := text.lower()) in _WORDS | _FLAGS:
        return (_WORDS | _FLAGS)[word]
    if text[:1] + text[-1:] in ("()", "[]"):
        return tuple(map(_value, _items(text[1:-1])))
    if text[:1] + text[-1:] == "{}":
        return parse(text)
    if call := _CALL.fullmatch(text):
        return _construct(call[1], list(_items(call[2])))
    return text if (number := _number(text)) is None else number


def _construct(name: str, items: list[str]) -> Any:
    """An object of settings, such as `Zero(2, overlap_gather=true)`."""
    # A file of settings must not be able to build any class, so only those that a keyword takes.
    taken = {
        kind for annotation in Keywords.__annotations__.values() for kind in get_args(annotation)
    }
    known = {key: kind for key, kind in _public_classes().items() if kind in taken}
    if (kind := known.get(name.lower())) is None:
        names = ", ".join(kind.__name__ for kind in known.values())
        raise ArgumentError(f"optim_args knows {names}, and not {name}.")
    positional = [_value(item) for item in items if not _PAIR.fullmatch(item)]
    named = parse(",".join(filter(_PAIR.fullmatch, items)))
    try:
        bound = inspect.signature(kind).bind(*positional, **named)
    except TypeError as error:
        raise ArgumentError(f"In optim_args, {kind.__name__}: {error}.") from None
    checked(kind, dict(bound.arguments))
    return kind(*positional, **named)
