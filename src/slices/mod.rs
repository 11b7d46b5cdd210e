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
mod session;

pub use export::{Export, Rights};
pub use remote::Remote;

pub use session::KEY_LEN;
