"""Every small call, as source text that `loops` compiles the way `timeit` does.

A wrapper function would cost a tenth of such a call. Each statement leaves its finished result
in `out`, and may use the names of `inputs.namespace`. mpicoll makes a new result in each call.
The baselines reuse theirs, and prepare their arguments in `setup`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from mpicoll._bench.case import SUBJECT
from mpicoll._bench.part import BASELINE


@dataclass(frozen=True)
class Call:
    name: str
    ours: str
    theirs: str
    #: Runs once for each contender, untimed, and defines further names.
    setup: str = ""
    #: Other careful ways to the same result, by name. The fastest baseline counts.
    others: Mapping[str, str] = field(default_factory=dict)
    #: The name of a sequence, whose items the statements get in turn as `item`.
    feed: str = "nothing"
    in_mean: bool = True

    @property
    def statements(self) -> dict[str, str]:
        return {SUBJECT: self.ours, BASELINE: self.theirs, **self.others}


def _into(result: str, source: str = "x", *, sent_pieces: str = "1", pieces: str = "1") -> str:
    """A setup that makes `result`, and prepares it as `into` and the source as `sent`."""
    return (
        f"result = {result}; into = prepared(result, {pieces}); "
        f"sent = prepared({source}, {sent_pieces})"
    )


def _one_call(name: str, ours: str, theirs: str, setup: str = _into("zeros(8)")) -> Call:
    return Call(name, f"out = {ours}.wait()", f"{theirs}; out = result", setup)


def _reduced(name: str, arguments: str, theirs: str = "comm.Allreduce(sent, into)") -> Call:
    return _one_call(name, f"all_reduce(x, {arguments})", theirs)


def _exchanged(name: str, rows: str, dest: str, dtype: str, feed: str = "nothing") -> Call:
    def by_hand(keys: str) -> str:
        return f"""
        ordered = {rows}.take({keys}.argsort(kind='stable'))
        leaving = bincount({dest}, minlength=size); comm.Alltoall(leaving, into_got)
        counts = got.tolist(); comm.Alltoallv([ordered, leaving.tolist()], [room, counts])
        out = room[: sum(counts)], got
        """

    return Call(
        name,
        f"arrived, counts = exchange({rows}, {dest}, comm); out = arrived.wait(), counts.wait()",
        by_hand(dest),
        f"got = empty(size, int64); into_got = prepared(got, size); room = empty(most, {dtype})",
        {"radix argsort": by_hand(f"{dest}.astype(narrow)")},
        feed,
    )


_OF_PYTORCH = (
    _reduced("all_reduce", "'sum', comm"),
    _one_call(
        "all_gather_single",
        "all_gather_single(x, 0, comm)",
        "comm.Allgather(sent, into)",
        _into("empty(joined)", pieces="size"),
    ),
    _one_call(
        "reduce_scatter_single",
        "reduce_scatter_single(pieces, 'sum', 0, comm)",
        "comm.Reduce_scatter_block(sent, into)",
        _into("empty(8)", "pieces", sent_pieces="size"),
    ),
    _one_call(
        "all_to_all_single",
        "all_to_all_single(pieces, None, None, comm)",
        "comm.Alltoall(sent, into)",
        _into("empty(joined)", "pieces", sent_pieces="size", pieces="size"),
    ),
    _one_call(
        "broadcast", "broadcast(x, 0, comm)", "comm.Bcast(into)", _into("empty(8) if rank else x")
    ),
    _one_call(
        "permute_tensor",
        "permute_tensor(x, rotation, comm)",
        "comm.Sendrecv(sent, after, 0, into, before)",
    ),
    # The baselines keep three arrays as the rows of one, and so need one call and no packing.
    Call(
        "all_reduce_coalesced",
        "out = wait_tensors(all_reduce_coalesced(three, 'sum', comm))",
        "comm.Allreduce(sent, into); out = rows",
        _into("empty((3, 8))", "stack(three)") + "; rows = list(result)",
    ),
    Call(
        "all_gather_single_coalesced",
        "out = wait_tensors(all_gather_single_coalesced(three, comm))",
        "comm.Allgather(sent, into); joint[...] = by_array; out = rows",
        _into("empty((size, 3, 8))", "stack(three)", pieces="size")
        + "; by_array = result.swapaxes(0, 1); joint = by_array.copy()"
        + "; rows = list(joint.reshape(3, -1))",
    ),
    Call(
        "reduce_scatter_single_coalesced",
        "out = wait_tensors(reduce_scatter_single_coalesced(three_pieces, 'sum', dims, comm))",
        "packed[...] = by_rank; comm.Reduce_scatter_block(sent, into); out = rows",
        "by_rank = stack(three_pieces).reshape(3, size, 8).swapaxes(0, 1); "
        + "packed = by_rank.copy(); "
        + _into("empty((3, 8))", "packed", sent_pieces="size")
        + "; rows = list(result)",
    ),
)

_FOR_SIMULATIONS = (
    _one_call(
        "all_to_all",
        "all_to_all(slab, 1, 0, comm)",
        "packed[...] = by_rank; comm.Alltoall(sent, into)",
        "by_rank = slab.reshape(2, size, 4).swapaxes(0, 1); packed = by_rank.copy(); "
        + _into("empty((2 * size, 4))", "packed", sent_pieces="size", pieces="size"),
    ),
    _exchanged("exchange", "x", "dest", "float64"),
    Call(
        "exchange_columns",
        "arrived, got = exchange(columns, owners, comm); wait_tensors(arrived); out = got.wait()",
        "arrived, got = exchange(particles, owners, comm); arrived.wait(); out = got.wait()",
        in_mean=False,  # since its baseline is mpicoll too
    ),
    _one_call("shift", "shift(x, 1, ring)", "ring.Sendrecv(sent, after, 0, into, before)"),
    _one_call("scan", "scan(x, 'sum', comm)", "comm.Scan(sent, into)"),
    _one_call(
        "reduce",
        "reduce(x, 'sum', 0, comm)",
        "comm.Reduce(sent, into)",
        _into("empty(0 if rank else 8)"),
    ),
    _one_call(
        "gather",
        "gather(x, 0, 0, comm)",
        "comm.Gather(sent, into)",
        _into("empty(0 if rank else joined)", pieces="size"),
    ),
    _one_call(
        "scatter",
        "scatter(pieces, 0, 0, comm)",
        "comm.Scatter(sent, into)",
        _into("empty(8)", "pieces", sent_pieces="size"),
    ),
    Call(
        "exact_sum",
        "out = float(exact_sum(wide, comm))",
        "comm.Allgather(sent, into); out = fsum(result.tolist())",
        _into("empty(joined)", "wide", pieces="size"),
    ),
    Call(
        "all_reduce_loc",
        "a, b = all_reduce_loc(x, rank, 'min', comm); out = a.wait(), b.wait()",
        """
        value[...] = x; index.fill(rank)
        comm.Allreduce(IN_PLACE, into, MINLOC); out = value, index
        """,
        """
        pairs = empty(8, pair); value = pairs['value']; index = pairs['index']
        into = buffer(pairs), 8, DOUBLE_INT
        """,
    ),
    Call("barrier", "out = barrier(comm)", "out = comm.Barrier()"),
)

_FOR_TIME_LOOPS = (
    _one_call(
        "halo_exchange",
        "halo_exchange(x, 1, ring)",
        "ring.Sendrecv(*onwards); ring.Sendrecv(*backwards)",
        """
        result = pad(x, 1)
        onwards = prepared(result[-2:-1]), after, 0, prepared(result[:1]), before
        backwards = prepared(result[1:2]), before, 0, prepared(result[-1:]), after
        """,
    ),
    Call(
        "halo_exchange_coalesced",
        "out = wait_tensors(halo_exchange_coalesced(three, 1, ring))",
        "ring.Sendrecv(*onwards); ring.Sendrecv(*backwards); out = fields",
        """
        cells = pad(stack(three), ((0, 0), (1, 1))).T.copy(); fields = list(cells.T)
        onwards = prepared(cells[-2]), after, 0, prepared(cells[0]), before
        backwards = prepared(cells[1]), before, 0, prepared(cells[-1]), after
        """,
    ),
    Call(
        "halo_reduce",
        "out = halo_reduce(ten, 1, ring).wait()",
        """
        ring.Sendrecv(*onwards); ring.Sendrecv(*backwards)
        add(rim, edges, new_rim); out = result
        """,
        """
        result = ten[1:-1].copy(); rim = ten[1:-1:7]; new_rim = result[::7]; edges = empty(2)
        onwards = prepared(ten[-1:]), after, 0, prepared(edges[:1]), before
        backwards = prepared(ten[:1]), before, 0, prepared(edges[1:]), after
        """,
    ),
    _one_call(
        "ghost_gather",
        "ghost_gather(x, index_map)",
        "comm.Sendrecv((x[shared_rows], 4, DOUBLE), before, 0, into, after)",
        _into("empty(4)"),
    ),
    Call(
        "ghost_reduce",
        "out = ghost_reduce(x, four, 'sum', index_map).wait()",
        """
        comm.Sendrecv(sent, after, 0, into, before)
        total[shared_rows] = x[shared_rows] + result; out = total
        """,
        _into("empty(4)", "four") + "; total = x.copy()",
    ),
    _one_call(
        "redistribute",
        "redistribute(x, box_map)",
        "comm.Sendrecv(sent, before, 0, into, after)",
        _into("empty(4)", "x[2:6]"),
    ),
    Call(
        "exchange_neighbours",
        "out = exchange(x, near_dest, ring, neighbours=neighbours)[0].wait()",
        """
        parts = {rank: x[near_dest == rank]}
        for to, source, inbox, into in inboxes:
            ring.Sendrecv(x[near_dest == to], to, 0, into, source, 0, status)
            parts[source] = inbox[: status.Get_count(DOUBLE)]
        out = concatenate([parts[source] for source in near_ranks])
        """,
        "inboxes = [(*route, box, prepared(box)) for route, box in zip(routes, empty((2, 8)))]",
    ),
)

_OBJECTS = tuple(
    Call(f"{name}_object", f"out = {name}_object({arguments}, comm)", f"out = comm.{theirs}")
    for name, arguments, theirs in (
        ("broadcast", "settings, 0", "bcast(settings)"),
        ("all_gather", "settings", "allgather(settings)"),
        ("gather", "settings, 0", "gather(settings)"),
        ("scatter", "settings_for_each, 0", "scatter(settings_for_each)"),
        ("all_to_all", "settings_for_each", "alltoall(settings_for_each)"),
    )
)

_NUMBERS = (
    *(
        Call(
            name,
            f"out = {kind}(all_reduce({value}, 'sum', comm))",
            f"cell[0] = {value}; comm.Allreduce(IN_PLACE, into); out = cell[0]",
            f"result = empty(1, {kind}); into = prepared(result); cell = result.data",
        )
        for name, kind, value in (
            ("python_float", "float", "number"),
            ("python_int", "int", "integer"),
        )
    ),
    Call(
        "batch",
        """
        with batch():
            a = all_reduce(number, 'sum', comm)
            b = all_reduce(second, 'sum', comm)
            c = all_reduce(third, 'sum', comm)
        out = float(a), float(b), float(c)
        """,
        """
        cells[0], cells[1], cells[2] = number, second, third
        comm.Allreduce(IN_PLACE, into); out = cells.tolist()
        """,
        _into("empty(3)") + "; cells = result.data",
    ),
)

_VARIANTS = (
    _reduced("group_list", "'sum', ranks"),
    _reduced("group_mesh_dim", "'sum', (torus, 'y')", "column.Allreduce(sent, into)"),
    _reduced("op_max", "'max', comm", "comm.Allreduce(sent, into, MAX)"),
    _reduced(
        "premul_sum",
        "ReduceOp.PREMUL_SUM(number), comm",
        "multiply(x, number, result); comm.Allreduce(IN_PLACE, into)",
    ),
    _reduced("tag", "'sum', comm, 'residual'"),
    _one_call(
        "strided",
        "all_reduce(strided, 'sum', comm)",
        "result[...] = strided; comm.Allreduce(IN_PLACE, into)",
    ),
    _one_call(
        "uneven_sizes",
        "all_gather_single(uneven, 0, comm, sizes=sizes)",
        "comm.Allgatherv(sent, into)",
        "result = empty(total); into = buffer(result), sizes, DOUBLE; sent = prepared(uneven)",
    ),
)

_NEW_LENGTHS = (
    Call(
        "new_lengths_all_reduce",
        "out = all_reduce(item, 'sum', comm).wait()",
        "out = room[: len(item)]; comm.Allreduce(item, out)",
        "room = empty(most, float32)",
        feed="same_on_all_ranks",
    ),
    _exchanged("new_lengths_exchange", "item[0]", "item[1]", "float32", "rows_and_dests"),
    Call(
        "new_lengths_all_gather",
        "out = all_gather_single(item, 0, comm, sizes='auto').wait()",
        """
        result[rank] = len(item); comm.Allgather(IN_PLACE, into); counts = result.tolist()
        out = room[: sum(counts)]; comm.Allgatherv(item, [out, counts])
        """,
        _into("empty(size, int64)", pieces="size") + "; room = empty(most, float32)",
        feed="own_to_each_rank",
    ),
)

_MPI_TRANSPORT = Call(
    "mpi_transport",
    "out = all_reduce(x, 'sum', comm, config=over_mpi).wait()",
    "comm.Iallreduce(sent, into).Wait(); out = result",
    _into("empty(8)"),
    in_mean=False,
)

CALLS = {
    call.name: call
    for call in (
        *_OF_PYTORCH,
        *_FOR_SIMULATIONS,
        *_FOR_TIME_LOOPS,
        *_OBJECTS,
        *_NUMBERS,
        *_NEW_LENGTHS,
        *_VARIANTS,
        _MPI_TRANSPORT,
    )
}
