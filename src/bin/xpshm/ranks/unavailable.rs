//! The error that skips a case.

/// Something that this machine lacks, which is a reason to skip and not a failure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub String);
