//! A worker's mailbox: ordered messages from any number of senders.
//!
//! A sender starts with *cells*. It claims a free one, fills it, and pushes it on a stack that the
//! receiver takes whole. A sender that keeps talking leases a *lane*: a ring of its own, where a
//! small message is one cache line, written with no atomic read-modify-write.
//!
//! Nothing half-written is ever in anybody else's way, and each claim holds its owner's witness, so
//! what a dead sender held can be taken back.

mod contents;
mod distance;
mod forecast;
mod hush;
mod layout;
#[cfg(all(test, loom))]
mod models;
mod pace;
mod receiver;
mod ring;
mod sender;
#[cfg(all(test, not(loom)))]
mod tests;

pub use contents::{Contents, Parts, SHORTEST_UNCACHED};
pub use layout::{Geometry, MAX_INLINE, MAX_MESSAGE};
pub use receiver::{Message, Receiver};
pub use sender::{Full, Preparation, SendParams, Sender};
