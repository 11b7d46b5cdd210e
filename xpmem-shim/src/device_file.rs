//! What is wrong with the device, learnt without opening it, since it could not be closed again.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use crate::constants::DEVICE;
use crate::error::{Error, Unusable};
use crate::variant::Variant;

pub(crate) fn fault() -> Option<Unusable> {
    let file = match fs::metadata(DEVICE) {
        Ok(file) => file,
        Err(error) => return (error.kind() == ErrorKind::NotFound).then_some(Unusable::NoDevice),
    };
    if !file.file_type().is_char_device() {
        return Some(Unusable::NotTheDevice);
    }
    let allowed = access(DEVICE, AccessFlags::R_OK | AccessFlags::W_OK);
    matches!(allowed, Err(Errno::EACCES | Errno::EPERM)).then(|| Unusable::DeviceDenied {
        owner: file.uid(),
        mode: file.mode() & 0o777,
    })
}

/// Explains a call that failed during detection: by the device if that is at fault.
pub(crate) fn blame(variant: Variant, error: Error) -> Unusable {
    fault()
        .or_else(|| Unusable::shortage(error.errno()))
        .unwrap_or_else(|| Unusable::SelfTest {
            variant,
            reason: error.to_string(),
        })
}
