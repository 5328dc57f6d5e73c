"""Linear cross-entropy: the output projection and its loss, without a `[tokens, vocabulary]` tensor."""
