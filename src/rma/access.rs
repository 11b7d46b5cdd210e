//! Reading and writing a peer's memory: the choice of a path, and the copy along it.

mod dense;
mod many;

use std::cell::RefCell;
use std::sync::Arc;

use nix::sys::resource::Resource;
use xpmem_shim::Attachment;

pub use crate::cpu::atomic::Operation;
use crate::cpu::copy;
use crate::error::{Error, Result};
use crate::os::cma;
pub use crate::os::cma::Direction;
use crate::os::guard;
use crate::os::host;
use crate::peer::wire::rights;
use crate::report::counters::{Counter, Counters};
use crate::rma::attachments::{AttachmentId, Attachments, MAX_TOUCH, WINDOW};
use crate::rma::key::{Mappable, RemoteKey};
use crate::rma::reuse::Reuse;
use crate::runtime::Process;
use crate::span::Span;

/// openucx's module maps up to this many pages around one that faults.
const PAGES_AROUND_FAULT: usize = 48;
const SMALL: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Mapped,
    Cma,
}

impl Direction {
    pub fn right(self) -> u32 {
        match self {
            Self::Get => rights::GET,
            Self::Put => rights::PUT,
        }
    }

    pub fn reversed(self) -> Self {
        match self {
            Self::Get => Self::Put,
            Self::Put => Self::Get,
        }
    }
}

/// A copy between local memory and the range of the same length at `remote`.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub direction: Direction,
    pub local: Span<'a>,
    pub remote: u64,
}

/// One interface's means of reaching its peers' memory.
pub struct Access {
    pub process: &'static Process,
    pub counters: Arc<Counters>,
    windows: RefCell<Attachments<Attachment>>,
    max_windows: usize,
    reuse: RefCell<Reuse>,
    demand: RefCell<many::Demand>,
}

impl Access {
    pub fn new(process: &'static Process) -> Self {
        process.open_for_transfers();
        let settings = &process.settings;
        // Most of a limited address space is left to the application.
        let affordable = (host::limit(Resource::RLIMIT_AS) / 16 / WINDOW).max(1);
        let max_windows = (settings.max_windows as u64).min(affordable) as usize;
        let margin = PAGES_AROUND_FAULT * host::page_size();
        Self {
            process,
            counters: process.ledger.open(),
            windows: RefCell::new(Attachments::new(max_windows, settings.max_pinned, margin)),
            max_windows,
            reuse: RefCell::default(),
            demand: RefCell::default(),
        }
    }

    /// The path for a whole transfer, which the key covers.
    pub fn choose(&self, key: &RemoteKey, transfer: Transfer) -> Path {
        self.choose_for_range(key, transfer.remote, transfer.local.len())
    }

    fn choose_for_range(&self, key: &RemoteKey, remote: u64, len: usize) -> Path {
        match key.mappable {
            Mappable::Arena(_) => Path::Mapped,
            Mappable::Segment(_) if key.cma().is_err() || self.window_pays(key, remote, len) => {
                Path::Mapped
            }
            _ => Path::Cma,
        }
    }

    /// Notes a transfer of a buffer, and says whether its pages have stayed since the last.
    pub fn window_pays(&self, key: &RemoteKey, remote: u64, len: usize) -> bool {
        let is_mapped = |offset| {
            let probe = |byte: Span| {
                let before = host::page_faults();
                copy::copy(Span::of_mut(&mut [0]), byte)?;
                Ok(host::page_faults() == before)
            };
            self.with_mapped(key, remote + offset as u64, 1, probe) == Ok(true)
        };
        let is_private = |offset| key.has_private_page(self.process, remote + offset as u64);
        // A buffer that outgrows the budget would evict its own windows on every pass.
        (1..=self.process.settings.max_pinned / 2).contains(&len)
            && (self.reuse.borrow_mut()).is_reused(
                key.peer.id.token,
                remote,
                len,
                is_mapped,
                is_private,
            )
    }

    /// Copies `len` bytes at `offset` of a transfer that the key covers.
    pub fn copy(
        &self,
        key: &RemoteKey,
        path: Path,
        transfer: Transfer,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        let Transfer {
            direction,
            local,
            remote,
        } = transfer;
        let part = Transfer {
            direction,
            local: local.part(offset, len),
            remote: remote + offset as u64,
        };
        let along = |path| match path {
            Path::Mapped => self.copy_mapped(key, part, local.len()),
            Path::Cma => self.copy_by_cma(key, part),
        };
        self.while_valid(key, direction, || {
            self.or_other_path(key, remote, path, along)
        })
    }

    /// Runs a copy of the buffer at `remote` along `path`, and along the other if that is refused.
    fn or_other_path(
        &self,
        key: &RemoteKey,
        remote: u64,
        path: Path,
        along: impl Fn(Path) -> Result<()>,
    ) -> Result<()> {
        along(path).or_else(|error| {
            if !matches!(key.mappable, Mappable::Segment(_)) {
                return Err(error);
            }
            self.reuse.borrow_mut().forget(key.peer.id.token, remote);
            // Either can be refused where the other works. But a fault that the kernel found is
            // final: a window would write even to read-only pages.
            match (path, error) {
                (Path::Mapped, _) if key.cma().is_ok() => along(Path::Cma),
                (Path::Cma, Error::System(..) | Error::Unreachable(_)) => along(Path::Mapped),
                _ => Err(error),
            }
        })
    }

    /// A whole transfer, with all of the key's checks and without the peer's help.
    #[inline(always)]
    pub fn copy_alone(&self, key: &RemoteKey, transfer: Transfer) -> Result<()> {
        let Transfer {
            direction,
            local,
            remote,
        } = transfer;
        key.allows(remote, local.len(), direction.right())?;
        // A revocation must be able to see the copy.
        let unwatched = || key.in_arena(remote, local.len());
        let Some(mapped) = (!key.is_revocable()).then(unwatched).flatten() else {
            // A few page faults cost no more than a system call, and come only once.
            let is_small = local.len() <= SMALL && matches!(key.mappable, Mappable::Segment(_));
            let path = if is_small {
                Path::Mapped
            } else {
                self.choose(key, transfer)
            };
            return self.copy(key, path, transfer, 0, local.len());
        };
        copy_between(direction, local, mapped, local.len())?;
        self.counters.add(Counter::Memfd, local.len());
        Ok(())
    }

    /// Applies an operation to a word of `width` bytes, and returns its old value.
    #[inline(always)]
    pub fn atomic(
        &self,
        key: &RemoteKey,
        remote: u64,
        width: usize,
        operation: Operation,
        operand: u64,
    ) -> Result<u64> {
        key.allows(remote, width, rights::ATOMIC)?;
        let apply = |word: Span| crate::cpu::atomic::apply(word, operation, operand);
        let (old, counter) = match key.in_arena(remote, width) {
            Some(word) => (apply(word)?, Counter::Memfd),
            None if !remote.is_multiple_of(width as u64) => {
                return Err(Error::Invalid(
                    "an atomic operation needs an aligned address",
                ));
            }
            None => (
                self.with_mapped(key, remote, width, apply)
                    .map_err(|error| blame(key, error))?,
                Counter::Xpmem,
            ),
        };
        self.counters.add(counter, width);
        Ok(old)
    }

    /// Runs a copy so that it writes only while the key is valid, and reads fail if it has ended.
    fn while_valid(
        &self,
        key: &RemoteKey,
        direction: Direction,
        copy: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _notice = (direction == Direction::Put).then(|| key.announce_write(self.process));
        key.is_valid()?;
        copy().map_err(|error| blame(key, error))?;
        match direction {
            Direction::Get => key.is_valid(),
            // The owner may take the bytes as its sign to finish, and be gone by now.
            Direction::Put => Ok(()),
        }
    }

    fn copy_by_cma(&self, key: &RemoteKey, part: Transfer) -> Result<()> {
        cma::copy(key.cma()?, part.direction, part.local, part.remote)
            .map_err(|error| refused(key, error))?;
        self.counters.add(Counter::Cma, part.local.len());
        Ok(())
    }

    fn copy_mapped(&self, key: &RemoteKey, part: Transfer, total: usize) -> Result<()> {
        let Transfer {
            direction,
            local,
            remote,
        } = part;
        if let Some(mapped) = key.in_arena(remote, local.len()) {
            copy_between(direction, local, mapped, total)?;
            self.counters.add(Counter::Memfd, local.len());
            return Ok(());
        }
        let mut done = 0;
        while done < local.len() {
            let at = remote + done as u64;
            let to_window_end = WINDOW - (at - key.wire.backing.start) % WINDOW;
            let len = (local.len() - done)
                .min(MAX_TOUCH)
                .min(to_window_end as usize);
            self.with_mapped(key, at, len, |mapped| {
                copy_between(direction, local.part(done, len), mapped, total)
            })?;
            done += len;
        }
        self.counters.add(Counter::Xpmem, local.len());
        Ok(())
    }

    /// Lends a covered range that lies within one window.
    #[inline]
    fn with_mapped<T>(
        &self,
        key: &RemoteKey,
        address: u64,
        len: usize,
        work: impl FnOnce(Span) -> Result<T>,
    ) -> Result<T> {
        let unmappable = Error::Unreachable("its memory cannot be mapped");
        let Mappable::Segment(permit) = &key.mappable else {
            return Err(unmappable);
        };
        let segment = key.wire.backing;
        let (index, offset) = (
            (address - segment.start) / WINDOW,
            (address - segment.start) % WINDOW,
        );
        let id = AttachmentId {
            owner: key.peer.id.token,
            segment: segment.id,
            index,
        };
        let attach = || {
            guard::install();
            let start = index * WINDOW;
            permit
                .attach(start as usize, WINDOW.min(segment.len - start) as usize)
                .ok()
        };
        let mut windows = self.windows.borrow_mut();
        let window = Span::of_attachment(
            windows
                .touch(id, offset as usize, len, attach)
                .ok_or(unmappable)?,
        );
        if offset as usize + len > window.len() {
            return Err(Error::Malformed("key"));
        }
        work(window.part(offset as usize, len))
    }
}

#[inline(always)]
fn copy_between(direction: Direction, local: Span, mapped: Span, total: usize) -> Result<()> {
    match direction {
        Direction::Get => copy::copy_part(local, mapped, total),
        Direction::Put => copy::copy_part(mapped, local, total),
    }
}

/// A copy that fails as its peer dies, or withdraws the memory, fails for that reason.
#[cold]
fn blame(key: &RemoteKey, error: Error) -> Error {
    key.is_valid().err().unwrap_or(error)
}

#[cold]
fn refused(key: &RemoteKey, error: Error) -> Error {
    if let Error::System(_, nix::Error::EPERM | nix::Error::ENOSYS | nix::Error::EACCES) = error {
        key.peer.withdraw_cma();
    }
    error
}
