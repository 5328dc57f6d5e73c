"""Replay: reduce CPU overhead by tracing a repeated call once and then running only its allocations and launches."""
