"""rdma://HOST:PORT, on libibverbs."""
