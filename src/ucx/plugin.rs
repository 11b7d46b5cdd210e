//! The plugin as it stands in one libuct: its settings, and whether it takes part in this job.
#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};

use super::abi::Status;
use super::abi::libuct::Libuct;
use super::neighbours::Neighbours;
use super::{blocking_sends, config, fallback};
use crate::cpu::tuning::SwitchPoints;
use crate::error::Error;
use crate::os::{host, limits};
use crate::report::counters::Counter;
use crate::report::file as report;
use crate::runtime::{self, Runtime};
use crate::settings::Settings;

pub struct Plugin {
    pub libuct: Libuct,
    /// The address of the component whose table holds the settings.
    pub settings_component: OnceLock<usize>,
    settings: OnceLock<Settings>,
    neighbours: OnceLock<Neighbours>,
    has_xpmem_module: OnceLock<bool>,
}

/// One of our `uct_component_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Component(*const u8);

impl Component {
    /// Where it keeps its plugin: after the longest `uct_component_t`.
    pub const PLUGIN_OFFSET: usize = 256;

    pub fn as_ptr(self) -> *const u8 {
        self.0
    }

    pub fn plugin(self) -> &'static Plugin {
        // SAFETY: only UCX makes these, from the components that we have registered.
        unsafe { *self.0.add(Self::PLUGIN_OFFSET).cast() }
    }
}

/// What decides which components are offered.
#[derive(Clone, Copy)]
pub struct Node {
    pub uses_xpmem: bool,
    /// Whether a peer may be using XPMEM, even if we are not.
    pub has_xpmem: bool,
    pub wants_heap: bool,
    pub switch_points: SwitchPoints,
    pub neighbours: Neighbours,
}

impl Plugin {
    pub fn new(libuct: Libuct) -> &'static Self {
        Box::leak(Box::new(Self {
            libuct,
            settings_component: OnceLock::new(),
            settings: OnceLock::new(),
            neighbours: OnceLock::new(),
            has_xpmem_module: OnceLock::new(),
        }))
    }

    /// `None` if we step aside, so that the job runs on UCX's own transports. What the user asked for and
    /// cannot have is an error.
    pub fn survey(&self) -> Result<Option<Node>, Status> {
        let settings = self.settings()?;
        if !settings.enable {
            return Ok(None);
        }
        crate::log::start(settings.log);
        let has_choice = self.neighbours().can_replace_us && Runtime::current().is_none();
        if let Some(limit) = has_choice.then(limits::too_tight).flatten() {
            tracing::warn!("stepping aside: {limit} leaves too little room");
            if let Some(folder) = &settings.report {
                report::note_ucx(self.libuct.release.minor);
                report::start(folder, None);
                let cause = format_args!("{limit} leaves too little room");
                report::note_obstacle(Counter::Queue, cause, "Raise that limit.");
            }
            return Ok(None);
        }
        let xpmem = runtime::find_xpmem(settings).map_err(|error| {
            self.libuct.report(&error);
            Status::NO_DEVICE
        })?;
        if self.neighbours().admit_us && self.neighbours().can_spare_posix {
            fallback::leave_out_posix(&self.libuct);
        }
        Ok(Some(self.node(settings, xpmem.is_ok())))
    }

    #[inline(always)]
    pub fn node_with(&self, runtime: &Runtime) -> Node {
        self.node(&runtime.local().settings, runtime.local().xpmem.is_some())
    }

    #[inline(always)]
    fn node(&self, settings: &Settings, uses_xpmem: bool) -> Node {
        Node {
            uses_xpmem,
            has_xpmem: uses_xpmem || *self.has_xpmem_module.get_or_init(host::has_xpmem_module),
            wants_heap: settings.heap,
            switch_points: settings.switch_points,
            neighbours: self.neighbours(),
        }
    }

    pub fn start(&self) -> Result<Arc<Runtime>, Status> {
        let settings = Some(self.settings()?).filter(|settings| settings.enable);
        report::note_ucx(self.libuct.release.minor);
        let runtime = Runtime::start(settings.ok_or(Status::NO_DEVICE)?).map_err(|error| {
            self.explain_absence(error);
            Status::NO_DEVICE
        })?;
        if self.neighbours().admit_us && !self.neighbours().stage_for_gpu {
            fallback::shrink_pools(&self.libuct);
        }
        let settings = &runtime.local().settings;
        if settings.heap && settings.heap_rendezvous {
            blocking_sends::intercept(self.libuct.library, &settings.name);
        }
        Ok(runtime)
    }

    /// A failed set-up is an error only if no other transport can take our place.
    pub fn explain_absence(&self, error: Error) {
        let cause = format_args!("the plugin could not be set up: {error}");
        report::note_obstacle(Counter::Queue, cause, report::ASK_DOCTOR);
        if self.neighbours().can_replace_us {
            tracing::warn!(%error, "stepping aside");
        } else {
            self.libuct.report(&error);
        }
    }

    /// Not before UCX has loaded its modules, as it has when it asks for our memory domains.
    #[inline(always)]
    pub fn neighbours(&self) -> Neighbours {
        *self.neighbours.get_or_init(|| {
            let transports = config::transports(&self.libuct);
            let name = self
                .settings
                .get()
                .map_or("xpshm", |settings| &settings.name);
            Neighbours::find(&self.libuct, transports.as_deref().unwrap_or("all"), name)
        })
    }

    fn settings(&self) -> Result<&Settings, Status> {
        if let Some(settings) = self.settings.get() {
            return Ok(settings);
        }
        let component = *self.settings_component.get().ok_or(Status::NO_DEVICE)?;
        // SAFETY: that component is registered, with the table of our settings.
        let settings = unsafe { config::read(&self.libuct, component as *const u8) }?;
        Ok(self.settings.get_or_init(|| settings))
    }
}
