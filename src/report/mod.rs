//! What carried the bytes, for `UCX_XPSHM_REPORT`.

pub mod counters;
pub mod file;
pub mod folder;
mod json;
mod mirror;
