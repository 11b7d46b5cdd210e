//! System calls behind safe types, and the fault guard.

pub mod cma;
pub mod datagram;
pub mod descriptor;
pub mod fork;
pub mod futex;
pub mod guard;
pub mod heap_library;
pub mod host;
pub mod huge_pages;
pub mod imports;
pub mod limits;
pub mod membarrier;
pub mod pages;
pub mod slabs;
pub mod thread;
