"""The softmax operator."""
