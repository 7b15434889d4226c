"""A rank's process: its start-up, its step loop, and what it tells its supervisor and its peers."""
