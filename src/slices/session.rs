//! What exports and remotes share.

use std::sync::{Arc, LazyLock, Mutex, Weak};

use crate::os::fork::PerProcess;
use crate::peer::wire::Record;
use crate::rma::access::Access;
use crate::rma::key::Key;
use crate::runtime::Runtime;
use crate::settings::Settings;
use crate::sync::lock;
use crate::{Error, Result};

/// The length of a key, in bytes.
pub const KEY_LEN: usize = Key::PACKED_LEN;

/// It lasts for as long as any export or remote does.
pub struct Session {
    /// Each call takes one, so threads that copy at once have a budget of attachments each.
    idle: Mutex<Vec<Access>>,
    pub runtime: Arc<Runtime>,
}

impl Session {
    /// The first call sets up the process from the settings, unless UCX already has.
    pub fn join() -> Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<Weak<Session>>> = PerProcess::new();
        static SETTINGS: LazyLock<std::result::Result<Settings, String>> =
            LazyLock::new(|| Settings::read().map_err(|bad| bad.to_string()));
        let mut current = lock(CURRENT.get());
        if let Some(session) = current.upgrade() {
            return Ok(session);
        }
        let start = || Runtime::start(SETTINGS.as_ref().map_err(|bad| Error::Invalid(bad))?);
        let session = Arc::new(Self {
            idle: Mutex::default(),
            runtime: Runtime::current().map_or_else(start, Ok)?,
        });
        *current = Arc::downgrade(&session);
        Ok(session)
    }

    pub fn with_access<T>(&self, work: impl FnOnce(&Access) -> T) -> T {
        let idle = lock(&self.idle).pop();
        let access = idle.unwrap_or_else(|| Access::new(&self.runtime.context));
        let outcome = work(&access);
        lock(&self.idle).push(access);
        outcome
    }

    /// Gives back what dead peers and closed exports still take.
    pub fn tidy(&self) {
        self.runtime.tidy();
        lock(&self.idle).iter().for_each(Access::tidy);
    }
}
