"""The control socket, the status and the metrics."""
