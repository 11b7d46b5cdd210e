//! Shared memory: the arena, mappings of it, and typed layouts in those. Nothing here needs a thread,
//! XPMEM or a peer.

pub mod arena;
mod free_list;
pub mod layout;
pub mod lull;
pub mod mapping;
pub mod segment;
pub mod store;
