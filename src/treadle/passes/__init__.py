"""Transformations and analyses of the IR, one to a file. `pipeline` puts the transformations in order."""
