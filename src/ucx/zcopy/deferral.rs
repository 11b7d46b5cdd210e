//! The completions of [deferred gets](crate::rma::deferred).

use std::rc::Rc;
use std::sync::Arc;

use super::state::{Entry, Zcopy};
use crate::error::{Error, Result};
use crate::rma::remote_key::RemoteKey;
use crate::span::Transfer;
use crate::ucx::abi::Status;
use crate::ucx::base::objects::Ep;
use crate::ucx::base::pending::Notice;

impl<const SAFE: bool> Zcopy<SAFE> {
    /// Makes and completes them, and counts them. Those that callbacks add are left for later.
    #[inline(always)]
    pub(super) fn complete_deferred(&self) -> usize {
        let count = self.deferred.count();
        if count == 0 || self.deferred.expects_more() {
            return 0;
        }
        for _ in 0..count {
            match self.make_next() {
                Some((_, notice, Ok(()))) => notice.fire(Status::OK),
                Some((ep, notice, failure)) => ep.notify_later(notice, failure),
                None => break,
            }
        }
        count
    }

    /// Makes them, and leaves their completions to their endpoints.
    #[inline(never)]
    pub(super) fn hand_over_deferred(&self) {
        // A forked child would write to memory that its parent may share, and have used again.
        if self.helper.access.context.local.is_inherited() {
            return;
        }
        while let Some((ep, notice, outcome)) = self.make_next() {
            ep.notify_later(notice, outcome);
        }
    }

    #[inline(always)]
    fn make_next(&self) -> Option<(Rc<Ep<Self>>, Notice, Result<()>)> {
        let ((ep, notice), outcome) = self.deferred.next(&self.helper.access)?;
        ep.state.deferred_gets.update(|count| count - 1);
        Some((ep, notice, outcome))
    }
}

impl<const SAFE: bool> Ep<Zcopy<SAFE>> {
    #[inline(always)]
    pub(super) fn defer(&self, key: Arc<RemoteKey>, get: Transfer<'static>, notice: Notice) {
        self.state.deferred_gets.update(|count| count + 1);
        (self.iface().state.deferred).push(key, get, (self.shared(), notice));
    }

    #[inline(always)]
    pub(super) fn has_deferred(&self) -> bool {
        self.state.deferred_gets.get() != 0
    }

    pub(super) fn cancel_deferred(&self) {
        if self.state.deferred_gets.take() != 0 {
            let cancelled = (self.iface().state.deferred).cancel(|it| std::ptr::eq(&*it.0, self));
            for (_, notice) in cancelled {
                self.notify_later(notice, Err(Error::Cancelled));
            }
        }
    }

    fn notify_later(&self, notice: Notice, outcome: Result<()>) {
        self.queue(Entry::Ended(outcome));
        self.queue(Entry::Notify(notice));
    }
}
