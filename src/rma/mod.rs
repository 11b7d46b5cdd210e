//! One-sided transfers: keys, the choice of a path, and cooperative copy.

pub mod access;
pub mod attachments;
pub mod cooperate;
pub mod direct;
pub mod key;
pub mod registry;
pub mod reuse;
