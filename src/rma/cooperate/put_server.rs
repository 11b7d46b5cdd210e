//! The side that writes its own revocable memory, for the peers that [ask](super::put_client).

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use super::helper::HelperPass;
use super::table::JobTable;
use crate::rma::access::Access;
use crate::rma::key::{ErrorMode, RemoteKey};
use crate::runtime::{Process, lock};

/// A process has one. Any thread that polls does its work, and else the service thread.
pub struct PutServer {
    board: JobTable,
    last_bell: AtomicU64,
    /// Made at the first use. Whoever holds it is the board's only helper.
    access: Mutex<Option<Access>>,
}

impl PutServer {
    pub fn new(board: JobTable) -> Self {
        Self {
            board,
            last_bell: AtomicU64::new(0),
            access: Mutex::new(None),
        }
    }

    /// For a thread that polls. Unless there is a new errand, it costs two loads.
    pub fn serve_if_rung(&self, process: &'static Process) {
        if self.board.bell().load(Relaxed) != self.last_bell.load(Relaxed)
            && let Ok(access) = self.access.try_lock()
        {
            self.work(process, access);
        }
    }

    /// For the service thread, which is woken by a peer that has waited.
    pub fn serve(&self, process: &'static Process) {
        if self.board.bell().load(Relaxed) != 0 {
            let access = lock(&self.access);
            // Asking after a writer costs system calls, and can hold its address space: see `ErrorMode`.
            if self.board.is_full() {
                self.board.sweep(process.id.token);
            }
            self.work(process, access);
        }
    }

    /// Returns once no other thread is in a chunk that it began before this call.
    ///
    /// A dead writer's memory can still be mapped, so a chunk goes on after its death. UCP gives the
    /// target back when it hears of that death, and its older protocols do not revoke the key first.
    pub fn wait_for_chunk(&self) {
        drop(lock(&self.access));
    }

    /// [`Access::window_pays`] for all of a key's range, where no interface is at hand.
    pub fn window_pays(&self, process: &'static Process, key: &RemoteKey) -> bool {
        let mut access = lock(&self.access);
        let access = access.get_or_insert_with(|| Access::new(process));
        access.window_pays(key, key.wire.start, key.wire.len as usize)
    }

    fn work(&self, process: &'static Process, mut access: MutexGuard<Option<Access>>) {
        // An errand that this pass is too early to see is served when its peer wakes the thread.
        self.last_bell
            .store(self.board.bell().load(Relaxed), Relaxed);
        let shift = HelperPass {
            board: &self.board,
            access: access.get_or_insert_with(|| Access::new(process)),
            caution: ErrorMode::PeerFailure,
        };
        shift.work_from(0);
    }
}
