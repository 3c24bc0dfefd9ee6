"""Netlink: path requests, device events and resources, IPoIB."""
