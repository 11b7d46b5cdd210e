//! Active messages: a worker's mailbox takes them, in order, from any number of senders.
//!
//! | Way in | For | Atomic operations |
//! |---|---|---|
//! | [`fifo`] | Any sender | One |
//! | [`fastbox`] | Up to 32 senders that keep talking | None |
//!
//! A payload that outgrows its slot lies in a [`cell`](cells), or in a fastbox's own [`ring`]. Nothing
//! half-written is ever in anybody else's way, and each claim names its owner, so what a dead sender
//! held can be taken back. All that is done only for speed is in [`policy`].

pub mod backlog;
mod cells;
mod contents;
mod fastbox;
mod fifo;
mod format;
#[cfg(all(test, loom))]
mod models;
mod policy;
mod receiver;
mod ring;
mod sender;
mod sleep;
#[cfg(all(test, not(loom)))]
mod tests;

pub use contents::{Contents, InPlace, Parts};
pub use format::{Geometry, MAX_IN_RING, MAX_INLINE, MAX_PAYLOAD};
pub use policy::prewrite::Preparation;
pub use receiver::{Message, Receiver};
pub use sender::{Connect, Full, SendParams, Sender};
