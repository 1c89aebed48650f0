"""The CPU as a device. Start with `device`."""
