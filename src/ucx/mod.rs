//! All that knows UCX. It is a C interface throughout, so `unsafe` is allowed in the modules that
//! UCX calls, and stops at the calls into `transport`.
//!
//! The plugin is two UCX components with one transport name, because capabilities are per interface:
//! `queue` has messages and what needs a mapping, and `copy` has zero-copy on any memory.

pub mod library;
pub mod plugin;
pub mod release;

mod address;
pub mod boundary;
mod component;
mod config;
mod copy;
mod cost;
mod decoy;
mod descriptors;
mod domain;
mod ep;
#[cfg(test)]
mod header_tests;
mod iface;
mod md;
mod messages;
mod neighbours;
mod one_sided;
mod pending;
mod queue;
mod signs;
mod sys;
mod trace;
mod wireup;
mod zcopy;

pub use sys::Status;
