//! Transfers between the processes of a node. Nothing here knows UCX.

pub mod access;
pub mod cooperate;
pub mod counters;
pub mod directory;
pub mod header;
pub mod key;
pub mod peer;
pub mod process;
pub mod queue;
pub mod registry;
pub mod wire;

mod alarm;
mod area;
mod direct;
mod report;
mod reuse;
mod service;
mod windows;

pub use alarm::Alarm;

/// Spreads a number's bits over a word, for tables and checksums.
#[inline]
fn mix(value: u64) -> u64 {
    let product = u128::from(value) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
