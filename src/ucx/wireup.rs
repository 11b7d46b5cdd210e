//! UCP's wire-up request, from a peer that has died since it sent it.
//!
//! If no transport reaches the sender, UCP fails an endpoint that has no configuration yet, and
//! reads out of bounds: 1.22 crashes. So while such a request is handled, a peer that is gone counts
//! as one that has not answered yet. Its endpoint is made, and fails on first use.

use std::cell::Cell;

use crate::error::Error;

/// The active message that carries it, in every release.
pub const AM_ID: usize = 1;

thread_local!(static HANDLING: Cell<bool> = const { Cell::new(false) });

#[cold]
pub fn handle(deliver: impl FnOnce()) {
    let outer = HANDLING.replace(true);
    deliver();
    HANDLING.set(outer);
}

/// Whether to go on, and connect later, after this error in reaching a peer.
pub fn may_connect_later(error: Error) -> bool {
    match error {
        Error::NoAnswer => true,
        Error::PeerGone | Error::Unreachable(_) => HANDLING.get(),
        _ => false,
    }
}
