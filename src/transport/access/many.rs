//! Copies of many ranges in one call.

use super::{Access, Direction, Transfer, copy_between, refused};
use crate::error::{Error, Result};
use crate::os::span::Span;
use crate::os::{cma, guard};
use crate::transport::counters::Counter;
use crate::transport::key::{Mappable, RemoteKey};

impl Access {
    /// Copies many ranges, in order. Nothing is copied unless the key covers them all.
    pub fn copy_many(
        &self,
        key: &RemoteKey,
        direction: Direction,
        pairs: &[(Span, u64)],
    ) -> Result<()> {
        for &(local, remote) in pairs {
            key.covers(remote, local.len(), direction.right())?;
        }
        let total: usize = pairs.iter().map(|(local, _)| local.len()).sum();
        self.while_valid(key, direction, || {
            if let Mappable::Arena(_) = key.mappable {
                const AHEAD: usize = 8;
                for (index, &(local, remote)) in pairs.iter().enumerate() {
                    // Scattered ranges defeat the CPU's own prefetch.
                    if let Some(next) = pairs
                        .get(index + AHEAD)
                        .and_then(|&(local, at)| key.in_arena(at, local.len()))
                    {
                        (0..next.len().min(256))
                            .step_by(64)
                            .for_each(|at| guard::prefetch_to_read(next.as_ptr().wrapping_add(at)));
                    }
                    let mapped = key.in_arena(remote, local.len()).ok_or(Error::OutOfRange)?;
                    copy_between(direction, local, mapped, local.len())?;
                }
                self.counters.add(Counter::Memfd, total);
            } else if let Ok(pid) = key.peer.cma() {
                for batch in pairs.chunks(cma::MAX_RANGES) {
                    cma::copy_many(pid, direction, batch).map_err(|error| refused(key, error))?;
                }
                self.counters.add(Counter::Cma, total);
            } else {
                for &(local, remote) in pairs {
                    self.copy_mapped(
                        key,
                        Transfer {
                            direction,
                            local,
                            remote,
                        },
                        local.len(),
                    )?;
                }
            }
            Ok(())
        })
    }
}
