//! One-sided transfers: keys, the paths to a peer's memory, and cooperative copy.

pub mod access;
mod attachments;
pub mod context;
pub mod cooperate;
pub mod deferred;
mod dense;
pub mod key;
pub mod many;
pub mod path;
pub mod registry;
pub mod relay;
pub mod remote_key;
mod reuse;
pub mod spare_keys;
pub mod staging;
#[cfg(all(test, not(loom)))]
mod tests;
mod xpmem;
