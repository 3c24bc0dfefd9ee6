"""What every part of the daemon uses: its context, counters, limits, waiting and retries."""
