//! Relayed gets: the owner of a buffer copies it through a ring, as its reader asks.
//!
//! The kernel pins each small page that `process_vm_readv` reads, which can cost more than a second copy.
//! The reader depends on nobody: while the ring stays empty, it reads from the back of the buffer by
//! that system call.

mod channel;
mod feeder;
mod fetcher;
#[cfg(all(test, loom))]
mod models;
mod pace;
mod protocol;
#[cfg(all(test, not(loom)))]
mod tests;

pub use channel::Channel;
pub use feeder::Feeder;
pub use fetcher::Fetcher;
pub use pace::Paces;
