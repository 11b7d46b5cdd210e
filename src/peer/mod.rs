//! Other processes: who they are, whether they live, and how to reach their memory.

pub mod directory;
pub mod header;
pub mod liveness;
pub mod owner;
pub mod remote;
pub mod wakeup;
pub mod wire;
