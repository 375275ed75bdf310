"""Runs ranks of the real libnccl without a GPU, for its sockets, threads and RAS."""
