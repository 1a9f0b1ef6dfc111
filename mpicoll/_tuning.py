"""Every threshold, with its reason. docs/performance.md names the machine behind the figures.

Values marked "agreed" decide how ranks talk to each other, so they must not vary by rank.
"""

KIB = 1 << 10
MIB = 1 << 20

# Outstanding operations

#: A group may have this many operations in flight before a call waits for its peers (agreed).
MAX_OUTSTANDING = 1024
#: Back-pressure is applied only at every so-manieth call, to keep it off the fast path (agreed).
CHECKPOINT_INTERVAL = 256
#: With more operations than this pending, each call tries to finish the oldest. That frees
#: dropped results, and MPI libraries slow down quadratically with long request lists.
REAP_BACKLOG = 8
#: Calls remembered for each group. Enough to see where ranks diverged, small enough for L2.
HISTORY_LENGTH = 128

# MPI transport

#: The largest count or byte offset handed to MPI, whose arguments are C ints (agreed).
MAX_COUNT = 2**31 - 1
#: Within a node, a large all-reduce or scan is posted in pieces, so that the library's scratch
#: memory stays small and its stages overlap. Over TCP that gained nothing reliable, and each piece
#: would count against the early messages that libfabric can hold (agreed).
PIECE_BYTES_PER_RANK = 1 * MIB
#: Pieces grow so that there are about this many at most (agreed).
MAX_PIECES = 32
#: Without a window, ranks compare their calls in a message of this size, and a call that fits
#: needs no other. libfabric's `tcp` provider would acknowledge a longer one (agreed).
ENVELOPE_BYTES = 128
#: Up to this size, a send avoids that acknowledgement by a datatype with a gap. The library may
#: then pack it, and for a longer one the round trip hardly counts.
MOST_PADDED_BYTES = 1 * MIB
#: That provider stores 64 early messages from a peer. Where this limit stands, a rank has at most
#: so many in flight. A peer may lag by as many again, and the program needs the rest.
EARLY_MESSAGES = 24
#: A large all-to-all between nodes has at most so many sends in flight, since all at once would
#: congest the network. MPICH's own all-to-all has such a limit. It was not tuned here.
SENDS_IN_FLIGHT = 32
#: A message of a smaller call is sent eagerly, even if widened, and so cannot overrun a buffer.
OVERRUNNING_BYTES = 2000

# Shared window

#: A call looks at this many of the latest payload blocks for one to reuse, before asking Python.
PAYLOAD_BLOCKS_SEARCHED = 16
#: A payload up to this size has a place of its own beside its slot, which saves taking a
#: block when many are outstanding. A group that uses all these places holds 4.5 MiB on each rank.
ANNEX_BYTES = 2 * KIB
#: While all ranks keep up, calls take turns with so many annexes, which stay in the caches.
WARM_ANNEXES = 4
#: Ranks divide an all-reduce among themselves once that spares each the reading of so much. Below
#: it, claiming chunks costs more than each rank reading every input (agreed).
SHARED_REDUCTION_BYTES = 32 * KIB
#: The bounds of such a chunk. The largest stays in L2 between being reduced and shared (agreed).
MIN_CHUNK_BYTES = 8 * KIB
MAX_CHUNK_BYTES = 128 * KIB
#: A buffer this large leaves the cache before it is read, so it is written with non-temporal
#: stores, which do not first fetch the lines that they overwrite.
STREAMING_BYTES = 8 * MIB
#: From this size on, a payload gets whichever kind of store measures fastest, since a
#: virtual machine hides where the ranks are. Its block was last read by the peers: from another
#: die, an ordinary store has to take every line back. The wrong kind makes a collective up to three
#: times as slow. Below this size the timing costs more than it can gain.
TIMED_CAPTURE_BYTES = 8 * KIB
#: Non-temporal stores must win by this factor, since the peers then read from memory.
STREAMING_HANDICAP = 1.75
#: They are also charged this much, since a short read from memory is over before it is up to speed.
#: Without it, ranks on one die of an EPYC would stream 16 KiB, and lose a tenth.
STREAMING_NANOSECONDS = 1500
#: Our prefetching loop must beat the C library's copy by this factor. It does on a Skylake Xeon.
#: On Zen 5 it takes 1.6 times as long, since `rep movsb` there overwrites lines without reading.
PREFETCHING_HANDICAP = 1.1
#: One of the slower ways is tried at the fourth call, and then ever more rarely, down to once in so
#: many calls. Trying once in 64 cost a tenth, since a trial also leaves the caches cold.
CALLS_PER_TRIAL = 512
#: Kernels reduce this much at a time. With 4 KiB, loads and stores took turns on the memory bus
#: and a large reduction was half as slow again.
BLOCK_BYTES = 512
#: An input that goes both to the window and to the output is read in pieces that stay in L1. With
#: 2 KiB, the C library did not use its fastest copy.
PAIRED_COPY_BYTES = 16 * KIB
#: From this size, a rank that reduces everything itself also captures its input in its output, and
#: adds the others' to it. Then no line is read by two cores, which across dies saves a quarter of
#: the time. For payloads that are always streamed, the extra write costs more than that.
PRIVATE_COPY_BYTES = 4 * KIB

#: On more ranks than this, `reduce`, `scan` and a smaller `all_reduce` go up a tree, whose nodes
#: have at most so many children. A rank reads that many payloads at once at no extra cost (agreed).
TREE_FAN = 8

# Pipelines on the window

#: From this size a message crosses in pieces, which its readers take while it is being written
#: (agreed).
PIPELINED_BYTES = 64 * KIB
#: A longer message has longer pieces, since each costs both ends a trip to the other's cache.
#: Both are powers of two (agreed).
LEAST_PIECE_BYTES = 32 * KIB
MOST_PIECE_BYTES = 128 * KIB
#: A message takes so many places before it reuses one. With fewer, its sender would mostly look
#: in vain for one that has been read (agreed).
LEAST_PLACES = 4
#: With copy_input=False it takes no more than so many, and then waits for its readers.
MOST_PLACES_WITHOUT_CAPTURE = 8
#: From this size, an all-reduce on three or more ranks makes use of copy_input=False. Below it,
#: the capture is no larger than the room that the pipelines would take (agreed).
TWO_STAGE_BYTES = 2 * MIB
#: A rank that has just moved a piece polls this often for the next, which covers writing one.
POLLS_PER_PIECE = 512

# Groups that span nodes

#: So much data rides with the greeting between leaders. Libraries send it eagerly (agreed).
GREETING_BYTES = 16 * KIB
#: An all-to-all's small messages cross in one bundle for each pair of nodes. That has room for so
#: many bytes between any two ranks, or is as large as a greeting's data (agreed).
LEAST_BUNDLED_BYTES = 16
#: There are no bundles if a leader would need more than this to receive them (agreed).
MOST_BUNDLES_BYTES = 8 * MIB
#: A large message crosses in pieces of this size, or else in MAX_PIECES, so that the work within
#: the nodes overlaps with the network's (agreed).
RELAYED_PIECE_BYTES = 256 * KIB
#: From this size a neighbour's message travels apart from its label, to need no copy (agreed).
UNLABELLED_BYTES = 64 * KIB
#: On more ranks than this, `exchange` keeps its counts in arrays and calls MPI's all-to-all. A plan
#: with steps for each peer would take a kilobyte for each (agreed).
WIDE_GROUP = 256
#: On up to so many nodes of one rank, a collective is messages between all pairs. On more, the
#: algorithms with fewer messages should win, which has not been timed (agreed).
PAIRWISE_NODES = 8
#: There, so much data for all peers together rides with the envelopes, and at least as much as with
#: a greeting for each. Over TCP, copying more would take longer than a second message (agreed).
RIDING_BYTES = 64 * KIB
#: A rank sends the same data to several peers itself if that makes no more than this (agreed).
REPEATED_BYTES = 32 * KIB
#: Below this size, two such nodes all-reduce in one round. From it on, a second round costs less
#: than folding everything on both (agreed).
ONE_ROUND_BYTES = 1 * MIB
#: Seconds after which a rank that waits for another node tells it which call it is in.
NOTE_AFTER_SECONDS = 1.0

# The rows of an exchange

#: Rows that stay are copied run by run if the runs have this size on average. Each run costs a
#: call and a mispredicted branch, which for shorter ones is more than going row by row.
ROW_RUN_BYTES = 384
#: Rows that are not contiguous take a pass for each chunk. So many stay in the cache meanwhile.
ROWS_PER_PASS = 256

# Python objects

#: An array of this size travels apart from its pickle, which saves two copies of it. A smaller one
#: is copied in less time than it takes to handle it apart.
OUT_OF_BAND_BYTES = 16 * KIB
#: Off the window, a pickle takes one operation if it fits into a head of this size. That holds a
#: few dozen settings, and costs a network no more than its length alone would (agreed).
HEAD_BYTES = 1 * KIB

# Device arrays

#: A smaller call goes through the host even on a CUDA-aware library. Its copies take a few
#: microseconds, and each message of device memory costs more than that. An estimate (agreed).
LEAST_DEVICE_BYTES = 64 * KIB
#: A stage of an all-reduce has at most so many ranks, if the group's size has such a factor. More
#: would make its messages small, and fewer would add rounds. An estimate (agreed).
DEVICE_FAN = 16
#: A staged call pins its inputs whole up to this size, and likewise its outputs (agreed).
PINNED_WHOLE_BYTES = 32 * MIB
#: Beyond it they cross in pieces, each of which takes PCIe far longer than its queuing (agreed).
STAGED_PIECE_BYTES = 4 * MIB
#: So many pinned blocks of a page are reused without the pool, which costs a tenth of a small call.
KEPT_PINNED_BLOCKS = 256

# Prefetching

#: From this size, kernels may fetch lines ahead, which saves up to a third of a collective's time
#: on some processors. A smaller message is still in the core's own caches.
PREFETCHED_BYTES = 32 * KIB
#: How far ahead lines are fetched, which is enough to cover the latency of memory.
PREFETCH_DISTANCE = 2 * KIB

# Buffers

#: Results from this size come from the pool. malloc hands such blocks back to the kernel,
#: and faulting them in again costs several times the copy into them.
POOLED_BYTES = 128 * KIB
#: So many blocks up to this size are reused natively. Asking the pool costs a third of filling one.
KEPT_RESULT_BLOCKS = 4
KEPT_RESULT_BLOCK_BYTES = 1 * MIB
#: An operation's own memory serves the next if it is no larger than this.
KEPT_MEMORY_BYTES = POOLED_BYTES
#: Blocks from this size are aligned to huge pages and ask for them.
HUGE_PAGE_BYTES = 2 * MIB
#: Idle memory kept by the result pool, and again by the window, unless MPICOLL_POOL_MB is set:
#: this part of the rank's share of its node, so that all pools leave seven eighths to the program.
POOL_CAP_FRACTION = 1 / 16
#: But no more than this, which holds a few of the largest usual messages.
POOL_CAP_BYTES = 512 * MIB
#: A checkpoint applies the caps if that was last done so long ago. Doing it at each would add a
#: tenth to the time of small calls.
TRIM_NANOSECONDS = 100_000_000

#: Under a limit on virtual memory, a call takes the window if its payloads on a node fit so many
#: times into the limit. The pools and the program need the rest (agreed).
PAYLOADS_PER_LIMIT = 16
#: There, a call of which ranks do not know each other's size takes it only on so few ranks, whose
#: payloads together need about as much as MPI's buffers would (agreed).
FEW_MAPPED_PEERS = 4

# Resident memory

#: Peers' pages that a rank has read may add this part to its resident size, before it unmaps them.
BORROWED_RESIDENT_FRACTION = 1 / 4
#: But it may always keep this much, or that part of its share of the node if that is less, since
#: mapping the pages again at every call would slow a medium one.
BORROWED_RESIDENT_BYTES = 128 * MIB
BORROWED_SHARE_FRACTION = 1 / 16
#: Seconds between looks at the resident size during a large call, in which it grows by 30 MiB.
RESIDENT_POLL_SECONDS = 0.004

# Background progress

#: Smaller operations take less time to finish than to hand to another thread.
BACKGROUND_BYTES = 256 * KIB
#: The thread leaves an operation alone for this long, in case the caller awaits it at once.
GRACE_NANOSECONDS = 500_000
#: Naps between polls. They lengthen as an operation ages, since its peers are then late.
MIN_NAP_MICROSECONDS = 50
MAX_NAP_MICROSECONDS = 1000
#: Longest naps taken with nothing to do before the thread sleeps for good. Until then a call
#: need not wake it, which would cost a system call and a context switch.
IDLE_NAPS = 20

# Waiting

#: A waiter polls this often between two offers of its core to other processes: about 2 µs,
#: which covers a punctual peer and wastes little when ranks outnumber cores.
POLLS_PER_YIELD = 64
#: Offers before it returns to Python, to keep MPI moving and to answer Ctrl-C.
YIELDS_PER_WAIT = 8
#: Seconds between two looks for peers that have exited.
PEER_CHECK_SECONDS = 0.05
#: Seconds after which a wait without a timeout warns, unless MPICOLL_WARN_AFTER is set.
WARN_AFTER_SECONDS = 60.0

# Batching

#: Inside batch(), an input this large starts alone: the extra copy costs more than fusing
#: saves (agreed).
FUSED_INPUT_BYTES = 64 * KIB
#: A bucket is sent once it holds this much, so that a long scope still overlaps (agreed).
BUCKET_BYTES = 1 * MIB
BUCKET_CALLS = 1024

# Plans

#: After so many plans for calls that differ only in their lengths, the next takes the lengths as
#: operands. It serves them all, for about 0.1 µs a call.
FIXED_VARIANTS = 4
#: The most plans kept for such calls, and for all. Programs must not grow without bound.
MAX_VARIANTS = 128
MAX_PLANS = 4096
PLAN_BUCKETS = 4096  # a power of two
#: The oldest plans are dropped once all take more than this. A plan for a list of 1,000 arrays
#: takes 3 MiB. One for an all-to-all grows with the group, so each rank of that adds some room.
PLAN_CACHE_BYTES = 64 * MIB
PLAN_CACHE_BYTES_PER_RANK = 64 * KIB
#: However large they are, so that a loop over a few very long lists does not plan each call anew.
PLANS_ALWAYS_KEPT = 8
#: A smaller call on the window keeps the GIL, since it ends before another thread could wake.
LENGTHY_BYTES = 64 * KIB
