//! One safe API over every XPMEM: hjelmn's library and its forks, HPE/SGI's, or the bare device.
//!
//! XPMEM lets a process map another's memory. [`detect`] finds which kind this node has, proves it
//! on the process's own memory, and gives an [`Xpmem`]. The exporter sends a [`SegmentId`] to its
//! peer, which takes a [`Permit`] for it and makes [`Attachment`]s.
//!
//! ```
//! use xpmem_shim::{Options, detect};
//!
//! # fn main() -> Result<(), xpmem_shim::Error> {
//! match detect(&Options::default()).xpmem {
//!     Ok(xpmem) => {
//!         let data = vec![7_u8; 100];
//!         let address = data.as_ptr() as usize;
//!         let extent = xpmem.covering(address, data.len())?;
//!
//!         // In the peer, which was sent `extent` and `address`:
//!         let in_page = address % xpmem_shim::page_size();
//!         let permit = xpmem.permit(extent.id)?;
//!         let window = permit.attach(address - in_page - extent.base, in_page + 100)?;
//!         // SAFETY: `data` is alive, and nobody writes to it.
//!         assert_eq!(unsafe { window.as_ptr().add(in_page).read_volatile() }, 7);
//!     }
//!     Err(why) => eprintln!("no XPMEM: {why}. {}", why.remedy()),
//! }
//! # Ok(())
//! # }
//! ```
//!
//! # What is safe
//!
//! No call here reads or writes shared memory, or maps over memory that it does not own. An
//! attachment gives only a raw pointer, because its bytes can change at any time, and touching them
//! raises SIGBUS where the exporter has a hole or has exited. Exports have mode 0600: like
//! `/proc/PID/mem`, they let the user's other processes write here, which Rust cannot rule out.
//!
//! # Neighbours and `fork`
//!
//! Closing any descriptor of `/dev/xpmem` destroys all of a process's XPMEM state, an MPI library's
//! too. So this crate closes none, unloads no library, and removes only what it made. If the
//! program closes one, every later call returns [`Error::Closed`], and reaches no other file.
//!
//! A forked child inherits nothing that works. There, inherited values return [`Error::Forked`] and
//! do nothing when dropped, and [`detect`] starts afresh.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("XPMEM exists only on 64-bit Linux");

mod attach;
pub mod backend;
mod constants;
mod detect;
mod device_file;
mod driver;
mod error;
mod export;
mod library;
mod memory;
mod origin;
mod places;
mod search;
mod self_test;
mod variant;

pub use attach::{Attachment, Permit};
pub use detect::{Detection, Options, detect, detect_without_exporting};
pub use error::{Error, Unusable};
pub use export::{Extent, Segment, SegmentId, Xpmem};
pub use memory::{end_of_user_space, page_size};
pub use variant::{BUILD_LIBRARY, BUILD_VARIANT, Choice, Variant};
