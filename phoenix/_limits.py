"""Phoenix's limits on sizes, counts and times, each with what happens when it is reached."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# A queue of waiting messages keeps this much in memory, and spills the rest to disk.
QUEUE_MEMORY_BYTES = 256 * MIB
# The job ends if one queue, or one peer's ranks, have more waiting messages than this on disk.
SPILL_BYTES = 1024 * GIB
# The result log, which holds the results of job-wide calls, spills to disk past this size.
RECORD_MEMORY_BYTES = 64 * MIB
# The job ends if the result log on disk grows past this size.
RECORD_BYTES = 1024 * GIB
# A joining peer fetches the result log in batches of about this size.
RECORD_BATCH_BYTES = 4 * MIB
# State that moves between peers is sent in pieces of about this size.
PIECE_BYTES = 1 * MIB

# A larger message is refused at the sender, and a frame that claims more closes its connection.
MESSAGE_BYTES = 256 * GIB
# A value nested deeper is refused at the sender.
NESTING_DEPTH = 200
# Building a VpSet with more intervals is refused.
SET_INTERVALS = 1 << 22

# A connection is closed if it has not proved that it knows the job's token within this time.
HANDSHAKE_SECONDS = 10.0
# A longer TLS handshake is refused. The messages that come before it all have fixed sizes.
HANDSHAKE_BYTES = 8 * KIB
# If more connections than this have yet to prove the token, the oldest is closed.
UNPROVED_CONNECTIONS = 256

# A rank remembers the signatures of this many collectives. The error for a mismatch further back
# can show only one rank's call.
REMEMBERED_COLLECTIVES = 16

# Balancing corrects a share that differs from the fair one by more than this fraction. Small jobs
# have a tighter tolerance.
SHARE_TOLERANCE = 0.14
# Balancing may move this fraction more vps than it must, to keep the ownership map small.
TIDYING_FRACTION = 0.24

# A message with more separate arrays is refused at the sender, and closes a receiver's connection.
FRAME_BUFFERS = 1 << 22
# Freed receive buffers are kept for reuse up to this; older ones go back to the system.
SPARE_BUFFER_BYTES = 64 * MIB
# Reused buffers may be oversized by this much in total. Past it, only an exact fit is reused.
EXCESS_BUFFER_BYTES = 32 * MIB
# A joining peer's first connection attempt fails after this time. A busy peer does not use it up,
# because its kernel accepts the connection.
CONNECT_SECONDS = 20
# Connecting fails if the other end promptly closes the connection this many times in a row.
DIAL_ATTEMPTS = 4
# A connection stops writing when this much of what it has sent is unacknowledged.
UNACKNOWLEDGED_BYTES = 64 * MIB
# The default of --dead-after: a peer whose kernel is silent this long is dead.
SILENT_HOST_SECONDS = 30

# A larger array or bytes object travels beside the encoded body, uncopied, rather than inside it.
INLINE_BYTES = 8 * KIB
# After encoding a larger body, the encoder frees its scratch memory.
PACKER_KEPT_BYTES = 1 * MIB
# Before decoding a larger body, the decoder checks that the lengths in it are true.
UNCHECKED_BODY_BYTES = 2 * KIB

# `run_ranks` refuses a larger size: every peer keeps a table of all the ranks.
RANKS = 1 << 20
# Messages that wait for the ranks on one peer go to disk past this.
RANK_MESSAGES_MEMORY_BYTES = 256 * MIB
# A new spill file for ranks starts at this size. A file is freed when all its messages are
# received.
RANK_MESSAGES_FILE_BYTES = 256 * MIB

# A launcher passes on a longer line of output in pieces.
OUTPUT_LINE_BYTES = 16 * MIB
# A job is not taken to be live at an address that accepts no connection within this time.
PROBE_SECONDS = 2.0
# A launcher kills peers that still run this long after another peer failed.
FAILURE_SECONDS = 1.0
# A launcher kills a leaving peer this long after its grace period ends. The peer may be unable to
# stop itself, because a call holds the GIL.
OVERDUE_SECONDS = 2.0
# A pipelined broadcast cuts its value into segments of at most this size.
SEGMENT_BYTES = 256 * KIB
# A matrix file of text is parsed in batches of about this size.
TEXT_BATCH_BYTES = 1 * MIB

# A matrix operation runs ahead of its slowest peer by panels of about this total size, and by at
# least four panels.
PANEL_BYTES = 96 * MIB
# A matrix task does about this many flops, since moves and urgent tasks must wait until it ends.
TASK_FLOPS = 8_000_000_000
# Matrices are loaded, saved and redistributed in stripes of about this size, a few at a time.
STRIPE_BYTES = 8 * MIB

# This many checkpoints are kept on disk. The disk also needs room for the one being written.
KEPT_CHECKPOINTS = 2
# A checkpoint whose manifest is larger counts as damaged.
MANIFEST_BYTES = 16 * MIB
# A rank that receives more than this in one step cannot be saved in mid-step, so checkpoints wait
# for the step to end.
RANK_JOURNAL_BYTES = 64 * MIB

# Past this many unwritten events a peer drops messages, operations and waits from the trace.
TRACE_PENDING_EVENTS = 200_000
# Past this only calls, moves, checkpoints and membership are added to a trace.
TRACE_FILE_BYTES = 1 * GIB
# A peer profiles this many call sites, and sums any others in one row, "elsewhere".
PROFILE_ROWS = 10_000
# A peer that has not answered `phoenix status` by then is shown as unresponsive.
STATUS_SECONDS = 1.0

# A link in shared memory has two rings. They are large for a peer's first few such links and small
# for the rest, which bounds the memory of a host that has many peers.
LARGE_RING_LINKS = 8
LARGE_RING_BYTES = 512 * KIB
SMALL_RING_BYTES = 64 * KIB

# A larger MPI message waits for its receive, and a larger Bsend needs an attached buffer.
EAGER_BYTES = 128 * KIB
# MPI ranks of one host copy a buffer of such a size straight from process to process. The upper
# limit bounds how long a rank holds its lock for that, and so answers no other peer.
LEAST_SINGLE_COPY_BYTES = 64 * KIB
MOST_SINGLE_COPY_BYTES = 512 * MIB
# The origin of one-sided MPI operations waits when its target has yet to answer this much of them.
UNANSWERED_BYTES = 32 * MIB
# A peer refuses to relay more connections than this.
RELAYED_CONNECTIONS = 4096
# A routing message between relays that is longer than this closes its connection.
RELAY_NOTICE_BYTES = 4 * MIB
# The tasks of one srun, or launchers that discover each other, wait this long for all to arrive.
GATHERING_SECONDS = 600
# A host list that asks for more peers than this is refused.
LISTED_PEERS = 1 << 16
