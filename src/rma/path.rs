//! The choice of a path for a transfer.

use std::cell::RefCell;

use super::remote_key::{Mappable, RemoteKey};
use super::reuse::Reuse;
use super::xpmem::Mapper;
use crate::cpu::tuning;
use crate::hash::mix;
use crate::os::guard::Cover;
use crate::os::host::page_size;
use crate::span::Transfer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// A mapping of the peer's arena.
    Arena,
    Xpmem,
    /// `process_vm_readv` or `process_vm_writev`.
    Cma,
}

/// What is to be copied. The key covers it.
#[derive(Clone, Copy)]
pub enum Shape<'a> {
    /// A short or buffered operation.
    Short(Transfer<'a>),
    /// A zero-copy one.
    Long(Transfer<'a>),
    /// So many ranges, from anywhere in the key's memory.
    Ranges(usize),
}

/// What one interface has learnt of its peers' buffers.
#[derive(Default)]
pub struct Chooser {
    reuse: RefCell<Reuse>,
    /// For the latest keys, by hash: how many ranges each has been asked for.
    demand: RefCell<Vec<(u64, usize)>>,
}

impl Chooser {
    pub(super) fn choose(&self, mapper: &Mapper, key: &RemoteKey, shape: Shape) -> Path {
        let (start, len) = (key.wire.start, key.wire.len as usize);
        let xpmem_pays = || match shape {
            // A few page faults cost no more than a system call, and come only once.
            Shape::Short(it) if it.len() <= tuning::SMALL_TRANSFER_BYTES => true,
            Shape::Short(it) | Shape::Long(it) => self.is_reused(mapper, key, it.remote, it.len()),
            // A page costs more to fault in than a range costs the kernel to copy.
            Shape::Ranges(count) => {
                self.add_demand(key, count) >= len / page_size()
                    && self.is_reused(mapper, key, start, len)
            }
        };
        match key.mappable {
            Mappable::Arena(_) => Path::Arena,
            Mappable::Segment(_) if key.cma().is_err() || xpmem_pays() => Path::Xpmem,
            _ => Path::Cma,
        }
    }

    /// Notes a transfer of a buffer, and says whether its pages are private and have stayed since the last.
    pub(super) fn is_reused(
        &self,
        mapper: &Mapper,
        key: &RemoteKey,
        start: u64,
        len: usize,
    ) -> bool {
        let has_stayed = |offset| {
            let (_cover, byte) = (Cover::renew(), start + offset as u64);
            mapper.faults_at(key, byte) == Ok(false)
                && (mapper.pages(key, &(byte..byte + 1), false)).is_ok_and(|pages| pages.private)
        };
        let owner = key.peer.id.token;
        len > 0
            && mapper.has_room_for(len)
            && (self.reuse.borrow_mut()).is_reused(owner, start, len, has_stayed)
    }

    /// After a transfer of a buffer has failed.
    pub(super) fn forget(&self, key: &RemoteKey, start: u64) {
        self.reuse.borrow_mut().forget(key.peer.id.token, start);
    }

    fn add_demand(&self, key: &RemoteKey, count: usize) -> usize {
        const KEYS: usize = 512;
        let mut demand = self.demand.borrow_mut();
        demand.resize(KEYS, (0, 0));
        let tag = mix(mix(key.wire.start) ^ key.peer.id.token ^ u64::from(key.wire.generation));
        let entry = &mut demand[tag as usize % KEYS];
        let before = if entry.0 == tag { entry.1 } else { 0 };
        *entry = (tag, before.saturating_add(count));
        entry.1
    }
}
