//! Shared memory: the arena, and mappings of it.

pub mod area;
pub mod arena;
pub mod mapping;
pub mod segment;
