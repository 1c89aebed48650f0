"""Transformations and analyses of the IR, one to a file. `pipeline` puts in order those that precede autodiff."""
