"""A Call as the arguments of a graph's node: a JSON text, and the integers left out of it.

Integers stay outside since they may be symbolic. The text names everything else that the
backward graph depends on, this rank included, because PyTorch caches graphs on disk by it.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mpicoll import __version__
from mpicoll._calls.collective import Shared, by_name
from mpicoll._calls.fill import Fill
from mpicoll._config import Config, default_config
from mpicoll._groups.resolve import resolve_group
from mpicoll._torch.tensors.call import Call, Part
from mpicoll._tuning import MAX_PLANS

_INTEGER = "#"
_FILL = "fill="
_SHARED = "shared="

#: The arguments that no text can describe, such as an IndexMap's routes. Graphs keep them alive.
_shared: dict[str, Shared] = {}


def outline(part: Part, numbers: list[int]) -> tuple[Any, ...]:
    """The part as constants, with its integers moved to `numbers`. Dynamo traces this."""
    stripped = _strip((part.arguments, part.shape, part.second), numbers)
    return part.collective.name, str(part.dtype), part.device, stripped


def name_of(value: Shared) -> str:
    for name, known in _shared.items():
        if known is value:
            return name
    _shared[name := f"{_SHARED}{len(_shared)}, {value}"] = value
    return name


def _strip(value: Any, numbers: list[int]) -> Any:
    if isinstance(value, Fill):
        return _FILL + value.text
    if isinstance(value, Shared):
        return name_of(value)
    if isinstance(value, tuple):
        return tuple([_strip(entry, numbers) for entry in value])
    if value is None or isinstance(value, (str, bool)):
        return value
    numbers.append(value)
    return _INTEGER


def text_of(
    name: str, group_name: str, tag: str, options: tuple[Any, ...] | None, outlines: Sequence[Any]
) -> str:
    group = resolve_group(name, group_name)
    context = (__version__, group.rank(), group.size())
    return json.dumps([name, group.group_name, tag, options, outlines, context])


def options_of(config: Config | None) -> tuple[Any, ...] | None:
    return None if config is None else (config.transport, config.timeout, config.check)


def encode(call: Call) -> tuple[str, list[int]]:
    numbers: list[int] = []
    outlines = [outline(part, numbers) for part in call.parts]
    options = options_of(call.config)
    return text_of(call.name, call.group.group_name, call.tag, options, outlines), numbers


def decode(text: str, numbers: Sequence[int]) -> Call:
    name, group_name, tag, options, outlines, _ = json.loads(text)
    remaining, parts = iter(numbers), []
    for kind, dtype, device, stripped in outlines:
        arguments, shape, second = _restore(stripped, remaining)
        own_dtype = getattr(torch, dtype.split(".")[1])
        parts.append(Part(by_name[kind], arguments, shape, own_dtype, second, device))
    # Inputs are always captured: the compiler reuses their memory as soon as `start` returns.
    config = None
    if options is not None:
        transport, timeout, check = options
        config = dataclasses.replace(
            default_config(), transport=transport, timeout=timeout, check=check
        )
    return Call(name, resolve_group(name, group_name), tag, config, tuple(parts))


#: For a running graph, whose integers are concrete and come as a tuple.
decode_cached = functools.lru_cache(MAX_PLANS)(decode)


def _restore(value: Any, numbers: Iterator[int]) -> Any:
    if isinstance(value, list):
        return tuple([_restore(entry, numbers) for entry in value])
    if isinstance(value, str) and value.startswith(_FILL):
        return _fill(value.removeprefix(_FILL))
    if isinstance(value, str) and value.startswith(_SHARED):
        if value not in _shared:
            raise ValueError(
                "this graph uses an IndexMap or BoxMap of another process; trace it again here"
            )
        return _shared[value]
    return next(numbers) if value == _INTEGER else value


def _fill(text: str) -> Fill:
    if text in ("True", "False"):
        return Fill(text == "True", text)
    if text.lstrip("-").isdigit():
        return Fill(int(text), text)
    return Fill(complex(text) if "j" in text else float(text), text)
