"""Each differentiable call, beside the same mathematics in one process."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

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
    return rules | simulation_rules(torch, size)


def simulation_rules(torch, size):
    own, cat = WORLD.rank(), torch.cat
    rules = {}
    for exclusive in (False, True):
        rules[f"scan-{exclusive=}"] = Rule(
            lambda r: (3,),
            lambda x, k, e=exclusive: mpicoll.scan(x, "sum", WORLD, exclusive=e),
            lambda xs, ks, r, e=exclusive: sum(xs[: r + 1 - e], 0 * xs[0]),
        )
    rules["scan-premul_sum"] = Rule(
        lambda r: (4,),
        lambda x, k: mpicoll.scan(x, ReduceOp.PREMUL_SUM(k), WORLD),
        lambda xs, ks, r: sum(k * x for x, k in zip(xs[: r + 1], ks, strict=False)),
    )

    # Rank 1 owns nothing, and rank 0 needs no ghosts unless it is alone.
    owned = [(3, 0, 2, 4)[r] for r in range(size)]
    total = sum(owned)
    ghosts = [
        [(5 * i + r) % total for i in (0, 1, 2, 0)] * (r > 0 or size == 1) for r in range(size)
    ]
    index_map = mpicoll.IndexMap(owned[own], ghosts[own], WORLD)
    rules["ghost_gather"] = Rule(
        lambda r: (owned[r], 2),
        lambda x, k: mpicoll.ghost_gather(x, index_map),
        lambda xs, ks, r: cat(xs)[ghosts[r]],
    )

    def reduced_rows(xs, r, first=lambda rows: rows):
        rows = cat([first(x[:n]) for x, n in zip(xs, owned, strict=True)])
        sent = cat([x[n:] for x, n in zip(xs, owned, strict=True)])
        return rows.index_add(0, torch.tensor(np.concatenate(ghosts)).long(), sent).split(owned)[r]

    for name, first in (("", lambda rows: rows), ("-constant_rows", lambda rows: rows.detach())):
        rules[f"ghost_reduce{name}"] = Rule(
            lambda r: (owned[r] + len(ghosts[r]), 2),
            lambda x, k, f=first: mpicoll.ghost_reduce(
                f(x[: owned[own]]), x[owned[own] :], "sum", index_map
            ),
            lambda xs, ks, r, f=first: reduced_rows(xs, r, f),
        )

    # The wanted boxes overlap, nobody wants the first column, and later ranks want nothing.
    held = [np.s_[sum(owned[:r]) : sum(owned[: r + 1]), 0:3] for r in range(size)]
    wanted = [np.s_[r % 2 : total, 1 : 3 - r % 2] if r < 2 else np.s_[:0, :0] for r in range(size)]
    box_map = mpicoll.BoxMap(held[own], wanted[own] if own < 2 else None, WORLD)
    rules["redistribute"] = Rule(
        lambda r: (owned[r], 3, 2),
        lambda x, k: mpicoll.redistribute(x, box_map),
        lambda xs, ks, r: cat(xs)[wanted[r]],
    )

    dest = [np.array([(r + i * i) % size for i in range(2 * r + 1)]) for r in range(size)]
    everyone = [r for r in range(size) if r != own]

    def arrived(xs, r):
        return cat([x[torch.tensor(to == r)] for x, to in zip(xs, dest, strict=True)])

    def exchange_fields(x):
        fields = [x[:, :1], x.detach(), torch.arange(len(x)), 2 * x]
        rows, _ = mpicoll.exchange(fields, dest[own], WORLD, neighbours=everyone)
        return cat([rows[0], rows[1], rows[3]], 1)

    rules["exchange"] = Rule(
        lambda r: (len(dest[r]), 2),
        lambda x, k: mpicoll.exchange(x, torch.tensor(dest[own]), WORLD)[0],
        lambda xs, ks, r: arrived(xs, r),
    )
    rules["exchange-fields"] = Rule(
        lambda r: (len(dest[r]), 2),
        lambda x, k: exchange_fields(x),
        lambda xs, ks, r: arrived([cat([x[:, :1], x.detach(), 2 * x], 1) for x in xs], r),
    )
    for periodic, mode, corners in (
        ((True, False), "constant", True),
        ((False, True), "edge", True),
        ((False, False), "reflect", True),
        ((False, True), "symmetric", False),
        ((True, False), "keep", False),
    ):
        rules |= _halo_rules(torch, size, periodic, mode, corners)
    return rules


def _halo_rules(torch, size, periodic, mode, corners):
    """Blocks of uneven heights on a mesh of two dimensions, defined by np.pad of cell numbers."""
    grid, widths = (2, 2) if size == 4 else (size, 1), ((2, 1), (1, 2))
    mesh = mpicoll.init_device_mesh("cpu", grid, periodic=periodic)
    shapes = [(3 + r // grid[1], 3) for r in range(size)]
    ends = np.cumsum([0, *(height * width for height, width in shapes)])
    blocks = [np.arange(ends[r], ends[r + 1]).reshape(shapes[r]) for r in range(size)]
    cells = (
        np.block([blocks[r : r + grid[1]] for r in range(0, size, grid[1])]) + 1
    )  # 0 is the fill
    for axis, wraps in enumerate(periodic):
        way = "wrap" if wraps else mode.replace("keep", "constant")
        cells = np.pad(cells, [widths[axis] if x == axis else (0, 0) for x in (0, 1)], way)
    padded = []
    for r, (height, width) in enumerate(shapes):
        top, left = sum(x[0] for x in shapes[: r - r % grid[1] : grid[1]]), r % grid[1] * width
        padded.append(torch.tensor(cells[top : top + height + 3, left : left + width + 3]))
        if not corners:
            padded[r][np.ix_([0, 1, -1], [0, -2, -1])] = 0

    def exchanged(xs, ks, r):
        return torch.cat([xs[0].new_full((1,), 1.5), *(x.flatten() for x in xs)])[padded[r]]

    def folded(xs, ks, r):
        index, values = (torch.cat([x.flatten() for x in each]) for each in (padded, xs))
        totals = values.new_zeros(ends[-1] + 1).index_add(0, index, values)
        return totals[1 + ends[r] : 1 + ends[r + 1]].reshape(shapes[r])

    options = {"mode": mode, "corners": corners, "fill": 1.5}
    rules = {
        f"halo_exchange-{mode}": Rule(
            lambda r: shapes[r],
            lambda x, k: mpicoll.halo_exchange(x, widths, mesh, **options),
            exchanged,
        )
    }
    if mode == "constant":
        rules["halo_reduce"] = Rule(
            lambda r: padded[r].shape,
            lambda x, k: mpicoll.halo_reduce(x.T, widths, mesh, axes=(1, 0)).T,
            folded,
        )
        rules["halo_exchange_coalesced"] = Rule(
            lambda r: shapes[r],
            lambda x, k: torch.mul(
                *mpicoll.halo_exchange_coalesced([x, x], widths, mesh, **options)
            ),
            lambda xs, ks, r: exchanged(xs, ks, r) ** 2,
        )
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
