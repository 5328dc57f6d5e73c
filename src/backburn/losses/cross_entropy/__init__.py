"""Cross-entropy over logits that already exist."""
