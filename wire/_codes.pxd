# The numbers on the wire. An error's never changes meaning. docs/reference/troubleshooting.md lists
# the errors, and docs/internals/protocol.md the operations.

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
    FILE_ERROR = 29
    NO_CHECKPOINT = 30
    BAD_CHECKPOINT = 31
    NEWER_FORMAT = 32
    TABLE_IN_USE = 33
    INTERRUPTED = 34
    HALF_LOADED = 35
    HALF_DROPPED = 36
    SEND_AGAIN = 37
    READ_ONLY = 38
    HALF_ALTERED = 39
    DATA_DAMAGED = 45
    DATA_DIR_IN_USE = 46
    # The codes from here on are raised where they happen. Only RDMA's set-up sends one of them.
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
    BAD_ARGUMENT = 110
    # WAIT is no error: the answer has to wait for other ranks.
    WAIT = 255

cpdef enum class Op(int):
    HELLO = 1
    PROOF = 2
    # The data path has four operations, and one that shares its memory.
    EXCHANGE = 3
    STEP = 32
    PULL = 33
    PULL_SESSION = 34
    SHARE_AREA = 39
    # Tables and their rows have the next nine.
    TABLE = 8
    STATUS = 12
    CALL = 14
    ASSIGN = 15
    DELETE = 16
    STATS = 30
    FIND_TO_DROP = 45
    DROP = 31
    NOTE = 46
    # Sessions and repairs have the next six.
    OPEN = 9
    LEAVE = 10
    ABORT = 11
    FREEZE = 35
    SETTLE = 36
    CONFIRM = 37
    # The rest belong to transfers.
    SAVE = 18
    COMPARE = 19
    WRITE_SHARE = 21
    PUBLISH = 22
    LOAD = 23
    PUT_PART = 24
    FIND_SHARE = 25
    READ_SHARE = 26
    SWAP = 27
    PROGRESS = 28
    END = 29
    REWIND = 38
    NEXT_PART = 40
    DIGEST = 41
    FOLLOW = 42
    DISCARD = 43
    ALTER = 44
