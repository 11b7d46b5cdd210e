//! All that knows UCX. It is a C interface throughout, so `unsafe` is allowed in the modules that UCX
//! calls, and stops at the calls into the rest of the crate.
//!
//! UCX's capabilities are per interface, so the one transport name `xpshm` is several components:
//!
//! | Component | Module | Offers |
//! |---|---|---|
//! | `xpshm` | [`am`] | Messages, and the one-sided operations that need a mapping |
//! | `xpshm_copy`, `xpshm_safe` | [`zcopy`] | Zero-copy put and get on any host memory |
//! | `xpshm_decoy` | [`passive`] | Nothing: it keeps UCX's own xpmem from taking large messages |

pub mod abi;
mod am;
mod base;
mod blocking_sends;
mod calls;
mod config;
mod fallback;
mod neighbours;
mod passive;
mod plugin;
mod quirks;
pub mod register;
mod zcopy;
