//! What `xpshm doctor` and `xpshm bench` ask of the plugin.

use std::sync::Arc;

pub use crate::os::huge_pages::are_allowed as allows_huge_pages;
pub use crate::peer::open::SharedBy;
use crate::peer::wire::Record;
use crate::report::counters::{Counter, total};
use crate::rma::access::Access;
use crate::rma::key::{Key, rights};
use crate::rma::path::Path;
use crate::rma::registry::Registration;
use crate::rma::remote_key::{ErrorMode, Mappable, RemoteKey};
use crate::runtime::{Runtime, heap};
use crate::settings::Settings;
use crate::span::{Buffer, SpanMut, Transfer};
use crate::ucx::abi::library::Library;
use crate::{Error, Result};

const SIGNAL: [u8; 16] = *b"xpshm can see me";

/// A few bytes of private memory that another process can try to read.
pub struct Beacon {
    registration: Registration,
    _runtime: Arc<Runtime>,
}

impl Beacon {
    /// Sets up this process as the plugin would.
    #[allow(unsafe_code)]
    pub fn start(settings: &Settings) -> Result<Self> {
        let runtime = Runtime::start(settings)?;
        runtime.admit_peers();
        let signal = (Box::leak(Box::new(SIGNAL)).as_mut_ptr(), SIGNAL.len());
        Ok(Self {
            // SAFETY: the memory is never freed.
            registration: unsafe { runtime.context.registry.register(signal, rights::GET) }?,
            _runtime: runtime,
        })
    }

    /// What the other process passes to [`reach`].
    pub fn key(&self) -> Vec<u8> {
        let mut packed = vec![0; Key::PACKED_LEN];
        self.registration.key(None, false).pack(&mut packed);
        packed
    }
}

/// What works from this process towards a beacon's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reach {
    /// How its shared memory came.
    pub shared_by: SharedBy,
    /// Whether `process_vm_readv` and `process_vm_writev` work.
    pub cma: Result<()>,
    /// Whether its memory can be read through XPMEM.
    pub xpmem: Result<()>,
}

/// Tries each path to a beacon. An error means that no memory can be shared with it.
pub fn reach(settings: &Settings, key: &[u8]) -> Result<Reach> {
    let (runtime, wire) = (Runtime::start(settings)?, Key::unpack(key)?);
    let peer = runtime.context.directory.find(wire.owner)?;
    let through_xpmem = || {
        let key = RemoteKey::open(&runtime.context, wire, ErrorMode::None)
            .ok()
            .filter(|key| matches!(key.mappable, Mappable::Segment(_)));
        let key = key.ok_or(Error::Unreachable(
            "XPMEM is not in use at both ends, or gave no permit",
        ))?;
        key.covers(wire.start, SIGNAL.len(), rights::GET)?;
        let (access, mut read) = (Access::new(&runtime.context), [0; SIGNAL.len()]);
        let (local, remote) = (Buffer::Get(SpanMut::of(&mut read)), wire.start);
        access.copy(
            &key,
            Path::Xpmem,
            Transfer { local, remote },
            0..SIGNAL.len(),
        )?;
        let by_xpmem = total(Counter::Xpmem) > 0;
        if by_xpmem && read == SIGNAL {
            Ok(())
        } else {
            Err(Error::Unreachable(
                "an XPMEM attachment did not show its memory",
            ))
        }
    };
    Ok(Reach {
        shared_by: peer.shared_by,
        cma: peer.cma().map(drop),
        xpmem: through_xpmem(),
    })
}

/// Starts the shared heap as the plugin would, and returns why it declines, if it does.
pub fn try_heap(settings: &Settings) -> Result<Option<&'static str>> {
    Ok(heap::start(&Runtime::start(settings)?.context).err())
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
