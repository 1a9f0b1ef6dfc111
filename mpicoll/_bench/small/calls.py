"""Every small call, as source text that `loops` compiles the way `timeit` does.

A wrapper function would cost a tenth of such a call. Each statement leaves its finished result
in `out`, and may use the names of `inputs.namespace`.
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
    #: Other careful ways to the same result, by name. The fastest baseline counts.
    others: Mapping[str, str] = field(default_factory=dict)
    #: The name of a sequence, whose items the statements get in turn as `item`.
    feed: str = "nothing"
    #: For results whose rounding depends on the order of the ranks.
    rtol: float = 0.0
    in_mean: bool = True

    @property
    def statements(self) -> dict[str, str]:
        return {SUBJECT: self.ours, BASELINE: self.theirs, **self.others}


def _reduced(
    name: str, op: str = "'sum'", mpi_op: str = "", group: str = "WORLD", comm: str = "comm"
) -> Call:
    arguments = f"x, out, {mpi_op}" if mpi_op else "x, out"
    return Call(
        name,
        f"out = all_reduce(x, {op}, {group}).wait()",
        f"out = empty(8); {comm}.Allreduce({arguments})",
        rtol=1e-12 if mpi_op == "PROD" else 0.0,
    )


def _exchanged(name: str, rows: str, dest: str, dtype: str, feed: str = "nothing") -> Call:
    def by_hand(keys: str) -> str:
        return f"""
        ordered = {rows}.take({keys}.argsort(kind='stable'))
        sent = bincount({dest}, minlength=size); got = empty(size, int64)
        comm.Alltoall(sent, got)
        counts = got.tolist(); arrived = empty(sum(counts), {dtype})
        comm.Alltoallv([ordered, sent.tolist()], [arrived, counts])
        out = arrived, got
        """

    return Call(
        name,
        f"arrived, got = exchange({rows}, {dest}, WORLD); out = arrived.wait(), got.wait()",
        by_hand(dest),
        {"radix argsort": by_hand(f"{dest}.astype(narrow)")},
        feed,
    )


_OF_PYTORCH = (
    _reduced("all_reduce"),
    Call(
        "all_gather_single",
        "out = all_gather_single(x, 0, WORLD).wait()",
        "out = empty(joined); comm.Allgather(x, out)",
    ),
    Call(
        "reduce_scatter_single",
        "out = reduce_scatter_single(pieces, 'sum', 0, WORLD).wait()",
        "out = empty(8); comm.Reduce_scatter_block(pieces, out)",
    ),
    Call(
        "all_to_all_single",
        "out = all_to_all_single(pieces, None, None, WORLD).wait()",
        "out = empty(joined); comm.Alltoall(pieces, out)",
    ),
    Call(
        "broadcast",
        "out = broadcast(x, 0, WORLD).wait()",
        "out = empty(8) if rank else x; comm.Bcast(out)",
    ),
    Call(
        "permute_tensor",
        "out = permute_tensor(x, rotation, WORLD).wait()",
        "out = empty(8); comm.Sendrecv(x, after, 0, out, before)",
    ),
    Call(
        "all_reduce_coalesced",
        "out = wait_tensors(all_reduce_coalesced(three, 'sum', WORLD))",
        """
        a = empty(8); comm.Allreduce(x, a)
        b = empty(8); comm.Allreduce(y, b)
        c = empty(8); comm.Allreduce(z, c)
        out = a, b, c
        """,
        {
            "packed": """
            flat = concatenate(three); comm.Allreduce(IN_PLACE, flat)
            out = flat[:8], flat[8:16], flat[16:]
            """
        },
    ),
    Call(
        "all_gather_single_coalesced",
        "out = wait_tensors(all_gather_single_coalesced(three, WORLD))",
        """
        a = empty(joined); comm.Allgather(x, a)
        b = empty(joined); comm.Allgather(y, b)
        c = empty(joined); comm.Allgather(z, c)
        out = a, b, c
        """,
        {
            "packed": """
            flat = empty((size, 3, 8)); comm.Allgather(concatenate(three), flat)
            out = flat[:, 0].ravel(), flat[:, 1].ravel(), flat[:, 2].ravel()
            """
        },
    ),
    Call(
        "reduce_scatter_single_coalesced",
        "out = wait_tensors(reduce_scatter_single_coalesced(three_pieces, 'sum', dims, WORLD))",
        """
        a, b, c = three_pieces
        d = empty(8); comm.Reduce_scatter_block(a, d)
        e = empty(8); comm.Reduce_scatter_block(b, e)
        f = empty(8); comm.Reduce_scatter_block(c, f)
        out = d, e, f
        """,
        {
            "packed": """
            flat = empty(24); comm.Reduce_scatter_block(concatenate(three_by_rank, 1), flat)
            out = flat[:8], flat[8:16], flat[16:]
            """
        },
    ),
)

_FOR_SIMULATIONS = (
    Call(
        "all_to_all",
        "out = all_to_all(slab, 1, 0, WORLD).wait()",
        """
        out = empty((2 * size, 4))
        comm.Alltoall(slab.reshape(2, size, 4).swapaxes(0, 1).copy(), out)
        """,
    ),
    _exchanged("exchange", "x", "dest", "float64"),
    Call(
        "exchange_columns",
        "arrived, got = exchange(columns, owners, WORLD); wait_tensors(arrived); out = got.wait()",
        "arrived, got = exchange(particles, owners, WORLD); arrived.wait(); out = got.wait()",
        in_mean=False,  # since its baseline is mpicoll too
    ),
    Call(
        "shift",
        "out = shift(x, 1, ring).wait()",
        "out = empty(8); comm.Sendrecv(x, after, 0, out, before)",
    ),
    Call(
        "shift_with_edge",
        "out = shift(x, 1, WORLD).wait()",
        "out = zeros(8); comm.Sendrecv(x, after_or_null, 0, out, before_or_null)",
    ),
    Call(
        "halo_exchange",
        "out = halo_exchange(x, 1, ring).wait()",
        """
        out = empty(10); out[1:-1] = x
        comm.Sendrecv(x[-1:], after, 0, out[:1], before)
        comm.Sendrecv(x[:1], before, 0, out[-1:], after)
        """,
    ),
    Call(
        "halo_exchange_2d",
        "out = halo_exchange(block, 1, torus).wait()",
        """
        out = empty((6, 6)); out[1:-1, 1:-1] = block; edge = empty(4)
        comm.Sendrecv(block[:, 0].copy(), left, 0, edge, right); out[1:-1, -1] = edge
        comm.Sendrecv(block[:, -1].copy(), right, 0, edge, left); out[1:-1, 0] = edge
        comm.Sendrecv(out[1], up, 0, out[-1], down)
        comm.Sendrecv(out[-2], down, 0, out[0], up)
        """,
    ),
    Call("scan", "out = scan(x, 'sum', WORLD).wait()", "out = empty(8); comm.Scan(x, out)"),
    Call(
        "scan_exclusive",
        "out = scan(x, 'sum', WORLD, exclusive=True).wait()",
        """
        out = empty(8); comm.Exscan(x, out)
        if not rank: out.fill(0)
        """,
    ),
    Call(
        "reduce",
        "out = reduce(x, 'sum', 0, WORLD).wait()",
        "out = empty(0 if rank else 8); comm.Reduce(x, out)",
    ),
    Call(
        "gather",
        "out = gather(x, 0, 0, WORLD).wait()",
        "out = empty(0 if rank else joined); comm.Gather(x, out)",
    ),
    Call(
        "scatter",
        "out = scatter(pieces, 0, 0, WORLD).wait()",
        "out = empty(8); comm.Scatter(pieces, out)",
    ),
    Call(
        "exact_sum",
        "out = float(exact_sum(wide, WORLD))",
        "terms = empty(joined); comm.Allgather(wide, terms); out = fsum(terms.tolist())",
    ),
    Call(
        "all_reduce_loc",
        "a, b = all_reduce_loc(x, rank, 'min', WORLD); out = a.wait(), b.wait()",
        """
        pairs = empty(8, pair); a = pairs['value']; b = pairs['index']; a[...] = x; b.fill(rank)
        comm.Allreduce(IN_PLACE, [pairs, DOUBLE_INT], MINLOC); out = a, b
        """,
    ),
    Call("barrier", "out = barrier(WORLD)", "out = comm.Barrier()"),
)

_FOR_TIME_LOOPS = (
    Call(
        "bound_all_reduce",
        "out = bound()",
        "comm.Allreduce(from_four, into_four); out = four_by_hand",
        in_mean=False,
    ),
    Call(
        "all_reduce_out",
        "out = all_reduce(x, 'sum', WORLD, out=eight).wait()",
        "comm.Allreduce(x, eight_by_hand); out = eight_by_hand",
    ),
    Call(
        "halo_in_place",
        "out = halo_exchange(interior, 1, ring, out=padded).wait()",
        """
        comm.Sendrecv(last_cell, after, 0, first_ghost, before)
        comm.Sendrecv(first_cell, before, 0, last_ghost, after)
        out = padded_by_hand
        """,
    ),
    Call(
        "halo_exchange_coalesced",
        "out = wait_tensors(halo_exchange_coalesced(three, 1, ring))",
        """
        out = empty((3, 10)); out[:, 1:-1] = three; edge = empty(3)
        comm.Sendrecv(out[:, -2].copy(), after, 0, edge, before); out[:, 0] = edge
        comm.Sendrecv(out[:, 1].copy(), before, 0, edge, after); out[:, -1] = edge
        out = out[0], out[1], out[2]
        """,
    ),
    Call(
        "halo_reduce",
        "out = halo_reduce(ten, 1, ring).wait()",
        """
        out = ten[1:-1].copy(); edge = empty(1)
        comm.Sendrecv(ten[-1:], after, 0, edge, before); out[0] += edge[0]
        comm.Sendrecv(ten[:1], before, 0, edge, after); out[-1] += edge[0]
        """,
    ),
    Call(
        "ghost_gather",
        "out = ghost_gather(x, index_map).wait()",
        "out = empty(4); comm.Sendrecv(x[shared_rows], before, 0, out, after)",
    ),
    Call(
        "ghost_reduce",
        "out = ghost_reduce(x, four, 'sum', index_map).wait()",
        """
        got = empty(4); comm.Sendrecv(four, after, 0, got, before)
        out = x.copy(); out[shared_rows] += got
        """,
    ),
    Call(
        "redistribute",
        "out = redistribute(x, box_map).wait()",
        "out = empty(4); comm.Sendrecv(x[2:6], before, 0, out, after)",
    ),
    Call(
        "exchange_neighbours",
        "out = exchange(x, near_dest, ring, neighbours=neighbours)[0].wait()",
        """
        parts = {rank: x[near_dest == rank]}
        for to, source in routes:
            comm.Sendrecv(x[near_dest == to], to, 0, inbox := empty(8), source, 0, status)
            parts[source] = inbox[: status.Get_count(DOUBLE)]
        out = concatenate([parts[source] for source in near_ranks])
        """,
    ),
)

_OBJECTS = tuple(
    Call(f"{name}_object", f"out = {name}_object({arguments}, WORLD)", f"out = comm.{theirs}")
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
        Call(name, f"out = float(all_reduce({value}, 'sum', WORLD))", theirs)
        for name, value, theirs in (
            ("python_float", "number", "out = comm.allreduce(number)"),
            ("python_int", "integer", "out = float(comm.allreduce(integer))"),
            # Pickling a NumPy scalar takes several times as long as the rest of the call.
            ("numpy_float64", "double", "out = comm.allreduce(float(double))"),
            ("numpy_float32", "single", "out = comm.allreduce(float(single))"),
        )
    ),
    Call(
        "python_float_max",
        "out = float(all_reduce(number, 'max', WORLD))",
        "out = comm.allreduce(number, MAX)",
    ),
    Call(
        "batch",
        """
        with batch():
            a = all_reduce(number, 'sum', WORLD)
            b = all_reduce(second, 'sum', WORLD)
            c = all_reduce(third, 'sum', WORLD)
        out = float(a), float(b), float(c)
        """,
        "out = comm.allreduce(number), comm.allreduce(second), comm.allreduce(third)",
    ),
)

_GROUPS = (
    _reduced("group_process_group", group="process_group"),
    _reduced("group_name", group="group_name"),
    _reduced("group_communicator", group="comm"),
    _reduced("group_list", group="ranks"),
    _reduced("group_nested_lists", group="nested_ranks"),
    _reduced("group_mesh", group="torus"),
    _reduced("group_mesh_dim", group="(torus, 0)", comm="column"),
    _reduced("group_mesh_dim_name", group="(torus, 'y')", comm="column"),
)

_OPS = (
    _reduced("op_upper_case", "'SUM'"),
    _reduced("op_reduce_op", "ReduceOp.SUM"),
    _reduced("op_mpi", "SUM"),
    _reduced("op_max", "'max'", "MAX"),
    _reduced("op_min", "'min'", "MIN"),
    _reduced("op_product", "'product'", "PROD"),
    Call(
        "op_avg",
        "out = all_reduce(x, 'avg', WORLD).wait()",
        "out = empty(8); comm.Allreduce(x, out); out /= divisor",
        rtol=1e-12,
    ),
    Call(
        "op_bxor",
        "out = all_reduce(integers, 'bxor', WORLD).wait()",
        "out = empty(8, int32); comm.Allreduce(integers, out, BXOR)",
    ),
    Call(
        "ops_in_turn",
        "out = all_reduce(x, item[0], WORLD).wait()",
        "out = empty(8); comm.Allreduce(x, out, item[1])",
        feed="ops",
    ),
    Call(
        "premul_sum",
        "out = all_reduce(x, ReduceOp.PREMUL_SUM(number), WORLD).wait()",
        "out = x * number; comm.Allreduce(IN_PLACE, out)",
    ),
)

_NEW_LENGTHS = (
    Call(
        "new_lengths_all_reduce",
        "out = all_reduce(item, 'sum', WORLD).wait()",
        "out = empty(len(item), float32); comm.Allreduce(item, out)",
        feed="same_on_all_ranks",
    ),
    _exchanged("new_lengths_exchange", "item[0]", "item[1]", "float32", "rows_and_dests"),
    Call(
        "new_lengths_all_gather",
        "out = all_gather_single(item, 0, WORLD, sizes='auto').wait()",
        """
        lengths[rank] = len(item); comm.Allgather(IN_PLACE, lengths); counts = lengths.tolist()
        out = empty(sum(counts), float32); comm.Allgatherv(item, [out, counts])
        """,
        feed="own_to_each_rank",
    ),
)

_VARIANTS = (
    Call(
        "int32",
        "out = all_reduce(integers, 'sum', WORLD).wait()",
        "out = empty(8, int32); comm.Allreduce(integers, out)",
    ),
    Call(
        "three_dimensions",
        "out = all_reduce(cube, 'sum', WORLD).wait()",
        "out = empty((2, 2, 2)); comm.Allreduce(cube, out)",
    ),
    Call(
        "strided",
        "out = all_reduce(strided, 'sum', WORLD).wait()",
        "out = strided.copy(); comm.Allreduce(IN_PLACE, out)",
    ),
    Call(
        "uneven_sizes",
        "out = all_gather_single(uneven, 0, WORLD, sizes=sizes).wait()",
        "out = empty(total); comm.Allgatherv(uneven, [out, sizes])",
    ),
    _reduced("tag", group="WORLD, 'residual'"),
    _reduced("config", group="WORLD, config=with_timeout"),
)

_MPI_TRANSPORT = Call(
    "mpi_transport",
    "out = all_reduce(x, 'sum', WORLD, config=over_mpi).wait()",
    "out = empty(8); comm.Iallreduce(x, out).Wait()",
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
        *_GROUPS,
        *_OPS,
        *_NEW_LENGTHS,
        *_VARIANTS,
        _MPI_TRANSPORT,
    )
}
