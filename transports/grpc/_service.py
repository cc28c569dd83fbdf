"""What both sides agree on. A connection is one call, whose messages are pieces of the stream."""

SERVICE, METHOD = "stepwire.Transport", "Connect"
MESSAGE_BYTES_MAX = 256 << 10
# After close(), the peer has this long to take what was written.
LINGER_SECONDS = 2.0

OPTIONS = [
    ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
    # The window is fixed. Left to itself, gRPC widens it, and buffers as much for a slow reader.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    # A peer whose machine has gone sends no reset. Pings notice it in about half a minute.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
