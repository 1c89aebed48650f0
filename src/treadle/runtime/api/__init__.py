"""What programs call: arrays, launches, copies, tapes and graphs. Each turns a call into commands."""
