//! Processes: who they are, whether they live, and how one reaches another's memory.

pub mod allocations;
pub mod directory;
pub mod header;
pub mod holder;
pub mod liveness;
pub mod local;
pub mod mailboxes;
pub mod open;
pub mod owner;
pub mod page_query;
pub mod remote;
pub mod revocation;
pub mod stage;
pub mod wakeup;
pub mod wire;
