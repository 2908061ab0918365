"""Private: batch scheduling, worker processes, compilation caches and signal handling."""
