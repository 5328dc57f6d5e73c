"""The Triton backend of the functions in `rows`."""
