//! The peers that have been found.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::local::Local;
use super::remote::Peer;
use super::wire::ProcessId;
use crate::error::{Error, Result};
use crate::sync::lock;

pub struct Directory {
    local: Arc<Local>,
    /// By token.
    peers: Mutex<BTreeMap<u64, Arc<Peer>>>,
}

impl Directory {
    pub fn new(local: &Arc<Local>) -> Self {
        Self {
            local: Arc::clone(local),
            peers: Mutex::default(),
        }
    }

    /// The peer, which may have died since it was first found.
    #[inline(always)]
    pub fn find(&self, id: ProcessId) -> Result<Arc<Peer>> {
        let token = id.token;
        if let Some(peer) = lock(&self.peers).get(&token) {
            return (peer.id == id)
                .then(|| Arc::clone(peer))
                .ok_or(Error::Malformed("address"));
        }
        self.add(id)
    }

    #[cold]
    fn add(&self, id: ProcessId) -> Result<Arc<Peer>> {
        let peer = Arc::new(Peer::open(&self.local, id)?);
        Ok(Arc::clone(
            lock(&self.peers).entry(id.token).or_insert(peer),
        ))
    }

    pub fn knows(&self, token: u64) -> bool {
        lock(&self.peers).contains_key(&token)
    }

    pub fn len(&self) -> usize {
        lock(&self.peers).len()
    }

    /// Gives back what dead peers, and allocations that were freed at either end, still take.
    pub fn tidy(&self) {
        let peers: Vec<_> = lock(&self.peers).values().cloned().collect();
        for peer in peers {
            if peer.is_alive() {
                peer.trim();
            } else if lock(&self.peers).remove(&{ peer.id.token }).is_some() {
                peer.let_go();
            }
        }
        self.local.opener.forget_dead();
        self.local.arena.reclaim();
    }
}
