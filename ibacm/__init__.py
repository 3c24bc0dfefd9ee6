"""The daemon. Its interface is the `ibacm` program; these modules are internal."""

__version__ = "0.3.0"
