//! The one error type of the transport.

use nix::errno::Errno;

/// Why an operation failed. It is `Copy`, so that failing allocates nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An address, key or shared header is not one that this version wrote.
    #[error("the {0} is truncated, corrupt, or from another version of xpshm")]
    Malformed(&'static str),
    /// No memory can be shared with the peer, or no path serves this key.
    #[error("the peer cannot be reached: {0}")]
    Unreachable(&'static str),
    /// The peer is alive but has not answered yet. It may be stopped.
    #[error("the peer has not answered yet")]
    NoAnswer,
    /// The peer has exited, or has closed its interface.
    #[error("the peer has gone")]
    PeerGone,
    /// The key's memory is no longer registered.
    #[error("the key is stale: its memory is no longer registered")]
    StaleKey,
    /// The range is not within the key's.
    #[error("the range is outside the key's memory")]
    OutOfRange,
    /// The key does not grant this kind of access.
    #[error("the key does not allow this access")]
    Forbidden,
    /// Part of the source cannot be read, or part of the target cannot be written.
    #[error("a buffer is not accessible")]
    Fault,
    /// The operation was withdrawn before it finished.
    #[error("the operation was cancelled")]
    Cancelled,
    /// An argument that no state of the peer could make right.
    #[error("{0}")]
    Invalid(&'static str),
    /// A system call failed.
    #[error("{0}: {1}")]
    System(&'static str, Errno),
}

impl Error {
    pub(crate) const INHERITED: Self =
        Self::Invalid("this object belongs to the process that forked this one");

    pub(crate) fn is_want_of_descriptors(self) -> bool {
        matches!(self, Self::System(_, Errno::EMFILE | Errno::ENFILE))
    }

    /// Whether the same call may well work a moment later.
    pub(crate) fn may_pass(self) -> bool {
        use Errno::{EAGAIN, EINTR, EMFILE, ENFILE, ENOBUFS, ENOLCK, ENOMEM};
        matches!(
            self,
            Self::NoAnswer
                | Self::System(
                    _,
                    EMFILE | ENFILE | ENOMEM | ENOBUFS | ENOLCK | EAGAIN | EINTR
                )
        )
    }
}

/// The result of a transport operation.
pub type Result<T> = std::result::Result<T, Error>;

/// Names the step in which a system call failed.
pub(crate) trait During<T> {
    fn during(self, step: &'static str) -> Result<T>;
}

impl<T> During<T> for nix::Result<T> {
    fn during(self, step: &'static str) -> Result<T> {
        self.map_err(|errno| Error::System(step, errno))
    }
}

impl<T> During<T> for std::io::Result<T> {
    fn during(self, step: &'static str) -> Result<T> {
        self.map_err(|error| Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO)))
            .during(step)
    }
}
