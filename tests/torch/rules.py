"""Each differentiable call, beside the same mathematics in one process."""

from collections.abc import Callable
from typing import NamedTuple

import mpicoll
from mpicoll import WORLD, ReduceOp


class Rule(NamedTuple):
    shape: Callable  # of a rank's input
    call: Callable  # of this rank's input and factor
    definition: Callable  # of all inputs, all factors, and a rank


def all_rules(torch, size):
    own, last = WORLD.rank(), size - 1
    uneven = [(2, 0, 3, 1)[r] for r in range(size)]
    other = [r + 1 for r in range(size)]
    rows = [[(s + 2 * t) % 3 for t in range(size)] for s in range(size)]  # from s to t
    columns = [row[own] for row in rows]
    rotation = [(r + 1) % size for r in range(size)]
    ring = mpicoll.init_device_mesh("cpu", (size,), periodic=True)
    cat, stack = torch.cat, torch.stack

    def nothing(xs):
        return xs[0].flatten()[:0]

    def alike(*shape):
        return lambda r: shape

    reduced = {
        "sum": lambda xs, ks: stack(xs).sum(0),
        "avg": lambda xs, ks: stack(xs).mean(0),
        "min": lambda xs, ks: stack(xs).amin(0),
        "max": lambda xs, ks: stack(xs).amax(0),
        "product": lambda xs, ks: stack(xs).prod(0),
        "premul_sum": lambda xs, ks: sum(k * x for x, k in zip(xs, ks, strict=True)),
    }

    def reductions(name, fold):
        def op(k):
            return ReduceOp.PREMUL_SUM(k) if name == "premul_sum" else name

        return {
            f"all_reduce-{name}": Rule(
                alike(3, 4),
                lambda x, k: mpicoll.all_reduce(x, op(k), WORLD),
                lambda xs, ks, r: fold(xs, ks),
            ),
            f"reduce_scatter-{name}": Rule(
                alike(sum(uneven), 4),
                lambda x, k: mpicoll.reduce_scatter_single(x, op(k), -2, WORLD, sizes=uneven),
                lambda xs, ks, r: fold(xs, ks).split(uneven)[r],
            ),
            f"reduce-{name}": Rule(
                alike(3, 4),
                lambda x, k: mpicoll.reduce(x, op(k), last, WORLD),
                lambda xs, ks, r: fold(xs, ks) if r == last else nothing(xs),
            ),
        }

    rules = {
        "all_reduce-rank_factor": Rule(
            alike(3),
            lambda x, k: mpicoll.all_reduce(x, ReduceOp.PREMUL_SUM(own + 0.5), WORLD),
            lambda xs, ks, r: sum((s + 0.5) * x for s, x in enumerate(xs)),
        ),
        "all_reduce_coalesced": Rule(
            alike(3, 4),
            lambda x, k: cat(mpicoll.all_reduce_coalesced([x, x.detach(), x[:1]], "max", WORLD)),
            lambda xs, ks, r: cat([m := stack(xs).amax(0), m.detach(), m[:1]]),
        ),
        "all_reduce_coalesced-premul_sum": Rule(
            alike(3, 4),
            lambda x, k: cat(
                mpicoll.all_reduce_coalesced([x, x.detach()], ReduceOp.PREMUL_SUM(k), WORLD)
            ),
            lambda xs, ks, r: sum(k * cat([x, x.detach()]) for x, k in zip(xs, ks, strict=True)),
        ),
        "reduce_scatter_coalesced": Rule(
            alike(size, size),
            lambda x, k: torch.mm(
                *mpicoll.reduce_scatter_single_coalesced([x, x], "avg", [0, 1], WORLD)
            ),
            lambda xs, ks, r: (m := stack(xs).mean(0))[r : r + 1] @ m[:, r : r + 1],
        ),
        "all_gather-0d": Rule(
            alike(),
            lambda x, k: mpicoll.all_gather_single(x, 0, WORLD),
            lambda xs, ks, r: stack(xs),
        ),
        "all_gather-uneven": Rule(
            lambda r: (2, uneven[r]),
            lambda x, k: mpicoll.all_gather_single(x, -1, WORLD, sizes=uneven),
            lambda xs, ks, r: cat(xs, 1),
        ),
        "all_gather_coalesced": Rule(
            alike(2, 2),
            lambda x, k: cat(mpicoll.all_gather_single_coalesced([x, x.T], WORLD)),
            lambda xs, ks, r: cat([*xs, *(x.T for x in xs)]),
        ),
        "gather": Rule(
            lambda r: (2, uneven[r]),
            lambda x, k: mpicoll.gather(x, 1, last, WORLD, sizes=uneven),
            lambda xs, ks, r: cat(xs, 1) if r == last else nothing(xs),
        ),
        "scatter": Rule(
            alike(2, sum(uneven)),
            lambda x, k: mpicoll.scatter(x, 1, 0, WORLD, sizes=uneven),
            lambda xs, ks, r: xs[0].split(uneven, 1)[r],
        ),
        "broadcast": Rule(
            alike(3),
            lambda x, k: mpicoll.broadcast(x, last, WORLD),
            lambda xs, ks, r: xs[last],
        ),
        "all_to_all_single": Rule(
            lambda r: (sum(rows[r]), 2),
            lambda x, k: mpicoll.all_to_all_single(x, columns, rows[own], WORLD),
            lambda xs, ks, r: cat([x.split(rows[s])[r] for s, x in enumerate(xs)]),
        ),
        "all_to_all": Rule(
            alike(2, 2 * size),
            lambda x, k: mpicoll.all_to_all(x, 1, 0, WORLD),
            lambda xs, ks, r: cat([x.chunk(size, 1)[r] for x in xs]),
        ),
        "all_to_all-uneven": Rule(
            lambda r: (other[r], sum(uneven)),
            lambda x, k: mpicoll.all_to_all(x, 1, 0, WORLD, split_sizes=uneven, concat_sizes=other),
            lambda xs, ks, r: cat([x.split(uneven, 1)[r] for x in xs]),
        ),
        "all_to_all-one_dim": Rule(
            alike(sum(uneven)),
            lambda x, k: mpicoll.all_to_all(x, 0, 0, WORLD, split_sizes=uneven),
            lambda xs, ks, r: cat([x.split(uneven)[r] for x in xs]),
        ),
        "permute_tensor": Rule(
            alike(2, 3),
            lambda x, k: mpicoll.permute_tensor(x, rotation, WORLD),
            lambda xs, ks, r: xs[r - 1],
        ),
        "shift-periodic": Rule(
            alike(3),
            lambda x, k: mpicoll.shift(x, 1, ring),
            lambda xs, ks, r: xs[r - 1],
        ),
        "shift-filled": Rule(
            alike(3),
            lambda x, k: mpicoll.shift(x, 1, WORLD, fill=-2.5),
            lambda xs, ks, r: xs[r - 1] if r else 0 * xs[0] - 2.5,
        ),
    }
    for name, fold in reduced.items():
        rules |= reductions(name, fold)
    return rules


def check(torch, rng, rules, prepare=lambda function: function, dtype=None, order=1):
    """Compare results and derivatives of the sum of all ranks' losses. Runs as one function."""
    own, size = WORLD.rank(), WORLD.size()

    def draw(shape):  # few values, so that there are ties and zeros
        values = torch.tensor(rng.integers(-2, 3, (2, *shape)), dtype=torch.float64)
        return (torch.complex(*values) if dtype is complex else values[0]).requires_grad_()

    def derivatives(results, weights, inputs):
        loss = sum(((y * w).real ** order).sum() for y, w in zip(results, weights, strict=True))
        options = {"allow_unused": True, "materialize_grads": True}
        found = torch.autograd.grad(loss, inputs, create_graph=order > 1, **options)
        if order > 1:
            found = torch.autograd.grad(sum((g**2).sum() for g in found), inputs, **options)
        return found

    xs = {name: [draw(rule.shape(r)) for r in range(size)] for name, rule in rules.items()}
    ks = {name: [draw((4,)) for _ in range(size)] for name in rules}
    calls = [rule.call for rule in rules.values()]

    def everything(inputs, factors):
        return [call(x, k) for call, x, k in zip(calls, inputs, factors, strict=True)]

    inputs, factors = ([every[own] for every in table.values()] for table in (xs, ks))
    results = prepare(everything)(inputs, factors)
    weights, expected = [], []
    for (name, rule), result in zip(rules.items(), results, strict=True):
        defined = [rule.definition(xs[name], ks[name], r) for r in range(size)]
        torch.testing.assert_close(mpicoll.wait_tensor(result), defined[own], msg=_about(name))
        drawn = [draw(y.shape).detach() for y in defined]
        expected.append(derivatives(defined, drawn, [*xs[name], *ks[name]])[own::size])
        weights.append(drawn[own])
    found = derivatives(results, weights, [*inputs, *factors])
    for index, name in enumerate(rules):
        torch.testing.assert_close(found[index :: len(rules)], expected[index], msg=_about(name))


def _about(name):
    return lambda message: f"{name}: {message}"
