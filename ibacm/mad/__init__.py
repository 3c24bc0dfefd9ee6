"""Layouts of the SA and address-protocol datagrams. No I/O."""
