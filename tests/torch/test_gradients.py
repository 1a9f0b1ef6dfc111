import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp
from tests.conformance import cases
from tests.torch import rules

pytestmark = pytest.mark.mpi
on_two = pytest.mark.ranks(2)


def _tensor(torch, recorded):
    values = torch.tensor(cases.to_numpy(recorded).astype(complex))
    dtype = getattr(torch, recorded["dtype"])
    return (values if dtype.is_complex else values.real).to(dtype)


WITH_GRADIENTS = [
    pytest.param(case, id=case["id"], marks=pytest.mark.ranks(case["world"]))
    for case in cases.CASES
    if "grad_inputs" in case
]


@pytest.mark.parametrize("case", WITH_GRADIENTS)
def test_gradient_equals_pytorchs(torch, case, rank, config):
    inputs, outputs, upstream, expected = (
        [_tensor(torch, recorded) for recorded in case[field][rank]]
        for field in ("inputs", "outputs", "grad_outputs", "grad_inputs")
    )
    results = cases.call(case, [x.requires_grad_() for x in inputs], rank, config=config)
    found = torch.autograd.grad(results, inputs, upstream)
    torch.testing.assert_close(mpicoll.wait_tensors(results), outputs, rtol=0, atol=0)
    torch.testing.assert_close(list(found), expected, rtol=0, atol=0)


@on_two
def test_no_gradient_case_is_missing():
    assert len(WITH_GRADIENTS) == 39


@pytest.mark.ranks(1, 2, 3, 4)
def test_every_rule_agrees_with_one_process(torch, rng, size):
    rules.check(torch, rng, rules.all_rules(torch, size))


@pytest.mark.ranks(3)
def test_complex_gradients(torch, rng, size):
    unordered = {
        name: rule
        for name, rule in rules.all_rules(torch, size).items()
        if not name.endswith(("min", "max", "all_reduce_coalesced"))
    }
    rules.check(torch, rng, unordered, dtype=complex)


@pytest.mark.ranks(3)
def test_second_derivatives(torch, rng, size):
    for name, rule in rules.all_rules(torch, size).items():
        rules.check(torch, rng, {name: rule}, order=2)


@on_two
def test_lengths_that_were_found_out_serve_the_backward_pass(torch, rank):
    x = torch.ones(rank + 1, requires_grad=True)
    (mpicoll.all_gather_single(x, 0, WORLD, sizes="auto") @ torch.arange(3.0)).backward()
    assert x.grad.tolist() == [[0], [2, 4]][rank]


@on_two
def test_the_gradient_of_a_scan_keeps_small_terms_beside_large_ones(torch, rank):
    x = torch.ones(2, requires_grad=True)
    mpicoll.scan(x, "sum", WORLD).backward(torch.tensor([[1e30, np.inf], [1.0, 1.0]][rank]))
    assert torch.equal(x.grad, torch.tensor([[1e30, np.inf], [1.0, 1.0]][rank]))


@on_two
def test_halos_of_changing_lengths_and_half_precision(torch, config, rank):
    line = mpicoll.init_device_mesh("cpu", (2,))
    for n in (*range(4, 12), 40_000):  # from the fifth, the lengths are operands of one plan
        x = torch.ones(n, 2, dtype=torch.bfloat16, requires_grad=True)
        mpicoll.halo_exchange(x, 2, line, mode="edge", config=config).sum().backward()
        assert x.grad[:, 1].tolist() == [3, *[1] * (n - 3), 2, 2][:: 1 - 2 * rank]


@on_two
def test_the_ranks_and_counts_of_an_exchange_may_be_overwritten_before_backward(torch, rank):
    x, dest = torch.ones(3, requires_grad=True), torch.tensor([1, 0, 1])
    rows, counts = mpicoll.exchange(x, dest, WORLD)
    dest.zero_(), counts.zero_()
    (rows * (rank + 1)).sum().backward()
    assert x.grad.tolist() == [2, 1, 2]


@on_two
def test_a_nan_takes_the_gradient_of_a_maximum(torch, rank):
    x = torch.tensor([[1.0, 1.0], [np.nan, 0.0]][rank], requires_grad=True)
    mpicoll.all_reduce(x, "max", WORLD).backward(torch.ones(2))
    assert x.grad.tolist() == [[0, 2], [2, 0]][rank]


@on_two
def test_input_factor_and_result_may_be_overwritten_before_backward(torch, rank):
    x, k = (torch.tensor([value + rank], requires_grad=True) for value in (2.0, 5.0))
    for op in ("max", "premul_sum", "array_factor"):
        own, factor, array = x * 1, k * 1, np.array([rank + 7.0])
        ops = {
            "premul_sum": ReduceOp.PREMUL_SUM(factor),
            "array_factor": ReduceOp.PREMUL_SUM(array),
        }
        result = mpicoll.all_reduce(own, ops.get(op, op), WORLD)
        own.zero_(), factor.zero_(), array.fill(0), result.add_(1)
        found = torch.autograd.grad(result, (x, k), materialize_grads=True)
        expected = {
            "max": [2 * rank, 0],
            "premul_sum": [10 + 2 * rank, 4 + 2 * rank],
            "array_factor": [14 + 2 * rank, 0],
        }
        assert [g.item() for g in found] == expected[op]


@on_two
def test_the_awaited_tensor_shares_the_lazy_ones_history(torch):
    x = torch.ones(2, requires_grad=True)
    lazy = mpicoll.all_reduce(x, "sum", WORLD)
    plain = lazy.wait()
    assert type(plain) is torch.Tensor
    plain.mul_(3)
    lazy.sum().backward()
    assert type(x.grad) is torch.Tensor
    assert x.grad.tolist() == [6, 6]


@on_two
def test_batch_in_the_forward_and_around_the_backward_pass(torch):
    x = torch.ones(2, requires_grad=True)
    with mpicoll.batch():
        first, second = (mpicoll.all_reduce(x * k, "sum", WORLD) for k in (1, 10))
        with pytest.raises(mpicoll.CollectiveError, match="inside the batch"):
            first.sum()
    with mpicoll.batch():
        (first + second).sum().backward()
    assert x.grad.tolist() == [22, 22]


@on_two
def test_calls_without_a_gradient_raise(torch, rank):
    line = mpicoll.init_device_mesh("cpu", (2,))
    x, rows = torch.ones(2, requires_grad=True), mpicoll.IndexMap(2, [0, 3], WORLD)
    for call in (
        lambda: mpicoll.scan(x, "max", WORLD),
        lambda: mpicoll.halo_reduce(x.repeat(2), 1, line, reduceOp="min"),
        lambda: mpicoll.ghost_reduce(x.detach(), x, "max", rows),
        lambda: mpicoll.exact_sum(x, WORLD),
        lambda: mpicoll.all_reduce_loc(x, rank, "max", WORLD)[0],
    ):
        with pytest.raises(TypeError, match=r"has no gradient.*detach"):
            call()
        with torch.no_grad():
            assert not call().wait().requires_grad


@on_two
def test_function_transforms_are_refused(torch):
    with pytest.raises(TypeError, match=r"torch\.func transforms"):
        torch.func.grad(lambda x: mpicoll.all_reduce(x, "sum", WORLD))(torch.ones(()))


@on_two
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_forward_mode_tangent_is_not_dropped(torch):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(TypeError, match="forward-mode"):
        mpicoll.all_reduce(forward_ad.make_dual(torch.ones(2), torch.ones(2)), "sum", WORLD)
