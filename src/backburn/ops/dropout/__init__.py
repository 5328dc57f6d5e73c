"""The dropout operator."""
