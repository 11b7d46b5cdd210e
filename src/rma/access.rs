//! Reading and writing a peer's memory, along the path that was chosen.

use std::sync::Arc;

use super::context::Context;
use super::key::rights;
use super::path::{Chooser, Path, Shape};
use super::remote_key::{Mappable, RemoteKey, UNMAPPABLE};
use super::xpmem::{Mapper, pieces};
use crate::cpu::atomic::{self, Operation};
use crate::cpu::copy::try_transfer;
use crate::cpu::tuning::STAGE_WAIT_LOOKS;
use crate::error::{Error, Result};
use crate::os::guard::{self, Cover};
use crate::peer::allocations::{self, AllocationId};
use crate::report::counters::{Counter, Counters};
use crate::span::{Buffer, Direction, Transfer};

/// One interface's means of reaching its peers' memory.
pub struct Access {
    pub context: Arc<Context>,
    pub counters: Arc<Counters>,
    pub(super) mapper: Mapper,
    chooser: Chooser,
    /// False where our own thread may be the one that copies.
    calls_programs_handler: bool,
}

impl Access {
    pub fn new(context: &Arc<Context>) -> Self {
        Self {
            context: Arc::clone(context),
            counters: Counters::open(),
            mapper: Mapper::new(&context.local),
            chooser: Chooser::default(),
            calls_programs_handler: true,
        }
    }

    pub(super) fn for_any_thread(context: &Arc<Context>) -> Self {
        Self {
            calls_programs_handler: false,
            ..Self::new(context)
        }
    }

    pub fn choose(&self, key: &RemoteKey, shape: Shape) -> Path {
        self.chooser.choose(&self.mapper, key, shape)
    }

    /// Notes a transfer of all of a key's memory, and says whether XPMEM pays for it.
    pub(super) fn is_reused(&self, key: &RemoteKey) -> bool {
        (self.chooser).is_reused(&self.mapper, key, key.wire.start, key.wire.len as usize)
    }

    /// Detaches from peers that have died, and brings the report up to date.
    pub fn tidy(&self) {
        self.counters.catch_up();
        self.mapper.forget_dead(&self.context.directory);
    }

    /// A short transfer, with all of the key's checks and without the peer's help.
    pub fn copy_alone(&self, key: &RemoteKey, transfer: Transfer) -> Result<()> {
        key.allows(
            transfer.remote,
            transfer.len(),
            transfer.direction().right(),
        )?;
        let path = self.choose(key, Shape::Short(transfer));
        self.copy(key, path, transfer, 0..transfer.len())
    }

    /// Returns whether the owner's stage had the bytes.
    #[inline(always)]
    pub fn get_staged(&self, key: &RemoteKey, Transfer { local, remote }: Transfer) -> bool {
        let (Buffer::Get(target), Some(start)) = (local, key.staged_at) else {
            return false;
        };
        let start = start.wrapping_add(remote.wrapping_sub(key.wire.start));
        let is_done = key.allows(remote, target.len(), rights::GET).is_ok()
            && key.peer.header.stage.read(start, target, STAGE_WAIT_LOOKS)
            && key.is_valid().is_ok();
        if is_done {
            self.counters.add(Counter::Queue, target.len());
            self.counters.add(Counter::Staged, target.len());
            self.counters.add_message(target.len());
        }
        is_done
    }

    /// The commonest get in the fewest steps, since code is slow to run after a system call. Returns
    /// whether it is done. If not, [`Self::copy`] starts afresh, and finds out why.
    #[inline(always)]
    pub fn get_at_once(&self, key: &RemoteKey, transfer: Transfer) -> bool {
        let Transfer { local, remote } = transfer;
        if key.allows(remote, local.len(), rights::GET).is_err() {
            return false;
        }
        let (path, copied) = match (&key.mappable, key.in_arena(remote, local.len())) {
            (Mappable::No, _) => (Path::Cma, key.cma().and_then(|space| space.copy(transfer))),
            (_, Some(mapped)) => {
                // Only the program's own buffer can fault, as in UCX's transports.
                let _cover = (!guard::is_in_use()).then(Cover::renew);
                (Path::Arena, try_transfer(local, mapped, local.len()))
            }
            _ => return false,
        };
        let is_done = copied.is_ok() && key.is_valid().inspect_err(|_| clear_if_freed(key)).is_ok();
        if is_done {
            self.count(path, local.len());
            self.counters.add_message(local.len());
        }
        is_done
    }

    /// Copies a range of offsets of a transfer that the key covers.
    pub fn copy(
        &self,
        key: &RemoteKey,
        path: Path,
        whole: Transfer,
        range: std::ops::Range<usize>,
    ) -> Result<()> {
        let part = whole.part(range.start, range.len());
        self.attempt(key, path, whole.remote, [part.local], |path| {
            let _cover = (path != Path::Cma).then(Cover::renew);
            self.copy_along(key, path, part, whole.len())
        })
    }

    /// Applies an operation to a word of `width` bytes, and returns its old value.
    pub fn atomic(
        &self,
        key: &RemoteKey,
        (remote, width): (u64, usize),
        operation: Operation,
        operand: u64,
    ) -> Result<u64> {
        key.allows(remote, width, rights::ATOMIC)?;
        if !remote.is_multiple_of(width as u64) {
            return Err(Error::Invalid(
                "an atomic operation needs an aligned address",
            ));
        }
        let apply = |word| atomic::apply(word, operation, operand);
        if let Some(word) = key.in_arena(remote, width) {
            return apply(word).inspect(|_| self.counters.add(Counter::Memfd, width));
        }
        let _cover = Cover::renew();
        (self.mapper.lend(key, (remote, width), true, |word| {
            atomic::apply(word, operation, operand)
        }))
        .inspect(|_| self.counters.add(Counter::Xpmem, width))
        .map_err(|error| blame(key, error))
    }

    /// Runs a copy of the buffer at `remote`, so that it writes only while the key is valid, and reads
    /// fail if that has ended. It is run again if another path, or the program's own handler, may help.
    pub(super) fn attempt<'a>(
        &self,
        key: &RemoteKey,
        path: Path,
        remote: u64,
        locals: impl IntoIterator<Item = Buffer<'a>> + Clone,
        copy: impl Fn(Path) -> Result<()>,
    ) -> Result<()> {
        let is_put =
            (locals.clone().into_iter()).next().map(Buffer::direction) == Some(Direction::Put);
        let (local, peer) = (&self.context.local, &key.peer);
        let while_valid = |path| {
            let _announcement = (is_put && key.is_revocable())
                .then(|| (peer.header.writers).announce(key.wire.slot, peer.us, local.id.token));
            key.is_valid()?;
            let outcome = copy(path).map_err(|error| blame(key, error));
            let after = key.is_valid().inspect_err(|_| clear_if_freed(key));
            // The owner may take a put's bytes as its sign to finish, and be gone by now.
            outcome.and(if is_put { Ok(()) } else { after })
        };
        let open_all = || {
            let opened = locals.clone().into_iter().map(guard::let_program_open);
            self.calls_programs_handler && opened.fold(false, |any, this| any | this)
        };
        let along = |path| match while_valid(path) {
            Err(Error::Fault) if open_all() => while_valid(path),
            outcome => outcome,
        };
        along(path).or_else(|error| {
            if !matches!(key.mappable, Mappable::Segment(_)) {
                return Err(error);
            }
            self.chooser.forget(key, remote);
            // Either can be refused where the other works. But a fault that the kernel found is final.
            match (path, error) {
                (Path::Xpmem, _) if key.cma().is_ok() => along(Path::Cma),
                (Path::Cma, Error::System(..) | Error::Unreachable(_)) => along(Path::Xpmem),
                _ => Err(error),
            }
        })
    }

    /// One part of a transfer of `total` bytes. For a mapped path, the caller holds the guard's cover.
    pub(super) fn copy_along(
        &self,
        key: &RemoteKey,
        path: Path,
        part: Transfer,
        total: usize,
    ) -> Result<()> {
        let Transfer { local, remote } = part;
        match path {
            Path::Arena => {
                let mapped = key.in_arena(remote, part.len()).ok_or(UNMAPPABLE)?;
                try_transfer(local, mapped, total)?;
            }
            Path::Xpmem => pieces(key, remote, part.len()).try_for_each(|(offset, len)| {
                let (piece, writes) = (part.part(offset, len), part.direction() == Direction::Put);
                (self.mapper).lend(key, (piece.remote, len), writes, |mapped| {
                    try_transfer(piece.local, mapped, total)
                })
            })?,
            Path::Cma => (key.cma()?.copy(part)).map_err(|error| note_refusal(key, error))?,
        }
        self.count(path, part.len());
        Ok(())
    }

    pub(super) fn count(&self, path: Path, bytes: usize) {
        let counter = match path {
            Path::Arena => Counter::Memfd,
            Path::Xpmem => Counter::Xpmem,
            Path::Cma => Counter::Cma,
        };
        self.counters.add(counter, bytes);
    }
}

/// A copy that fails as its peer dies, or withdraws the memory, fails for that reason.
#[cold]
fn blame(key: &RemoteKey, error: Error) -> Error {
    key.is_valid().err().unwrap_or(error)
}

#[cold]
fn clear_if_freed(key: &RemoteKey) {
    if let Mappable::Arena(mapping) = &key.mappable {
        allocations::clear_if_freed(AllocationId(key.wire.backing.id), mapping, &key.peer.header);
    }
}

#[cold]
pub(super) fn note_refusal(key: &RemoteKey, error: Error) -> Error {
    if let Error::System(_, nix::Error::EPERM | nix::Error::ENOSYS | nix::Error::EACCES) = error {
        key.peer.withdraw_cma();
    }
    error
}
