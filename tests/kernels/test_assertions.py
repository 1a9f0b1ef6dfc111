"""The checked build stops a plan that would touch what is not its own."""

import pytest

from tests.support import jobs

_PROGRAM = """
    import numpy as np
    import mpicoll
    from mpicoll._native.layout import SEND
    from mpicoll._transports import window_lowering
    from mpicoll._transports.placement import Place

    lower = window_lowering.lower

    def lower_wrongly(steps, *arguments):
        lower(steps, *arguments)
        source, target = steps.arrays.inputs[0].place, steps.arrays.outputs[0].place
        {fault}

    mpicoll.barrier(mpicoll.WORLD)
    window_lowering.lower = lower_wrongly
    mpicoll.all_reduce(np.ones(4), "sum", mpicoll.WORLD).wait()
"""


@pytest.mark.parametrize(
    ("fault", "violation"),
    [
        ("steps.move(Place(SEND), target.plus(8), 32)", "a step reaches beyond its memory"),
        ("steps.move(source, target, 32)", "a step uses an input that its plan does not keep"),
    ],
)
def test_a_faulty_plan_is_stopped(fault, violation):
    job = jobs.run_script(_PROGRAM.format(fault=fault), ranks=1, env={"MPICOLL_ASSERTIONS": "1"})
    assert job.status
    assert f"assertion failed: {violation}" in job.stderr
