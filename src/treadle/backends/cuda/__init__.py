"""The CUDA back end: the CPU's emitter at one lane, through LLVM to PTX. Start with `emission`."""
