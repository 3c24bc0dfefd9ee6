"""The daemon. Its interface is the `ibacm` program; these modules are internal."""

__version__ = "0.2.0"
