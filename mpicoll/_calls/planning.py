"""Checking and planning a call for which there is no plan yet."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll import _tuning
from mpicoll._arguments import check_result
from mpicoll._calls import inherited_plans, python_numbers
from mpicoll._calls.collective import Device, FixedPart, Inputs, Part
from mpicoll._calls.keys import has_long_list, with_operands
from mpicoll._calls.outs import check_fit
from mpicoll._calls.reduce_op import Premultiplier, ReduceOp
from mpicoll._config import Config, default_config
from mpicoll._engine import plan_cache
from mpicoll._engine.plan import Plan, choose_transport
from mpicoll._groups.process_group import ProcessGroup, by_name
from mpicoll._groups.resolve import resolve_group
from mpicoll._model import fusion, overflow
from mpicoll._model.dtypes import is_native
from mpicoll._model.lengths import Formulas
from mpicoll._model.pattern import Pattern, Shape, Spec
from mpicoll._process import opening
from mpicoll._transports.placement import Out

#: The subject of a launch whose arguments are a name and a tuple of Parts.
PARTS = object()
#: The name under which even a single part is fused.
BATCH = "batch"

Arrays = tuple[np.ndarray, ...]


class Piece(NamedTuple):
    """Some of a call's parts, with the indices of their inputs and of their outputs."""

    parts: tuple[Part, ...]
    inputs: list[int]
    outputs: list[int]


class Layouts(NamedTuple):
    """The arrays of a call, without their data."""

    inputs: list[Spec]
    strides: list[Shape]
    out_specs: list[Spec]
    outs: list[Out]

    @classmethod
    def read(cls, inputs: Sequence[Any], outs: Sequence[Any], operands: Iterator[Any]) -> Layouts:
        """The operands come in the order in which `kernels.arrays` adds them."""
        specs, strides = [], []
        for array in (*inputs, *outs):
            specs.append(Spec(tuple(itertools.islice(operands, array.ndim)), array.dtype))
            strides.append(tuple(itertools.islice(operands, array.ndim)))
        count = len(inputs)
        placed = [Out(own, *itertools.islice(operands, 3)) for own in strides[count:]]
        return cls(specs[:count], strides[:count], specs[count:], placed)


class Notes(NamedTuple):
    """What is needed to send a call's parts in other company."""

    name: str
    group: ProcessGroup
    parts: tuple[Part, ...]
    has_operands: bool  # whether their arguments may hold Lengths
    singles: list[Piece]
    buckets: list[Piece]
    is_crossed: bool  # whether an `out` may overlap another part's input


def check_options(call: str, tag: object, config: object) -> None:
    if not isinstance(tag, str):
        raise TypeError(
            f"{call}: tag={tag!r} must be a string; it names the call, and is no MPI tag"
        )
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"{call}: config={config!r} must be a mpicoll.Config or None")


def may_block_on_window(
    call: str, agreed: str, group: ProcessGroup, tag: str, config: Config | None
) -> bool:
    """Whether a `Blocking` pattern can serve. All ranks answer alike."""
    transport = transport_for(call, agreed, group, tag, config)
    return transport == "shm" and group._channel.topology.has_room_for_any_size


def transport_for(
    call: str,
    agreed: str,
    group: ProcessGroup,
    tag: str,
    config: Config | None,
    is_among_neighbours: bool = False,
) -> str:
    """It depends on where the ranks lie, so a group is opened here. `agreed` describes the call."""
    check_options(call, tag, config)
    if not group._channel.is_open:
        fields: Any = {"rank": group.rank(), "size": group.size(), "inputs": (), "outputs": ()}
        open_group(group, Pattern(name=call, agreed=agreed, **fields), tag, config)
    return choose_transport(group._channel, config or default_config(), call, is_among_neighbours)


def for_temporary(config: Config | None, message_bytes: int) -> Config | None:
    """For a call whose input nothing changes while it is pending, so that it needs no capture.

    Short messages are captured all the same, since one plan then serves any lengths.
    """
    is_long = message_bytes >= _tuning.UNLABELLED_BYTES
    return _without_capture(config or default_config()) if is_long else config


@functools.lru_cache
def _without_capture(config: Config) -> Config:
    return dataclasses.replace(config, copy_input=False)


def make_plan(
    key: bytes, operands: bytes, inputs: Arrays, outs: Arrays | None, *call: Any
) -> Plan | None:
    """`call` holds the arguments of `launch`. None sends it on the slow path."""
    group, tag, config = call[3:6]
    labelled = inherited_plans.label_of(key, operands, group)
    if labelled and (inherited := inherited_plans.inherit(*labelled, tag)):
        plan_cache.add(key, inherited)
        return inherited
    if not inputs or any(x.dtype.hasobject or not is_native(x.dtype) for x in inputs):
        return None
    if isinstance(group, str) and group not in by_name:
        return None  # another library's name, whose meaning may change
    if call[0] is not PARTS and has_long_list(call[6:]):
        return None
    numbers, plan = memoryview(operands).cast("q").tolist(), None
    checks = (config if isinstance(config, Config) else default_config()).check
    is_fixed = checks or isinstance(call[-1], Device)
    if key and not is_fixed and len(plan_cache.variants(key)) >= _tuning.FIXED_VARIANTS:
        # A bad call is refused below, where its message has real numbers.
        with contextlib.suppress(TypeError, ValueError, IndexError):
            plan = _plan_with_operands(Formulas(numbers), inputs, outs or (), call)
    if plan is None:
        layouts = Layouts.read(inputs, outs or (), iter(numbers))
        plan = _plan(call, layouts, Formulas(numbers, is_fixed=True), False)
    if key:
        plan_cache.add(key, plan)
    if labelled:
        inherited_plans.keep_as_model(labelled[1], plan)
    return plan


def _plan_with_operands(formulas: Formulas, inputs: Arrays, outs: Arrays, call: Any) -> Plan:
    operands: Any = iter(formulas.operands)
    layouts = Layouts.read(inputs, outs, operands)
    in_lists = operator.length_hint(operands) > 0
    arguments = [with_operands(argument, operands) for argument in call[6:]]
    return _plan((*call[:6], *arguments), layouts, formulas, in_lists)


def _plan(call: Any, layouts: Layouts, formulas: Formulas, has_operands: bool) -> Plan:
    specs, strides, out_specs, outs = layouts
    subject, given, _, given_group, tag, config, *arguments = call
    device = arguments.pop() if isinstance(call[-1], Device) else None
    if subject is PARTS:
        name, parts = arguments
    elif arguments and type(arguments[0]) is Premultiplier:
        name, parts = subject.name, without_factor(subject.parts(len(specs) // 2, *arguments))[0]
        parts = [part._replace(is_paired=True) for part in parts]
    else:
        name, parts = subject.name, subject.parts(len(specs), *arguments)
    check_options(name, tag, config)
    group = resolve_group(name, given_group)
    if subject is not PARTS and subject.reduces:
        values = given if type(given) is Inputs else (given,)
        parts = python_numbers.guarded_for_key(parts, values, group._channel.size)
    patterns, places = describe_all(name, parts, specs, group)
    if outs:
        check_fit(name, result_specs(patterns), out_specs, [out.strides for out in outs])
    if device:
        device.prepare()
    config, channel = open_group(group, patterns[0], tag, config), group._channel
    # A part without Lengths is known by its address from here on, while this plan keeps it.
    is_sent_again = not has_operands and (len(parts) > 1 or patterns[0].uniform)
    parts = tuple(_fixed(x) if is_sent_again and type(x) is not FixedPart else x for x in parts)
    singles = single_pieces(parts, patterns, places)
    buckets: dict[object, list[Piece]] = {}
    for pattern, single in zip(patterns, singles, strict=True):
        buckets.setdefault(bucket_of(pattern, group, config), []).append(single)
    if len(buckets) == 1:
        lowered = device.lowered if device else Plan.lowered
        plan = lowered(channel, fused(name, patterns), strides, config, outs)
        if config.check:
            from mpicoll._engine.check import precede_with_check  # most programs never need it

            precede_with_check(plan)
    else:
        plan = Plan.without_steps(channel, name, config)
        plan.is_split, plan.has_outs = True, bool(outs)
    if len(patterns) == 1 and joins_batches(patterns[0]):
        (plan.bucket,) = buckets
    joined, is_crossed = (
        [*map(joined_pieces, buckets.values())],
        any(x.overlaps_others for x in outs),
    )
    plan.notes = Notes(name, group, parts, has_operands, singles, joined, is_crossed)
    likes = [
        place.start if specs[place.start].dtype == output.dtype else -1
        for place, pattern in zip(places, patterns, strict=True)
        for output in result_specs([pattern])
    ]
    return plan.seal(formulas, () if plan.is_split else likes)


def single_pieces(
    parts: Sequence[Part], patterns: Sequence[Pattern], places: Sequence[slice]
) -> list[Piece]:
    ends = itertools.accumulate((len(pattern.results) for pattern in patterns), initial=0)
    return [
        Piece((part,), [*range(place.start, place.stop)], [*range(*own)])
        for part, place, own in zip(parts, places, itertools.pairwise(ends), strict=True)
    ]


def result_specs(patterns: Sequence[Pattern]) -> list[Spec]:
    return [pattern.outputs[index] for pattern in patterns for index in pattern.results]


def _fixed(part: Part) -> FixedPart:
    return plan_cache.remembered(part, lambda: FixedPart(*part))


def joined_pieces(pieces: list[Piece]) -> Piece:
    parts, inputs, outputs = (itertools.chain(*lists) for lists in zip(*pieces, strict=True))
    return Piece(tuple(parts), list(inputs), list(outputs))


def joins_batches(pattern: Pattern) -> bool:
    """Otherwise it starts alone. Equal on all ranks."""
    return pattern.uniform and bool(pattern.batch_bytes < _tuning.FUSED_INPUT_BYTES)


def without_factor(parts: tuple[Part, ...]) -> tuple[tuple[Part, ...], ReduceOp | None]:
    """The op of a premul_sum is no plain argument. A call has one op for all its parts."""
    if not (parts and parts[0].arguments and isinstance(op := parts[0].arguments[0], ReduceOp)):
        return parts, None
    return tuple([Part(part[0], (op._name, *part.arguments[1:])) for part in parts]), op


def describe_all(
    name: str, parts: Sequence[Part], specs: Sequence[Spec], group: ProcessGroup
) -> tuple[list[Pattern], list[slice]]:
    """Each part's pattern, and which of the inputs are its own. Nothing is communicated."""
    patterns: list[Pattern] = []
    places: list[slice] = []
    for part in parts:
        collective, arguments, is_paired, products_of, guard = part
        first = places[-1].stop if places else 0
        places.append(slice(first, first + part.input_count))
        spec: Any = Spec(specs[first].shape, np.dtype(products_of)) if products_of else specs[first]
        if part.input_count > 1 + is_paired:
            spec = tuple(specs[places[-1]])
        with naming_array(name, collective.name, len(patterns), len(parts)):
            pattern = collective.describe(spec, group, *arguments)
            check_result(collective.name, pattern)
        if is_paired or products_of:
            paired = frozenset([0] if is_paired else [])
            pattern = dataclasses.replace(pattern, inputs=tuple(specs[places[-1]]), paired=paired)
        patterns.append(overflow.guarded(pattern, guard) if guard else pattern)
    return patterns, places


@contextlib.contextmanager
def naming_array(name: str, inner: str, index: int, count: int) -> Iterator[None]:
    """Make an error of the collective `inner` one of the coalesced call, and say in which array."""
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        cause = str(error).removeprefix(f"{inner}: ")
        if inner == name or cause == str(error):
            raise
        raise type(error)(f"{name}: {f'array {index}: ' * (count > 1)}{cause}") from None


def fused(name: str, patterns: Sequence[Pattern]) -> Pattern:
    if len(patterns) == 1 and name != BATCH:
        return patterns[0]
    whole = fusion.fuse(name, patterns)
    # The description names only the first few members, and the peers must learn of any overflow.
    if any(pattern.agreed.startswith(overflow.TOO_LARGE) for pattern in patterns):
        return dataclasses.replace(whole, agreed=f"{overflow.TOO_LARGE}, {whole.agreed}")
    return whole


def bucket_of(pattern: Pattern, group: ProcessGroup, config: Config) -> object:
    channel = group._channel
    # A bucket is described anew on one group, and a shift depends on whether that wraps around.
    wraps = group._periodic and pattern.is_among_neighbours
    transport = choose_transport(channel, config, pattern.name, pattern.is_among_neighbours)
    kind: Hashable = (fusion.kinship(pattern), transport, config.check, wraps)
    return channel.buckets.setdefault(kind, object())


def open_group(group: ProcessGroup, pattern: Pattern, tag: str, config: Config | None) -> Config:
    """Make the group's communicator if this is its first use. Returns the Config in force."""
    config, channel = config or default_config(), group._channel
    if not channel.is_open:
        opening.open_for_call(channel, pattern, tag, config)
    return config
