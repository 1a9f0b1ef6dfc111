"""The process that sees a job to its end, one on each node. It needs neither NumPy nor MPI.

A rank that fails shuts Python down as usual, and then waits in MPI_Finalize. It can no longer act
by then, and its peers may be stuck in calls that hold the GIL. So a process of its own decides
when nothing is left to lose, and aborts the job. A job that ends well starts none, unless a rank
leaves without a group through which it could tell its peers.
"""
