"""Infrastructure for all operators: backends, validation, registration, sharding, kernel launch and replay."""
