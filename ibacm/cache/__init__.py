"""An endpoint's cache. It is passive: it is given the time, does no I/O and calls nobody."""
