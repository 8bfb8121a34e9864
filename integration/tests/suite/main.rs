//! The integration tests: one module a topic, all against the built executable.
