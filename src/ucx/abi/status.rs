//! `ucs_status_t`.

use crate::error::Error;

/// A packed enum: one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub i8);

impl Status {
    pub const OK: Self = Self(0);
    pub const INPROGRESS: Self = Self(1);
    pub const NO_RESOURCE: Self = Self(-2);
    pub const IO_ERROR: Self = Self(-3);
    pub const NO_MEMORY: Self = Self(-4);
    pub const INVALID_PARAM: Self = Self(-5);
    pub const UNREACHABLE: Self = Self(-6);
    pub const INVALID_ADDR: Self = Self(-7);
    pub const NO_DEVICE: Self = Self(-14);
    pub const BUSY: Self = Self(-15);
    pub const CANCELED: Self = Self(-16);
    pub const UNSUPPORTED: Self = Self(-22);
    pub const REJECTED: Self = Self(-23);
    pub const CONNECTION_RESET: Self = Self(-25);

    #[inline(always)]
    pub fn into_result(self) -> Result<(), Self> {
        if self == Self::OK { Ok(()) } else { Err(self) }
    }
}

impl From<Error> for Status {
    #[cold]
    fn from(error: Error) -> Self {
        tracing::debug!(%error, "an operation failed");
        match error {
            Error::Malformed(_) | Error::Invalid(_) => Self::INVALID_PARAM,
            Error::Unreachable(_) | Error::NoAnswer => Self::UNREACHABLE,
            Error::PeerGone => Self::CONNECTION_RESET,
            Error::StaleKey | Error::OutOfRange | Error::Fault => Self::INVALID_ADDR,
            Error::Forbidden => Self::REJECTED,
            Error::Cancelled => Self::CANCELED,
            Error::System(_, nix::Error::ENOMEM | nix::Error::EFBIG) => Self::NO_MEMORY,
            Error::System(..) => Self::IO_ERROR,
        }
    }
}
