"""FP8 formats and scale arithmetic."""
