"""From a request on a NumPy array to a cached plan and the inputs to start it with."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from mpicoll import _tuning
from mpicoll._calls.reduce_op import factor_for
from mpicoll._calls.request import Request, call_name
from mpicoll._config import Config, default_config
from mpicoll._diagnosis import reports
from mpicoll._engine.plan import Plan, fused_plan
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._model.pattern import Pattern, Reduction, Spec
from mpicoll._native.memory import pool
from mpicoll._process import opening
from mpicoll._transports.copies import c_strides

Planned = TypeVar("Planned")


class Checked(NamedTuple):
    """A request that has passed every check that needs no communication."""

    key: Hashable
    planned: Plan | Pattern  # a Pattern, until a plan for `key` exists
    inputs: tuple[np.ndarray, ...]


def check_options(call: str, tag: object, config: object) -> None:
    if not isinstance(tag, str):
        raise TypeError(f"{call}: tag={tag!r} must be a string; it is a label, not an MPI tag")
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"{call}: config={config!r} must be a mpicoll.Config or None")


def check(request: Request, group: ProcessGroup, config: Config | None) -> Checked:
    describe, array, arguments, premultiplier = request
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    inputs: tuple[np.ndarray, ...] = (array,)
    options = None if config is None else config._key
    key: Hashable = (describe, arguments, array.shape, array.strides, array.dtype, options)
    if premultiplier is not None:
        inputs = _premultiplied(
            call_name(describe), array, factor_for(call_name(describe), premultiplier, array.dtype)
        )
        key = (key, len(inputs))
    if plan := group._plans.get(key):
        return Checked(key, plan, inputs)
    pattern = describe(Spec(array.shape, array.dtype), group, *arguments)
    if premultiplier is not None:
        pattern = with_premultiplied_inputs(pattern, [Spec(x.shape, x.dtype) for x in inputs])
    return Checked(key, pattern, inputs)


def with_premultiplied_inputs(pattern: Pattern, inputs: Sequence[Spec]) -> Reduction:
    """A premul_sum of either (array, 0-d factor), or one array that holds the products."""
    assert isinstance(pattern, Reduction)
    scaled = frozenset([0] if len(inputs) == 2 else [])
    return dataclasses.replace(pattern, inputs=tuple(inputs), scaled=scaled)


def check_factor_shape(call: str, factor: tuple[int, ...], shape: tuple[int, ...]) -> None:
    if len(factor) > len(shape) or any(
        k not in (1, n) for k, n in zip(factor[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"{call}: the factor of PREMUL_SUM has shape {factor}, "
            f"but must broadcast to the input's shape {shape}"
        )


def _premultiplied(call: str, array: np.ndarray, factor: np.ndarray) -> tuple[np.ndarray, ...]:
    """A scalar is applied while the input is captured. An array is applied here."""
    if factor.ndim:
        check_factor_shape(call, factor.shape, array.shape)
    if factor.size == 1:
        return array, factor.reshape(()) if factor.ndim else factor
    product = pool.allocator(array.shape, accumulation_dtype(array.dtype))()
    with np.errstate(all="ignore"):
        return (np.multiply(array, factor, out=product, dtype=product.dtype),)


def open_group(group: ProcessGroup, pattern: Pattern, tag: str, config: Config | None) -> Config:
    """Make the group's communicator if this is its first use. Returns the Config in force."""
    config, channel = config or default_config(), group._channel
    if not channel.is_open:
        headline = reports.headline(pattern.name, tag, channel)
        opening.open_channel(channel, config.timeout, headline, pattern.description)
    return config


def plan_for(checked: Checked, group: ProcessGroup, tag: str, config: Config | None) -> Plan:
    key, planned, inputs = checked
    if isinstance(planned, Plan):
        return planned
    plan: Plan | None = group._plans.get(key)
    if plan:  # made for an earlier array of the same coalesced call
        return plan
    config = open_group(group, planned, tag, config)
    plan = Plan(group._channel, planned, [array.strides for array in inputs], config)
    return remember(group, key, plan)


def plan_fusion(name: str, members: Sequence[Plan], group: ProcessGroup, copied: bool) -> Plan:
    """`copied` says that the inputs are C-ordered copies of those that the members expect."""
    key = (name, copied, *members)
    plan: Plan | None = group._plans.get(key)
    if plan:
        return plan
    strides = [
        c_strides(spec.shape, spec.dtype.itemsize) if copied else own
        for member in members
        for spec, own in zip(member.pattern.inputs, member.strides, strict=True)
    ]
    return remember(group, key, fused_plan(name, members, strides))


def remember(group: ProcessGroup, key: Hashable, plan: Planned) -> Planned:
    if len(group._plans) >= _tuning.MAX_PLANS:
        group._plans.clear()
    group._plans[key] = plan
    return plan
