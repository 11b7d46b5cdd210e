//! Gets by the kernel that are left for the next poll.
//!
//! After a system call each return is mispredicted, and a poll has fewer to make than UCP's handler. The
//! gets of a stream can also share a call, whose fixed cost may exceed that of copying 32 KiB.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;

use super::access::Access;
use super::key::{Key, rights};
use super::path::Path;
use super::remote_key::{Mappable, RemoteKey};
use crate::cpu::tuning::{BATCH_BYTES, BATCH_WAIT_POLLS};
use crate::error::Result;
use crate::os::cma::{self, MAX_RANGES};
use crate::span::Transfer;

/// An interface's, oldest first. Each comes with a `T`, which stands for whoever waits for it.
#[repr(C)]
pub struct Deferred<T> {
    len: Cell<usize>,
    /// Whether a stream's get has come since the last poll.
    stream_has_grown: Cell<bool>,
    polls_waited: Cell<u8>,
    gets: RefCell<VecDeque<Get<T>>>,
}

struct Get<T> {
    key: Arc<RemoteKey>,
    transfer: Transfer<'static>,
    /// It has shared the call of one before it.
    is_done: bool,
    waiter: T,
}

/// Whether the get is allowed, and would take the system call.
#[inline(always)]
pub fn suits(key: &RemoteKey, get: Transfer) -> bool {
    key.staged_at.is_none()
        && matches!(key.mappable, Mappable::No)
        && get.len() > 0
        && key.allows(get.remote, get.len(), rights::GET).is_ok()
}

impl<T> Default for Deferred<T> {
    fn default() -> Self {
        Self {
            len: Cell::new(0),
            stream_has_grown: Cell::new(false),
            polls_waited: Cell::new(0),
            gets: RefCell::default(),
        }
    }
}

impl<T> Deferred<T> {
    #[inline(always)]
    pub fn count(&self) -> usize {
        self.len.get()
    }

    /// The target stays in use until the waiter is given back.
    #[inline(always)]
    pub fn push(&self, key: Arc<RemoteKey>, transfer: Transfer<'static>, waiter: T) {
        self.stream_has_grown.set(is_streamed(&key));
        self.len.set(self.len.get() + 1);
        self.gets.borrow_mut().push_back(Get {
            key,
            transfer,
            is_done: false,
            waiter,
        });
    }

    /// Call it once a poll. The first polls of a stream bring its requests one at a time.
    #[inline(always)]
    pub fn expects_more(&self) -> bool {
        let waited = self.polls_waited.take();
        let expects = self.stream_has_grown.take() && waited < BATCH_WAIT_POLLS;
        if expects {
            self.polls_waited.set(waited + 1);
        }
        expects
    }

    /// Makes the oldest get.
    #[inline(always)]
    pub fn next(&self, access: &Access) -> Option<(T, Result<()>)> {
        let Get {
            key,
            transfer,
            is_done,
            waiter,
        } = {
            let mut gets = self.gets.borrow_mut();
            if gets.len() > 1 && !gets[0].is_done {
                fetch_together(access, gets.make_contiguous());
            }
            gets.pop_front()?
        };
        self.len.set(self.len.get() - 1);
        match is_done || access.get_at_once(&key, transfer) {
            true => Some((waiter, Ok(()))),
            false => Some((waiter, find_error(access, &key, transfer))),
        }
    }

    /// Gives back the chosen waiters. Their gets may or may not have been made.
    pub fn cancel(&self, is_chosen: impl Fn(&T) -> bool) -> Vec<T> {
        let gets = self.gets.take().into_iter();
        let (chosen, others): (VecDeque<_>, _) = gets.partition(|get| is_chosen(&get.waiter));
        self.len.set(others.len());
        self.gets.replace(others);
        chosen.into_iter().map(|get| get.waiter).collect()
    }
}

#[inline(always)]
fn is_streamed(key: &RemoteKey) -> bool {
    key.wire.flags & Key::STREAMED != 0
}

#[cold]
fn find_error(access: &Access, key: &RemoteKey, get: Transfer) -> Result<()> {
    access.counters.add_message(get.len());
    access.copy(key, Path::Cma, get, 0..get.len())
}

/// Makes the first few in one call, if they are of one stream. After any error, each is left to find its own.
#[inline(never)]
fn fetch_together<T>(access: &Access, gets: &mut [Get<T>]) {
    let is_alike = |get: &&Get<T>| {
        is_streamed(&get.key)
            && get.key.peer.id == gets[0].key.peer.id
            && !cma::is_shifted(get.transfer)
    };
    let stream = gets.iter().take(2 * MAX_RANGES).take_while(is_alike);
    let transfers = first_batch(stream.map(|get| get.transfer).collect());
    let gets = &mut gets[..transfers.len()];
    let are_valid = || gets.iter().all(|get| get.key.is_valid().is_ok());
    let copy = || gets[0].key.cma().and_then(|it| it.copy_many(&transfers));
    if gets.len() > 1 && are_valid() && copy().is_ok() && are_valid() {
        for get in gets {
            get.is_done = true;
            access.count(Path::Cma, get.transfer.len());
            access.counters.add_message(get.transfer.len());
        }
    }
}

/// Half are left for later, so that the sender can refill its first buffers meanwhile.
fn first_batch(mut stream: Vec<Transfer>) -> Vec<Transfer> {
    let mut total = 0usize;
    stream.truncate(stream.len().div_ceil(2));
    stream.retain(|get| {
        total = total.saturating_add(get.len());
        total <= BATCH_BYTES
    });
    stream
}

#[cfg(all(test, not(loom)))]
#[allow(unsafe_code)]
mod tests {
    use super::*;
    use crate::error::Error;
    use crate::os::host::page_size;
    use crate::rma::remote_key::ErrorMode;
    use crate::runtime::Runtime;
    use crate::settings::Settings;
    use crate::span::{Buffer, SpanMut};

    #[test]
    fn a_bad_get_in_a_batch_fails_alone() {
        const GETS: usize = 12;
        let runtime = Runtime::start(&Settings::default()).unwrap();
        let (context, len) = (&runtime.context, 3 * page_size());
        let source = Vec::leak(Vec::from_iter(
            (0..GETS * len).map(|at| (at / len + 1) as u8),
        ));
        let target = Vec::leak(vec![0; GETS * len]).as_mut_ptr();
        let (access, deferred) = (Access::new(context), Deferred::default());
        let push = |number: usize| {
            // SAFETY: neither buffer is freed, or touched before the gets have ended.
            let (registration, local) = unsafe {
                let range = (source.as_ptr().add(number * len).cast_mut(), len);
                let registration = context.registry.register(range, rights::GET).unwrap();
                (registration, SpanMut::new(target.add(number * len), len))
            };
            let mut wire = registration.key(None, false);
            wire.flags |= Key::STREAMED;
            let key = RemoteKey::open(context, wire, ErrorMode::None).unwrap();
            let (local, remote) = (Buffer::Get(local), wire.start);
            deferred.push(Arc::new(key), Transfer { local, remote }, number);
            Some(registration)
        };
        let mut registrations = Vec::from_iter((0..GETS).map(push));
        registrations[1] = None;
        let hole = (source.as_ptr().addr() + 4 * len).next_multiple_of(page_size());
        // SAFETY: only the kernel reads that page from now on.
        let protected = unsafe { libc::mprotect(hole as *mut _, 1, libc::PROT_NONE) };
        assert_eq!(protected, 0);
        assert_eq!(deferred.cancel(|&number| number == 7), [7]);

        for number in (0..GETS).filter(|&number| number != 7) {
            let expected = match number {
                1 => Err(Error::StaleKey),
                4 => Err(Error::Fault),
                _ => Ok(()),
            };
            assert_eq!(deferred.next(&access), Some((number, expected)));
        }
        assert!(deferred.count() == 0 && deferred.next(&access).is_none());
        // SAFETY: all have ended.
        let target = unsafe { std::slice::from_raw_parts(target, GETS * len) };
        for (number, bytes) in target.chunks(len).enumerate().filter(|it| it.0 != 4) {
            let expected = if matches!(number, 1 | 7) {
                0
            } else {
                number + 1
            };
            assert!(bytes.iter().all(|&byte| byte == expected as u8), "{number}");
        }
    }
}
