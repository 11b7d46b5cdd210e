//! A UCX shared-memory transport.
