//! The `xpshm` component: messages, and the one-sided operations that need a mapping.

mod descriptors;
mod held;
mod one_sided;
mod packed;
mod packer;
mod receive;
mod rendezvous;
mod send;
mod sizes;
mod state;
mod transport;

pub use state::Am;
