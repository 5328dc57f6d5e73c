"""Device functions that depend on no operator."""
