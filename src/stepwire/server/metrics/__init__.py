"""What a server says of itself: stats, Prometheus's metrics and readiness."""
