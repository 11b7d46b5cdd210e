//! What `xpshm doctor` asks of the plugin.

use crate::peer::directory::SharedBy;
use crate::peer::wire::{Key, Record, rights};
use crate::rma::access::{Access, Direction, Path, Transfer};
use crate::rma::key::{ErrorMode, Mappable, RemoteKey};
use crate::rma::registry::Registration;
use crate::runtime::Process;
use crate::settings::Settings;
use crate::span::Span;
use crate::ucx::library::Library;
use crate::{Error, Result};

const SIGNAL: [u8; 16] = *b"xpshm can see me";

/// A few bytes of private memory that another process can try to read.
pub struct Beacon(Registration);

impl Beacon {
    /// Sets up this process as the plugin would.
    pub fn start(settings: &Settings) -> Result<Self> {
        let process = Process::start(settings)?;
        process.open_for_transfers();
        Registration::new(
            process,
            Span::of_mut(Box::leak(Box::new(SIGNAL))),
            rights::GET,
        )
        .map(Self)
    }

    /// What the other process passes to [`reach`].
    pub fn key(&self) -> Vec<u8> {
        let mut packed = vec![0; Key::PACKED_LEN];
        self.0.key(None, false).pack(&mut packed);
        packed
    }
}

/// What works from this process towards a beacon's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reach {
    /// Its shared memory came over a socket, as `/proc` does not give access to it.
    pub by_socket: bool,
    /// Its shared memory is a System V segment.
    pub by_sysv: bool,
    /// Whether `process_vm_readv` and `process_vm_writev` work.
    pub cma: Result<()>,
    /// Whether its memory can be read through XPMEM.
    pub xpmem: Result<()>,
}

/// Tries each path to a beacon. An error means that no memory can be shared with it.
pub fn reach(settings: &Settings, key: &[u8]) -> Result<Reach> {
    let process = Process::start(settings)?;
    let wire = Key::unpack(key)?;
    let peer = process.directory.find(process, wire.owner)?;
    let through_xpmem = || {
        let key = RemoteKey::open(process, wire, ErrorMode::None)
            .ok()
            .filter(|key| matches!(key.mappable, Mappable::Segment(_)));
        let key = key.ok_or(Error::Unreachable(
            "XPMEM is not in use at both ends, or gave no permit",
        ))?;
        key.covers(wire.start, SIGNAL.len(), rights::GET)?;
        let (access, mut read) = (Access::new(process), [0; SIGNAL.len()]);
        let transfer = Transfer {
            direction: Direction::Get,
            local: Span::of_mut(&mut read),
            remote: wire.start,
        };
        access.copy(&key, Path::Mapped, transfer, 0, SIGNAL.len())?;
        let by_xpmem = process
            .ledger
            .total(crate::report::counters::Counter::Xpmem)
            > 0;
        if by_xpmem && read == SIGNAL {
            Ok(())
        } else {
            Err(Error::Unreachable(
                "an XPMEM window did not show its memory",
            ))
        }
    };
    Ok(Reach {
        by_socket: peer.shared_by == SharedBy::Socket,
        by_sysv: peer.shared_by == SharedBy::Sysv,
        cma: peer.cma().map(drop),
        xpmem: through_xpmem(),
    })
}

/// The release of the libuct that this process has loaded, such as "1.22". The error describes one
/// that the plugin stays out of. `None` if there is no libuct.
pub fn loaded_ucx_release() -> Option<std::result::Result<String, String>> {
    Library::libuct(std::ptr::null()).map(|libuct| {
        libuct
            .release()
            .map(|release| format!("1.{}", release.minor))
    })
}
