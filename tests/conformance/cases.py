"""The cases in cases.jsonl, recorded from PyTorch 2.13's functional collectives on gloo.

A line holds one case. `inputs[r]` and `outputs[r]` list the tensors of world rank r; cases with
gradients add `grad_outputs` and `grad_inputs`. Split sizes are listed for each world rank.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

import mpicoll

CASES = [
    json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()
]

#: Results are exact, except that PyTorch rounds an average more than once.
AVG_RTOL = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-6, "float64": 1e-14, "complex64": 1e-6}


def to_numpy(tensor):
    name, data = tensor["dtype"], tensor["data"]
    if name == "complex64":
        data = [complex(*pair) for pair in data]
    return np.array(data, ml_dtypes.bfloat16 if name == "bfloat16" else name).reshape(
        tensor["shape"]
    )


def group_of(case, members=None):
    """`members` lists the world ranks that play the case's ranks, if the world is larger."""
    group = case["group"]
    if group["kind"] == "world":
        return members or mpicoll.WORLD
    ranks = np.array(members or range(case["world"]))
    if group["kind"] == "ranks2d":
        return ranks[np.array(group["ranks"])].tolist()
    mesh = mpicoll.DeviceMesh("cpu", ranks.reshape(group["shape"]))
    return (mesh, group["dim"]) if group["kind"] == "mesh_dim" else mesh


def call(case, inputs, rank, members=None, **options):
    """The case's collective on this rank's `inputs`, with the results always in a list."""
    arguments = {
        name: value[rank] if name.endswith("split_sizes") and value else value
        for name, value in case["args"].items()
    }
    function, coalesced = getattr(mpicoll, case["op"]), case["op"].endswith("coalesced")
    results = function(
        inputs if coalesced else inputs[0], **arguments, group=group_of(case, members), **options
    )
    return results if coalesced else [results]


def assert_matches(case, result, recorded):
    expected = to_numpy(recorded)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), case["id"]
    rtol = AVG_RTOL[recorded["dtype"]] if case["args"].get("reduceOp") == "avg" else 0
    np.testing.assert_allclose(
        result.astype(complex), expected.astype(complex), rtol, err_msg=case["id"]
    )
