"""Being a system service: the lock, the log, detaching, systemd and installed files."""
