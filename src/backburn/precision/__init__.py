"""The precision report behind `backburn check`, which compares attention with a float64 reference."""
