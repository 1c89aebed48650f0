"""Operations on whole arrays: scans, sorts, reductions and casts."""
