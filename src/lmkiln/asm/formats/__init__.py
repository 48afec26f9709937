"""One file a format of binaries. Each gives an `Image`, so nothing after them knows of formats."""
