//! What all of a process's transfers share.

use std::sync::Arc;

use super::registry::Registry;
use crate::peer::directory::Directory;
use crate::peer::local::Local;

pub struct Context {
    pub local: Arc<Local>,
    pub directory: Directory,
    pub registry: Arc<Registry>,
}

impl Context {
    pub fn new(local: Local) -> Arc<Self> {
        let local = Arc::new(local);
        Arc::new(Self {
            directory: Directory::new(&local),
            registry: Registry::new(&local),
            local,
        })
    }
}
