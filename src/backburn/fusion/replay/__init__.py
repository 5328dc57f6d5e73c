"""Replay the operators that a converted `forward` calls, without running or matching that `forward` again."""
