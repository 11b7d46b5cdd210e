//! The side that holds a key.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::session::Session;
use crate::peer::open::has_stopped_sharing;
use crate::peer::wire::Record;
use crate::rma::key::Key;
use crate::rma::many;
use crate::rma::remote_key::{ErrorMode, RemoteKey};
use crate::span::{Buffer, Span, SpanMut, Transfer};
use crate::{Error, Result};

/// Another process's [`Export`](super::Export). Threads may share it.
pub struct Remote {
    key: RemoteKey,
    session: Arc<Session>,
}

impl Remote {
    /// Opens a key. [`Error::NoAnswer`] means that the exporter may be stopped: try again.
    pub fn open(key: &[u8]) -> Result<Self> {
        let wire = Key::unpack(key)?;
        // Nothing would hold off the owner's revocation while we write.
        if wire.flags & Key::REVOCABLE == 0 {
            return Err(Error::Malformed("key"));
        }
        let session = Session::join()?;
        session.tidy();
        let key = RemoteKey::open(&session.runtime.context, wire, ErrorMode::Slices);
        match key.and_then(|key| key.is_valid().map(|()| key)) {
            Ok(key) => Ok(Self { key, session }),
            // With its last export, a process gives up all of its shared memory.
            Err(Error::Unreachable(_) | Error::PeerGone) if has_stopped_sharing(wire.owner) => {
                Err(Error::StaleKey)
            }
            Err(error) => Err(error),
        }
    }

    /// The export's length in bytes.
    pub fn len(&self) -> usize {
        self.key.wire.len as usize
    }

    /// Whether the export has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Reads the ranges into `target`, one after another in the order given.
    ///
    /// They may be unsorted, overlapping or empty. Nothing is copied if one is out of bounds, or if
    /// their lengths do not add up to that of `target`.
    pub fn gather(&self, ranges: &[Range<usize>], target: &mut [u8]) -> Result<()> {
        self.copy(extents(ranges), Buffer::Get(SpanMut::of(target)))
    }

    /// Writes consecutive parts of `source` to the ranges. Where they overlap, the later one wins.
    ///
    /// It makes the same checks as [`Self::gather`].
    pub fn scatter(&self, ranges: &[Range<usize>], source: &[u8]) -> Result<()> {
        self.copy(extents(ranges), Buffer::Put(Span::of(source)))
    }

    /// `extents` are offsets and lengths.
    pub(super) fn copy(
        &self,
        extents: impl Iterator<Item = (usize, usize)> + Clone,
        packed: Buffer,
    ) -> Result<()> {
        if self.session.runtime.local().is_inherited() {
            return Err(Error::Invalid("a forked child must open the key anew"));
        }
        let start = self.key.wire.start;
        let mut total = 0usize;
        for (offset, len) in extents.clone() {
            let address = start.wrapping_add(offset as u64);
            self.key.covers(address, len, packed.direction().right())?;
            total = total.saturating_add(len);
        }
        if total != packed.len() {
            return Err(Error::Invalid(
                "the buffer's length is not the sum of the ranges' lengths",
            ));
        }
        let mut used = 0;
        let transfers = extents.map(move |(offset, len)| {
            used += len;
            Transfer {
                local: packed.part(used - len, len),
                remote: start + offset as u64,
            }
        });
        match self
            .session
            .with_access(|access| many::copy(access, &self.key, transfers))
        {
            Err(Error::PeerGone) if self.key.peer.has_closed() => Err(Error::StaleKey),
            outcome => outcome,
        }
    }
}

/// A range that runs backwards gets a length that no export has.
fn extents(ranges: &[Range<usize>]) -> impl Iterator<Item = (usize, usize)> + Clone {
    ranges
        .iter()
        .map(|range| (range.start, range.end.wrapping_sub(range.start)))
}

impl fmt::Debug for Remote {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let pid = self.key.wire.owner.pid;
        write!(out, "Remote({} bytes of process {pid})", self.len())
    }
}
