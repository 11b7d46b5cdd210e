//! The declarations of UCX that are the same in every supported release.
//!
//! What moves between releases is in [`release`](super::release). The published `ucx-sys` crate
//! cannot serve: it binds UCX 1.4, needs Mellanox OFED to build, and lacks the internal structs.

pub mod flags;
mod ops;
mod status;
mod types;

pub use ops::*;
pub use status::Status;
pub use types::*;
