# The numbers on the wire. They never change meaning; docs/protocol.md lists them.

cpdef enum class Code(int):
    OK = 0
    TRUNCATED = 1
    BAD_HEADER = 2
    BAD_SIZE = 3
    UNKNOWN_SESSION = 4
    CONFIG_MISMATCH = 5
    SESSION_FAILED = 6
    UNCOMMITTED_CLOSE = 7
    OUT_OF_ORDER = 8
    CHUNK_COUNT_CHANGED = 9
    CONFLICTING_RETRY = 10
    APPLY_FAILED = 11
    SESSION_ENDED = 12
    NOT_FINITE = 13
    LIMIT_EXCEEDED = 14
    OUT_OF_MEMORY = 15
    STEP_MISMATCH = 16
    FENCED = 17
    STATE_LOST = 18
    UNKNOWN_TABLE = 19
    SHARD_MISMATCH = 20
    BAD_FRAME = 21
    BAD_REQUEST = 22
    UNSUPPORTED = 23
    UNAUTHORIZED = 24
    INTERNAL = 25
    HANDLER_FAILED = 26
    STORE_FAILED = 27
    TABLE_CHANGED = 28
    # From here on, raised where they happen and never sent.
    TIMEOUT = 100
    UNREACHABLE = 101
    STEP_PENDING = 102
    CLOSED = 103
    FORKED = 104
    ADDRESS_IN_USE = 105
    CANNOT_LISTEN = 106
    SHM_FULL = 107
    MEMLOCK_LIMIT = 108
    TRANSPORT_UNAVAILABLE = 109
    # Not an error: the answer has to wait for other ranks.
    WAIT = 255

cpdef enum class Op(int):
    HELLO = 1
    PROOF = 2
    EXCHANGE = 3
    COMMIT = 4
    PULL = 5
    PULL_INITIAL = 6
    PULL_SESSION = 7
    TABLE = 8
    OPEN = 9
    LEAVE = 10
    ABORT = 11
    STATUS = 12
    DIGEST = 13
    CALL = 14
    ASSIGN = 15
    DELETE = 16
    SCAN = 17
