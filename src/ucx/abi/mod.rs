//! UCX's binary interface: what all supported releases share, what differs, and which one is loaded.
//!
//! The published `ucx-sys` crate cannot serve: it binds UCX 1.4, needs Mellanox OFED to build, and lacks
//! the internal structs.

mod fields;
pub mod flags;
#[cfg(test)]
mod header_tests;
pub mod library;
pub mod libuct;
mod ops;
pub mod release;
mod signs;
mod status;
mod types;
pub mod ucp;

pub use fields::Fields;
pub use ops::*;
pub use status::Status;
pub use types::*;
