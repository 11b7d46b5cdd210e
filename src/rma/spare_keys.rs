//! Keys that were released, kept for the next rendezvous with the same peer.
//!
//! To open a key and drop it takes a dozen atomic operations. To renew a spare one takes five.
//! Keys are dropped outside the lock, as UCX hooks `munmap`.

use std::sync::{Arc, Mutex};

use super::key::Key;
use super::remote_key::RemoteKey;
use crate::cpu::tuning::SPARE_KEYS;
use crate::os::fork::PerProcess;
use crate::sync::lock;

static SPARES: PerProcess<Mutex<Spares>> = PerProcess::new();

#[derive(Default)]
struct Spares {
    /// That of the runtime whose keys are kept. An older one's would keep its memory.
    token: Option<u64>,
    /// Each with the kind of component that opened it.
    keys: [Option<(u32, Arc<RemoteKey>)>; SPARE_KEYS],
}

/// An open key for `wire`, if a component of this kind has released one like it.
#[inline(always)]
pub fn renew(wire: Key, kind: u32) -> Option<Arc<RemoteKey>> {
    let spare = lock(SPARES.get()).keys[place(wire)].take_if(|spare| spare.0 == kind);
    let (_, mut key) = spare?;
    Arc::get_mut(&mut key)?.renew(wire).then_some(key)
}

#[inline(always)]
pub fn keep(key: Arc<RemoteKey>, kind: u32) {
    let mut spares = lock(SPARES.get());
    let _dropped = if spares.token == Some(key.peer.our_token()) && key.is_renewable() {
        spares.keys[place(key.wire)].replace((kind, key))
    } else {
        Some((kind, key))
    };
    drop(spares);
}

/// Drops them all. From now on, those of the runtime with this token are kept.
pub fn restart(token: u64) {
    let fresh = Spares {
        token: Some(token),
        ..Spares::default()
    };
    let _dropped = std::mem::replace(&mut *lock(SPARES.get()), fresh);
}

/// Drops them all, and keeps no more, unless another runtime has started since this one.
pub fn end(token: u64) {
    let mut spares = lock(SPARES.get());
    let _dropped = (spares.token == Some(token)).then(|| std::mem::take(&mut *spares));
    drop(spares);
}

#[inline(always)]
fn place(wire: Key) -> usize {
    wire.owner.token as usize % SPARE_KEYS
}
