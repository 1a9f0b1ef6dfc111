"""The MPI tags on a group's private communicator. MPI promises those up to 32,767."""

#: Point-to-point data shares one, since MPI keeps it in the order of the calls.
DATA = 0
FAREWELL = 1
UNUSED = 2  # for probes, since one that finds a message returns without making progress
ALARM = 3
FAILURE = 4
NOTE = 5
BREAK = 6
#: Open MPI makes a group with ordinary messages under the tag that it is given.
FIRST_CREATION, CREATIONS = 16, 32_000
