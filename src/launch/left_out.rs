//! Why the plugin will not carry a job.

/// A cause, and its remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}. {remedy}")]
pub struct LeftOut {
    /// A clause that can follow "because".
    pub cause: String,
    /// A sentence.
    pub remedy: String,
}

impl LeftOut {
    /// From a clause and a sentence.
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            remedy: remedy.into(),
        }
    }
}
