"""The CPU back end. Threads are lanes of a vector, and chunks of vectors go to cores. Start with `emitter`."""
