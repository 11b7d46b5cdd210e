//! Why a call failed, and why a node's XPMEM cannot be used.

use std::io;
use std::path::PathBuf;

use crate::constants::{DEVICE, MAJOR_VERSION};
use crate::variant::Variant;

/// A failed operation on a working XPMEM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The library or the kernel refused.
    #[error("{call} failed: {}", io::Error::from_raw_os_error(*errno))]
    Call {
        /// The call's name.
        call: &'static str,
        /// The `errno` that it left.
        errno: i32,
    },
    /// The range is empty, is not page-aligned, or wraps around.
    #[error("{len} bytes at {start:#x} are not a valid range")]
    Range {
        /// The address or offset.
        start: usize,
        /// The length.
        len: usize,
    },
    /// The value was made before a `fork`, and this is the child.
    #[error("XPMEM was opened by the parent of this forked process")]
    Forked,
    /// The program has closed or replaced a descriptor of the device, which ends its XPMEM.
    #[error("the program has closed {DEVICE}")]
    Closed,
}

impl Error {
    /// The `errno` that stands for this error in C.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Call { errno, .. } => *errno,
            Self::Range { .. } => libc::EINVAL,
            Self::Forked => crate::constants::ERRNO_NOPROC,
            Self::Closed => libc::EBADF,
        }
    }
}

/// Why XPMEM is not in use. It displays the cause; [`remedy`](Self::remedy) says what to do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unusable {
    /// The choice was [`Choice::None`](crate::Choice::None).
    #[error("XPMEM is switched off")]
    SwitchedOff,
    /// There is no device.
    #[error("{DEVICE} does not exist")]
    NoDevice,
    /// The device is there, but this user may not open it.
    #[error("no permission to open {DEVICE} (owner {owner}, mode {mode:04o})")]
    DeviceDenied {
        /// The owner's user id.
        owner: u32,
        /// The permission bits.
        mode: u32,
    },
    /// What has the device's name is something else.
    #[error("{DEVICE} is not an XPMEM device")]
    NotTheDevice,
    /// The module's calls may mean something else.
    #[error("the XPMEM module has major version {} ({:#x}), and only {MAJOR_VERSION} is known", .0 >> 16, .0)]
    ModuleVersion(u32),
    /// A variant that needs a library was the only one allowed.
    #[error("no libxpmem was found")]
    NoLibrary,
    /// The library could not be loaded, or lacks a call.
    #[error("cannot use {}: {reason}", path.display())]
    BadLibrary {
        /// The library.
        path: PathBuf,
        /// The loader's message, or the missing symbol.
        reason: String,
    },
    /// The library is not of the forced variant.
    #[error("the {wanted} variant was asked for, but {} is of the {found} variant", path.display())]
    OtherVariant {
        /// The library.
        path: PathBuf,
        /// Its variant.
        found: Variant,
        /// The forced one.
        wanted: Variant,
    },
    /// The variant's Cargo feature is off.
    #[error("this build has no {0} back end")]
    NotCompiledIn(Variant),
    /// The back end could not share this process's own memory.
    #[error("the {variant} back end failed its self-test: {reason}")]
    SelfTest {
        /// The back end.
        variant: Variant,
        /// The step that failed.
        reason: String,
    },
    /// The process or the node is short of descriptors or memory. Detection may succeed later.
    #[error("XPMEM cannot be set up for now: {}", io::Error::from_raw_os_error(*errno))]
    Shortage {
        /// The `errno` of the call that failed.
        errno: i32,
    },
}

impl Unusable {
    /// The shortage that an `errno` stands for, if it does.
    pub(crate) fn shortage(errno: i32) -> Option<Self> {
        [
            libc::EMFILE,
            libc::ENFILE,
            libc::ENOMEM,
            libc::EAGAIN,
            libc::EINTR,
        ]
        .contains(&errno)
        .then_some(Self::Shortage { errno })
    }

    /// What a user or an administrator can do about it, as a sentence.
    pub fn remedy(&self) -> String {
        match self {
            Self::SwitchedOff => "Set the variant to auto.".into(),
            Self::NoDevice => format!(
                "Ask an administrator to load the module (modprobe xpmem). In a container, bind \
                 {DEVICE} into it."
            ),
            Self::DeviceDenied { .. } => format!(
                "Ask an administrator for chmod 666 {DEVICE}, made lasting by the udev rule \
                 KERNEL==\"xpmem\", MODE=\"0666\". In a container, allow the device too."
            ),
            Self::NotTheDevice => {
                format!("Ask an administrator to remove {DEVICE} and load the xpmem module again.")
            }
            Self::ModuleVersion(_) => {
                format!("Ask an administrator for an XPMEM module of version {MAJOR_VERSION}.x.")
            }
            Self::NoLibrary => {
                "Add the folder of libxpmem to LD_LIBRARY_PATH, or use the device variant.".into()
            }
            Self::BadLibrary { .. } => {
                "Give the full path of this node's libxpmem, or name no library.".into()
            }
            Self::OtherVariant { found, wanted, .. } => {
                format!(
                    "Set the variant to auto or {found}, or name a library of the {wanted} variant."
                )
            }
            Self::NotCompiledIn(variant) => format!("Rebuild with the Cargo feature `{variant}`."),
            Self::SelfTest {
                variant: Variant::Device,
                ..
            } => "Name the libxpmem that came with the module, and look in dmesg for its messages."
                .into(),
            Self::SelfTest { .. } => {
                "Name the libxpmem that came with the module, or try the device variant.".into()
            }
            Self::Shortage { .. } => "Raise ulimit -n or ulimit -v, or try again.".into(),
        }
    }
}
