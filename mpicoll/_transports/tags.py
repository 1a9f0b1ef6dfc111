"""The MPI tags of every kind of message. No two kinds share one, on any communicator.

MPI promises only the tags up to 32,767.
"""

from mpicoll._native.layout import TAGGED_CALLS

#: The messages between neighbours that begin with a label. All calls share this tag, so a message
#: that is missing or extra shows in the label of the next.
LABELLED = 0
FAREWELL = 1
UNUSED = 2  # for probes, since one that finds a message returns without making progress
CLEAN_UP = 3
NOTE = 4
BREAK = 5

# In these ranges a call takes the tag at its sequence number, modulo their length. So a message
# that a failed call has left behind is not taken for one of the next calls.
DATA = range(16, 16 + TAGGED_CALLS)
GREETINGS = range(DATA.stop, DATA.stop + TAGGED_CALLS)
BUNDLES = range(GREETINGS.stop, GREETINGS.stop + TAGGED_CALLS)

#: Open MPI makes a group with ordinary messages under the tag that it is given.
FIRST_CREATION, CREATIONS = BUNDLES.stop, 20_000

#: Where the library has so many tags, `overruns` may give DATA a range for each remainder of the
#: message's length. The divisor is a prime, so that round lengths differ in it too.
LENGTH_CLASSES = 2029
DATA_BY_LENGTH = range(2**15, 2**15 + LENGTH_CLASSES * TAGGED_CALLS)
