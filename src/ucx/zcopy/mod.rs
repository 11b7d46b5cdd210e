//! The `xpshm_copy` component: zero-copy put and get on any host memory, shared with the peer.
//!
//! With XPMEM, `process_vm_*` cannot promise to outlive a peer: see [`ErrorMode`]. A transport is not told
//! whether an endpoint is in UCP's peer-failure mode. So there this component withdraws that promise, and a
//! second one, `xpshm_safe`, makes it. UCP takes that only where it needs the promise.
//!
//! [`ErrorMode`]: crate::rma::remote_key::ErrorMode

mod deferral;
mod state;
mod transfers;
mod transport;

pub use state::Zcopy;
