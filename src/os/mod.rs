//! What the transport needs from Linux and the CPU, behind safe types.

pub mod arena;
pub mod cma;
pub mod copy;
pub mod datagram;
pub mod futex;
pub mod guard;
pub mod hooks;
pub mod host;
pub mod huge_pages;
pub mod life;
pub mod mapping;
pub mod pages;
pub mod segment;
pub mod span;
pub mod witness;
