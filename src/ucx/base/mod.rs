//! What all components do alike, generic over the traits in [`transport`].

mod address;
pub mod component;
pub mod cost;
mod ep;
mod iface;
mod md;
pub mod objects;
pub mod pending;
mod progress;
mod query;
pub mod rkey;
pub mod trace;
pub mod transport;
