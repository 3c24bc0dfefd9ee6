"""The flags of rdma-core's ib_acme."""
