//! Cooperative copy: both ends of a large transfer copy it, from opposite ends.
//!
//! The initiator posts a job in the table of the peer that owns the remote memory, and starts from
//! the front. If that peer polls, it claims chunks from the back. The initiator never waits for a
//! chunk that has not been claimed, and a claimed chunk cannot be revoked.

mod chunking;
mod claim;
#[cfg(all(any(test, fuzzing), not(loom)))]
pub mod fuzzing;
mod helper;
mod initiator;
#[cfg(all(test, loom))]
mod models;
mod put_client;
mod put_server;
mod table;
#[cfg(all(test, not(loom)))]
mod tests;

pub use helper::Helper;
pub use initiator::{Initiator, Outstanding};
pub use put_server::PutServer;
pub use table::JobTable;
