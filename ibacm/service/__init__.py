"""Being a system service: the lock, the log, detaching and systemd."""
