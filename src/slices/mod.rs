//! Many slices of another process's buffer in one call, with no UCX.
//!
//! One process makes an [`Export`] and hands over its key by any means. Another process of the same
//! user and node opens the key as a [`Remote`], and gathers or scatters lists of ranges.
//!
//! ```
//! use uct_xpshm::slices::{Export, Remote, Rights};
//!
//! let export = Export::allocate(1 << 20, Rights::ReadWrite)?;
//! export.write(1000, b"many slices")?;
//! let key = export.key();
//!
//! // Usually in another process:
//! let remote = Remote::open(&key)?;
//! let mut bytes = [0; 10];
//! remote.gather(&[1005..1011, 1000..1004], &mut bytes)?;
//! assert_eq!(&bytes, b"slicesmany");
//! # Ok::<(), uct_xpshm::Error>(())
//! ```

mod c;
mod export;
mod remote;

use std::sync::LazyLock;

pub use export::{Export, Rights};
pub use remote::Remote;

use crate::peer::wire::{Key, Record};
use crate::runtime::Process;
use crate::settings::Settings;
use crate::{Error, Result};

/// The length of a key, in bytes.
pub const KEY_LEN: usize = Key::PACKED_LEN;

/// This process's state, which the first call sets up from the settings unless UCX already has.
fn process() -> Result<&'static Process> {
    static SETTINGS: LazyLock<std::result::Result<Settings, String>> =
        LazyLock::new(|| Settings::read().map_err(|bad| bad.to_string()));
    let process = match Process::current() {
        Some(process) => process,
        None => {
            let settings = SETTINGS.as_ref().map_err(|bad| Error::Invalid(bad))?;
            crate::log::start(settings.log);
            Process::start(settings)?
        }
    };
    static FAILURE: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    match process.forced_variant_failure() {
        Some(failure) => Err(Error::Invalid(FAILURE.get_or_init(|| failure))),
        None => Ok(process),
    }
}
