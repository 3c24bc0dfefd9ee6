"""Client sockets, the control socket and metrics."""
