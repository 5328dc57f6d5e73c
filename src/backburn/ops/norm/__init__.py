"""The norm operator."""
