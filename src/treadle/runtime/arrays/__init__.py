"""Arrays, and what Python does with them. Start with `array`."""
