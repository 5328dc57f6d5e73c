"""The activation operator."""
