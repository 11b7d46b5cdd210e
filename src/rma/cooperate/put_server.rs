//! The side that writes its own revocable memory, for the peers that [ask](super::put_client).

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use super::helper::Helper;
use super::table::JobTable;
use crate::error::Result;
use crate::rma::access::Access;
use crate::rma::context::Context;
use crate::rma::remote_key::{ErrorMode, RemoteKey};
use crate::shm::arena::Block;
use crate::shm::layout::Shared;
use crate::sync::lock;

/// A process has one. Any thread that polls does its work, and else the service thread.
pub struct PutServer {
    table: Shared<JobTable>,
    last_ring: AtomicU64,
    helper: Mutex<Helper>,
    _block: Block,
}

impl PutServer {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let local = &context.local;
        let mut block = local.arena.allocate(JobTable::BYTES)?;
        // A writer whose bytes have all arrived may have yet to see that.
        block.keep_for_peers(JobTable::BYTES);
        let table = JobTable::create(block.mapping(), local.id.token);
        local.header.put_table.store(block.offset(), Release);
        let access = Access::for_any_thread(context);
        Ok(Self {
            helper: Mutex::new(Helper::new(table.clone(), ErrorMode::PeerFailure, access)),
            table,
            last_ring: AtomicU64::new(0),
            _block: block,
        })
    }

    /// For a thread that polls. Unless there is a new put, it costs two loads.
    pub fn serve_if_rung(&self) {
        if self.table.doorbell.load(Relaxed) != self.last_ring.load(Relaxed)
            && let Ok(helper) = self.helper.try_lock()
        {
            self.work(&helper);
        }
    }

    /// For the service thread, which is woken by a peer that has waited.
    pub fn serve(&self) {
        if self.table.doorbell.load(Relaxed) != 0 {
            let helper = lock(&self.helper);
            // Asking after a writer costs system calls.
            if self.table.is_full() {
                helper.tidy();
            }
            self.work(&helper);
        }
    }

    /// Detaches from peers that have died.
    pub fn tidy(&self) {
        if let Ok(helper) = self.helper.try_lock() {
            helper.access.tidy();
        }
    }

    /// Returns once no other thread is in a chunk that it began before this call.
    ///
    /// A dead writer's memory can still be mapped, so a chunk goes on after its death. UCP gives the
    /// target back when it hears of that death, and its older protocols do not revoke the key first.
    pub fn wait_for_chunk(&self) {
        drop(lock(&self.helper));
    }

    /// Notes a transfer of all of a key's memory, and says whether XPMEM pays for it. It is here for
    /// callers that have no interface at hand.
    pub fn is_reused(&self, key: &RemoteKey) -> bool {
        lock(&self.helper).access.is_reused(key)
    }

    fn work(&self, helper: &Helper) {
        // A put that this pass is too early to see is served when its peer wakes the thread.
        (self.last_ring).store(self.table.doorbell.load(Acquire), Relaxed);
        helper.help_all(0);
    }
}
