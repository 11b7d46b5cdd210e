//! Whether the shared heap is on, and whether it would serve.

use std::env;

use anyhow::Result;
use serde::Serialize;
use uct_xpshm::diagnose;
use uct_xpshm::settings::Settings;

use super::probe::{Probe, say};
use super::verdict::Verdict;
use crate::heap;
use crate::launch::{Job, ucx::Config};
use crate::ranks::units::size_text;

#[derive(Serialize)]
pub struct Heap {
    pub on: bool,
    pub budget: usize,
    /// Usable if it would serve when it is on.
    #[serde(flatten)]
    pub verdict: Verdict,
}

impl Heap {
    pub fn examine(settings: &Settings) -> Self {
        let refusal = ask_library().unwrap_or_else(|error| Some(format!("{error:#}")));
        let remedy = "Jobs run without it. To have it, remove the cause.";
        Self {
            on: settings.heap,
            budget: settings.heap_max,
            verdict: refusal.map_or_else(Verdict::yes, |why| Verdict::no(why, remedy)),
        }
    }

    pub fn state(&self) -> String {
        match self.on {
            true => format!("on, with up to {} a rank", size_text(self.budget)),
            false => "off; `xpshm run --heap` turns it on".into(),
        }
    }
}

fn ask_library() -> Result<Option<String>> {
    let preload = heap::first_in(&env::var_os("LD_PRELOAD").unwrap_or_default())?;
    Probe::start(Probe::command(&[])?.arg("heap").env("LD_PRELOAD", preload))?.answer()
}

/// In a trial that has the allocator preloaded: says why it would decline.
pub fn try_library() -> Result<()> {
    say(&diagnose::try_heap(
        &Config::read(&Job::default()).settings,
    )?)
}
