"""The one way in, from a call's arguments to its result, behind all entry points.

`_calls.entry` describes those. It runs with the GIL. Whatever is new or rare goes to the Python
functions that `_native.upcalls` lists.
"""

from __future__ import annotations

from mpicoll._native.kernels import arrays, buffers, keys, results
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    helper,
    objects,
    stack_bytes,
)
from mpicoll._native.layout import LAUNCH, PREPARE, PREPARE_PLAN, START_IF_PLANNED, WORD
from mpicoll._native.word_types import NO_ADDRESS, NULL, Address, Object

# The arguments of `launch`. The collective's own follow.
_SUBJECT, _INPUTS, _OUTPUTS, _GROUP, _TAG, _CONFIG, _OWN = range(7)
_USUAL_KEY_WORDS = 128


@helper
def _read_call(
    address: Address, arguments: Address, count: int, inputs: Object, outs: Object
) -> None:
    key, given = keys.key_at(address), objects(arguments)
    runtime = py.runtime()
    add = runtime.add_to_key
    key.word_count, key.operand_count, key.state = 1, 0, keys.WHOLE
    keys.add_word(address, given[_SUBJECT])
    arrays.add_integers(address, given[_INPUTS])
    arrays.add_arrays(address, inputs)
    if outs:
        arrays.add_arrays(address, outs)
        arrays.add_overlaps(address, inputs, outs)
    else:
        keys.add_word(address, 0)
    if py.type_of(given[_GROUP]) == runtime.group_type:
        keys.add_word(address, given[_GROUP])
    elif py.type_of(given[_GROUP]) == runtime.mesh_type:
        keys.add_word(address, py.mesh_key(given[_GROUP]))
    else:
        keys.call_add(add, address, given[_GROUP], keys.IN_KEY, 0)
    for position in range(_CONFIG, count):
        if given[position] == py.none():
            keys.add_word(address, 0)
        else:
            keys.call_add(add, address, given[position], keys.OPERANDS_IN_LISTS, 0)


@helper
def _make_plan(
    address: Address, arguments: Address, count: int, inputs: Object, outs: Object
) -> Object:
    key, passed = keys.key_at(address), stack_bytes((4 + count) * WORD)
    objects(passed)[0] = py.new_bytes(key.words, key.word_count * WORD * (key.state == keys.WHOLE))
    objects(passed)[1] = py.new_bytes(key.operands, key.operand_count * WORD)
    objects(passed)[2], objects(passed)[3] = inputs, outs if outs else py.none()
    for index in range(count):
        objects(passed)[4 + index] = objects(arguments)[index]
    plan = NULL
    if objects(passed)[0] and objects(passed)[1]:
        plan = py.call(py.upcalls().make_plan, passed, 4 + count, NULL)
    py.release(objects(passed)[0])
    py.release(objects(passed)[1])
    return plan


@helper
def _choose_plan(handle: Object, arguments: Address, count: int, may_plan: bool) -> bool:
    """Give the operation its plan and table, or no plan if the call needs the slow path."""
    runtime, operation = py.runtime(), py.operation_at(handle)
    here = stack_bytes(keys.KEY_BYTES + 2 * _USUAL_KEY_WORDS * WORD)
    key, spill = keys.key_at(here), NULL
    key.capacity, key.words = _USUAL_KEY_WORDS, here + keys.KEY_BYTES
    while True:
        key.operands = key.words + key.capacity * WORD
        _read_call(here, arguments, count, operation.inputs, operation.outputs)
        if max(key.word_count, key.operand_count) <= key.capacity or key.state == keys.FAILED:
            break
        py.release(spill)
        key.capacity = max(key.word_count, key.operand_count)
        spill = py.new_bytes(NO_ADDRESS, 2 * key.capacity * WORD)
        if not spill:
            return False
        key.words = py.content_of(spill)
    plan, is_sound = NULL, key.state != keys.FAILED
    if key.state == keys.WHOLE:
        keys.seal(here)
        plan = py.retained(keys.find_plan(here))
    # The slow path comes back with parts, which are planned even if they cannot be read.
    is_final = objects(arguments)[_SUBJECT] == runtime.parts_subject
    if not plan and may_plan and (key.state == keys.WHOLE or (is_sound and is_final)):
        plan = _make_plan(here, arguments, count, operation.inputs, operation.outputs)
        is_sound = plan != NULL
        if is_sound and plan != py.none():
            keys.serves(plan, key.operands, key.operand_count)
    if plan == py.none():
        py.release(plan)
    elif plan:
        operation.plan, operation.table = plan, keys.table_for(plan)
        is_sound = operation.table != NULL
        if is_sound and (py.plan_at(plan).patch_count or py.plan_at(plan).is_split):
            operation.operands = py.new_bytes(key.operands, key.operand_count * WORD)
            is_sound = operation.operands != NULL
    py.release(spill)
    return is_sound


@helper
def _callers_frame() -> Object:
    runtime = py.runtime()
    # This makes no object of the public function's own frame.
    frame = py.call_with(py.upcalls().get_frame, 1, runtime.one, NULL)
    if not frame:  # a thread runs the public function itself
        py.clear_error()
        frame = py.retained(py.current_frame())
    return frame


@helper
def note_caller(handle: Object, frame: Object) -> bool:
    """Find the user's own code from `frame`, which it releases. Only a report needs the line."""
    runtime, operation = py.runtime(), py.operation_at(handle)
    while True:
        py.release(operation.code)
        operation.code, operation.instruction = py.frame_code(frame), py.frame_instruction(frame)
        if operation.code == runtime.users_code:
            break
        names = py.frame_globals(frame)
        name = py.dict_item(names, runtime.module_name)
        is_library = py.item_of(runtime.is_library, name if name else py.none())
        py.release(is_library)
        py.release(names)
        if not is_library:
            py.release(frame)
            return False
        outer = py.frame_before(frame) if is_library == py.true() else NULL
        if not outer:
            earlier, runtime.users_code = runtime.users_code, py.retained(operation.code)
            py.release(earlier)
            break
        py.release(frame)
        frame = outer
    py.release(frame)
    return True


@helper
def _take_slow_path(entry_point: int, arguments: Address, count: int) -> Object:
    passed, number = stack_bytes((1 + count) * WORD), py.new_int(entry_point)
    objects(passed)[0] = number
    for index in range(count):
        objects(passed)[1 + index] = objects(arguments)[index]
    result = py.call(py.upcalls().slow_path, passed, 1 + count, NULL) if number else NULL
    py.release(number)
    return result


@helper
def _launch(handle: Object, entry_point: int, arguments: Address, count: int) -> Object:
    runtime, operation = py.runtime(), py.operation_at(handle)
    given = objects(arguments)
    operation.tag = py.retained(given[_TAG])
    op = given[_OWN] if count > _OWN else py.none()
    operation.inputs = arrays.as_inputs(given[_SUBJECT], given[_INPUTS], op)
    has_factor = py.type_of(op) == runtime.premultiplier_type
    if has_factor and operation.inputs and operation.inputs != py.none():
        plain = operation.inputs
        operation.inputs = py.call_with(py.upcalls().with_factors, 2, op, plain)
        py.release(plain)
    if not operation.inputs:
        return NULL
    is_list = py.type_of(given[_INPUTS]) == runtime.list_of_inputs_type
    # START_INTO and its like vouch for their outputs, so these are no part of the key.
    is_into = entry_point not in (LAUNCH, PREPARE)
    if entry_point == LAUNCH:
        has_outs = given[_OUTPUTS] != py.none()
    else:
        has_outs = entry_point == PREPARE and py.size_of(given[_OUTPUTS]) > 0
    if has_outs:
        if entry_point == LAUNCH:
            operation.outputs = arrays.as_outs(given[_OUTPUTS], is_list)
        else:
            operation.outputs = py.as_tuple(given[_OUTPUTS])
        if not operation.outputs:
            return NULL
    if entry_point == PREPARE_PLAN:
        operation.plan = py.retained(given[_SUBJECT])
        operation.table = keys.table_for(operation.plan)
    elif py.none() not in (operation.inputs, operation.outputs) and py.is_text(given[_TAG]):
        is_sound = _choose_plan(handle, arguments, count, entry_point != START_IF_PLANNED)
        if not is_sound:
            return NULL
    if not operation.plan and entry_point == START_IF_PLANNED:
        return py.retained(py.none())
    if not operation.plan:
        return _take_slow_path(entry_point, arguments, count)
    is_blocking = py.plan_at(operation.plan).is_blocking
    if is_into:
        operation.outputs = py.new_tuple(0) if is_blocking else py.as_tuple(given[_OUTPUTS])
        if not operation.outputs:
            return NULL
    elif not has_outs and not buffers.make_outputs(handle):
        return NULL
    if not (buffers.give_memory(handle) and note_caller(handle, _callers_frame())):
        return NULL
    if entry_point == LAUNCH:
        return results.lazy_results(handle, is_list)
    if entry_point in (PREPARE, PREPARE_PLAN):
        return py.retained(handle)
    return results.found_results(handle, given[_OUTPUTS]) if is_blocking else results.start(handle)


@helper
def new_operation() -> Object:
    runtime = py.runtime()
    operation, runtime.spare = runtime.spare, NULL
    return operation if operation else py.new_instance(runtime.operation_type, 0)


def launch(bound_to: Object, arguments: Address, count: int) -> Object:
    """Each entry point but LAUNCH is a built-in function that is bound to its number."""
    overflow = stack_bytes(WORD)
    entry_point = py.int_value(bound_to, overflow) if bound_to else LAUNCH
    operation = new_operation()
    result = _launch(operation, entry_point, arguments, count) if operation else NULL
    py.release(operation)
    return result
