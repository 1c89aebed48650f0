"""What every LLVM target shares: writing LLVM's text, arithmetic, and elementary functions."""
