//! A UCX shared-memory transport.

pub mod launch;
