"""The transpose operator."""
