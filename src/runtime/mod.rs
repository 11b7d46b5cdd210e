//! The one place that puts a process together.
//!
//! Whatever uses the transport holds the runtime: a memory domain, an interface, an export or an open
//! key. When the last of them goes, so do our thread, descriptors, shared memory and signal handlers.

pub mod heap;
mod service;

use std::sync::{Arc, Mutex, OnceLock, Weak};

use xpmem_shim::{Choice, Unusable, Xpmem};

use self::service::Service;
use crate::error::{Error, Result};
use crate::os::fork::PerProcess;
use crate::os::heap_library::HeapLibrary;
use crate::os::{cma, guard, membarrier, pages};
use crate::peer::local::Local;
use crate::report;
use crate::rma::context::Context;
use crate::rma::cooperate::PutServer;
use crate::rma::spare_keys;
use crate::settings::Settings;
use crate::sync::lock;

static CURRENT: PerProcess<Mutex<Weak<Runtime>>> = PerProcess::new();
/// XPMEM's device cannot be closed again without harm to its other users, so it is looked for once.
static XPMEM: PerProcess<Mutex<Option<std::result::Result<Xpmem, Unusable>>>> = PerProcess::new();

pub struct Runtime {
    service: Service,
    pub put_server: Arc<PutServer>,
    pub context: Arc<Context>,
    heap: OnceLock<Option<HeapLibrary>>,
}

impl Runtime {
    /// The runtime, if anything holds it. A forked child has none at first.
    #[inline(always)]
    pub fn current() -> Option<Arc<Self>> {
        lock(CURRENT.get()).upgrade()
    }

    /// The runtime. The settings count only if nothing holds it yet.
    pub fn start(settings: &Settings) -> Result<Arc<Self>> {
        let mut current = lock(CURRENT.get());
        if let Some(runtime) = current.upgrade() {
            return Ok(runtime);
        }
        let runtime = Arc::new(Self::new(settings)?);
        *current = Arc::downgrade(&runtime);
        spare_keys::restart(runtime.local().id.token);
        Ok(runtime)
    }

    /// One that [`Self::current`] does not know.
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        crate::log::start(settings.log);
        let xpmem = find_xpmem(settings)?;
        if let Some(folder) = &settings.report {
            report::file::start(folder, Some(&xpmem));
        }
        let context = Context::new(Local::new(settings, xpmem.ok())?);
        let put_server = Arc::new(PutServer::new(&context)?);
        Ok(Self {
            service: Service::start(&context.local, &put_server)?,
            put_server,
            context,
            heap: OnceLock::new(),
        })
    }

    #[inline]
    pub fn local(&self) -> &Local {
        &self.context.local
    }

    /// Gets ready to be copied from. Until this, Yama is untouched.
    pub fn admit_peers(&self) {
        let settings = &self.local().settings;
        if settings.cma && settings.ptracer {
            cma::allow_peers();
        }
    }

    /// Has the shared heap serve from now on, if the settings ask for it.
    pub fn start_heap(&self) {
        let start = || {
            let outcome = heap::start(&self.context);
            tracing::info!(declined = outcome.err(), "asked for the shared heap");
            report::file::note_heap(outcome);
            outcome.ok()
        };
        if self.local().settings.heap {
            self.heap.get_or_init(start);
        }
    }

    /// Gets ready to send messages without a fence.
    pub fn prepare_for_messages(&self) {
        if !membarrier::is_registered() {
            self.service.register_for_membarrier();
        }
    }

    /// Gives back what dead peers and freed allocations still take.
    pub fn tidy(&self) {
        spare_keys::restart(self.local().id.token);
        self.context.directory.tidy();
        self.put_server.tidy();
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if self.local().is_inherited() {
            return;
        }
        spare_keys::end(self.local().id.token);
        if let Some(Some(heap)) = self.heap.get() {
            heap.stop();
        }
        // Another thread may have started the next one by now.
        if let Ok(current) = CURRENT.get().try_lock()
            && current.strong_count() == 0
        {
            guard::uninstall();
        }
    }
}

/// XPMEM, or why it is not used. That is an error if the settings force a variant.
pub fn find_xpmem(settings: &Settings) -> Result<std::result::Result<Xpmem, Unusable>> {
    let detect = || {
        let xpmem = xpmem_shim::detect(&settings.xpmem).xpmem?;
        // Without this, peers could not use it safely.
        pages::describe(0..1)
            .map(|_| xpmem.clone())
            .map_err(|error| Unusable::SelfTest {
                variant: xpmem.variant(),
                reason: error.to_string(),
            })
    };
    let mut known = lock(XPMEM.get());
    known.take_if(|known| matches!(known, Err(Unusable::Shortage { .. })));
    match (settings.xpmem.choice, known.get_or_insert_with(detect)) {
        (Choice::Only(variant), Err(reason)) => {
            static FAILURE: OnceLock<String> = OnceLock::new();
            let remedy = reason.remedy();
            let failure = format!("UCX_XPSHM_VARIANT={variant} cannot work: {reason}. {remedy}");
            Err(Error::Invalid(FAILURE.get_or_init(|| failure)))
        }
        (_, found) => Ok(found.clone()),
    }
}
