//! System calls, behind safe types.

pub mod cma;
pub mod datagram;
pub mod futex;
pub mod guard;
pub mod hooks;
pub mod host;
pub mod huge_pages;
pub mod pages;
