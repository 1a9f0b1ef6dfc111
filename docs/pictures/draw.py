"""Draw the tutorial's pictures: `python docs/pictures/draw.py`.

A picture has a column for each rank, and a row for each array. A cell has the colour of the rank
that its value came from.
"""

from pathlib import Path

import numpy as np

RANKS = range(4)
COMBINED, FILL = 4, 5  # the origins of values that no single rank supplied
COLOURS = ("#a6cff2", "#ffd08a", "#b3e0a6", "#e8b9e0", "#d9d9d9", "#ffffff")
CELL, GAP, LABEL = 28, 22, 170

#: The values of one rank's array, and the origin of each.
Array = tuple[np.ndarray, np.ndarray | int]
NOTHING: Array = (np.empty(0), FILL)


def text(x: float, y: float, words: object, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y + 4:g}" text-anchor="{anchor}">{words}</text>'


def draw(name: str, rows: dict[str, list[Array]]) -> None:
    shapes = {label: [np.atleast_2d(x).shape for x, _ in row] for label, row in rows.items()}
    pitch = GAP + CELL * max(4, *(width for row in shapes.values() for _, width in row))
    parts = [text(LABEL + (rank + 0.5) * pitch, 18, f"rank {rank}") for rank in RANKS]
    top = 36
    for label, row in rows.items():
        height = CELL * max(height for height, _ in shapes[label])
        parts.append(text(LABEL - 4, top + height / 2, label, "end"))
        for rank, (values, origins) in enumerate(row):
            values = np.atleast_2d(values)
            origins = np.broadcast_to(origins, values.shape)
            left = LABEL + (rank + 0.5) * pitch - CELL * values.shape[1] / 2
            for (i, j), value in np.ndenumerate(values):
                x, y = left + j * CELL, top + i * CELL
                parts.append(
                    f'<rect x="{x:g}" y="{y}" width="{CELL}" height="{CELL}" stroke="#666" '
                    f'fill="{COLOURS[origins[i, j]]}"/>{text(x + CELL / 2, y + CELL / 2, value)}'
                )
        top += height + GAP
    Path(__file__).with_name(f"{name}.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABEL + 4 * pitch}" height="{top}" '
        f'viewBox="0 0 {LABEL + 4 * pitch} {top}" font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def on_rank_0(array: Array) -> list[Array]:
    return [array, NOTHING, NOTHING, NOTHING]


def reductions() -> None:
    x = np.add.outer(RANKS, RANKS)
    rows = {
        "x": [(x[r], r) for r in RANKS],
        "all_reduce": [(x.sum(0), COMBINED)] * 4,
        "reduce": on_rank_0((x.sum(0), COMBINED)),
        "reduce_scatter_single": [(x.sum(0)[r], COMBINED) for r in RANKS],
        "scan": [(x.cumsum(0)[r], COMBINED if r else 0) for r in RANKS],
    }
    draw("reductions", rows)


def gathers() -> None:
    table = np.arange(1, 5)
    rows = {
        "table": on_rank_0((table, 0)),
        "broadcast": [(table, 0)] * 4,
        "scatter": [(table[r], 0) for r in RANKS],
    }
    draw("spreading", rows)
    rows = {
        "x": [(10 * r, r) for r in RANKS],
        "gather": on_rank_0((10 * np.arange(4), np.arange(4))),
        "all_gather_single": [(10 * np.arange(4), np.arange(4))] * 4,
    }
    draw("gathers", rows)


def grids() -> None:
    whole = np.arange(1, 17).reshape(4, 4)
    rows = {
        "rows": [(whole[r], r) for r in RANKS],
        "all_to_all": [(whole[:, [r]], np.c_[:4]) for r in RANKS],
    }
    draw("transposes", rows)

    owner = np.arange(4).reshape(2, 2).repeat(2, 0).repeat(2, 1)
    corners = [(0, 0), (0, 2), (2, 0), (2, 2)]
    blocks = [(whole[i : i + 2, j : j + 2], r) for r, (i, j) in enumerate(corners)]
    padded, origins = np.pad(whole, 1), np.pad(owner, 1, constant_values=FILL)
    halos = [(padded[i : i + 4, j : j + 4], origins[i : i + 4, j : j + 4]) for i, j in corners]
    draw("halos", {"u": blocks, "halo_exchange": halos})
    rows = {
        "u": blocks,
        "to_rows": [(whole[r], owner[r]) for r in RANKS],
        "to_rank_0": on_rank_0((whole, owner)),
    }
    draw("boxes", rows)


def ghosts() -> None:
    needed = [np.array([2 * r - 1, 2 * r + 2]) % 8 for r in RANKS]
    rows = {
        "values": [(10 * np.array([2 * r, 2 * r + 1]), r) for r in RANKS],
        "ghost_gather": [(10 * ids, ids // 2) for ids in needed],
    }
    draw("ghosts", rows)


def particles() -> None:
    ids, dest = np.arange(12), np.arange(12) ** 2 % 7 % 4
    rows = {
        "ids": [(ids[3 * r : 3 * r + 3], r) for r in RANKS],
        "dest": [(dest[3 * r : 3 * r + 3], FILL) for r in RANKS],
        "exchange": [(ids[dest == r], ids[dest == r] // 3) for r in RANKS],
    }
    draw("particles", rows)


if __name__ == "__main__":
    for family in (reductions, gathers, grids, ghosts, particles):
        family()
