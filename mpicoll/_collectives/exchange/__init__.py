"""Sending each row to a rank of its own, as particles migrate.

`call` checks the arguments and takes one of two routes. `at_once` is one operation, in which the
counts travel with the rows. `after_counts` serves the groups that it cannot, and leaves its two
operations to `wide` if a plan with steps for each peer would be too large. Every route sorts and
copies its rows with `_native.kernels.rows`.
"""

from mpicoll._collectives.exchange.arguments import check_dest
from mpicoll._collectives.exchange.call import exchange

__all__ = ["check_dest", "exchange"]
