//! A back end that is used only by the process that opened it.

use std::fmt;
use std::sync::Arc;

use crate::backend::Backend;
use crate::error::Error;
use crate::origin::Origin;
use crate::variant::Variant;

/// A back end, and the process that opened it.
pub(crate) struct Driver {
    pub(crate) variant: Variant,
    backend: Arc<dyn Backend>,
    origin: Origin,
}

impl Driver {
    pub(crate) fn new(variant: Variant, backend: Box<dyn Backend>) -> Arc<Self> {
        Arc::new(Self {
            variant,
            backend: backend.into(),
            origin: Origin::current(),
        })
    }

    pub(crate) fn backend(&self) -> Result<&Arc<dyn Backend>, Error> {
        self.origin.check().map(|()| &self.backend)
    }

    /// Undoes something for a `drop`, which has nobody to report to. In a forked child, the ids
    /// and addresses are not this process's, so nothing is done.
    pub(crate) fn undo(&self, call: impl FnOnce(&dyn Backend) -> Result<(), Error>) {
        if let Ok(Err(error)) = self.backend().map(|backend| call(&**backend)) {
            tracing::debug!("{error}");
        }
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.variant.fmt(formatter)
    }
}
