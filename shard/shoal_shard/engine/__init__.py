"""What runs inside a rank: its start-up, its step loop, and the device work of a step."""
