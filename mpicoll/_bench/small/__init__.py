"""Calls that are too short to be timed one at a time.

`plain_calls` and `bound_calls` are headline parts, which share `sized`. For the part `small_calls`,
`calls` lists every kind of call, `inputs` defines their names, and `loops` times them.
"""
