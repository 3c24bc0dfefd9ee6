"""The client sockets."""
