"""The CUDA back end: one GPU thread for each thread, through LLVM to PTX. Start with `emission`."""
