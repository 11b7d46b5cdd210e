//! The file that `UCX_XPSHM_REPORT` asks for. It is there from the start, and its counts are kept up to
//! date in place. It is written anew only for a new fact, and at exit.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::resource::Resource;
use xpmem_shim::{Unusable, Xpmem};

use super::counters::{Counter, LEDGER};
use super::folder;
use super::json::{self, Facts, Place};
use super::mirror::{Mirror, Template};
use crate::boundary;
use crate::os::fork::PerProcess;
use crate::os::heap_library::HeapLibrary;
use crate::os::{host, limits, thread};
use crate::sync::lock;

/// A remedy, where the cause has several.
pub const ASK_DOCTOR: &str = "Run `xpshm doctor` where the ranks run, for the remedy.";

/// It outlasts the transport.
#[derive(Default)]
struct Report {
    path: Option<PathBuf>,
    facts: Facts,
}

static REPORT: PerProcess<Mutex<Report>> = PerProcess::new();

/// Starts the report, before any counters are opened. Only the first call counts.
pub fn start(folder: &Path, xpmem: Option<&Result<Xpmem, Unusable>>) {
    static HOOKED: AtomicBool = AtomicBool::new(false);
    extern "C" fn at_exit() {
        boundary::catch(finish, || ());
    }
    let mut report = lock(REPORT.get());
    if report.path.is_some() {
        return;
    }
    // Pids repeat across nodes and containers.
    let name = format!("xpshm-{}-{:016x}.json", std::process::id(), host::random());
    report.path = Some(folder::pinned(folder).join(name));
    report.facts.place = Place::of_process();
    match xpmem {
        Some(Ok(xpmem)) => report.facts.variant = Some(xpmem.variant().name()),
        Some(Err(cause)) => {
            let obstacle = (cause.to_string(), cause.remedy());
            report.facts.obstacles.insert(Counter::Xpmem, obstacle);
        }
        None => {}
    }
    lock(LEDGER.get()).is_reported = true;
    report.refresh();
    if !HOOKED.swap(true, Relaxed) {
        thread::at_exit(at_exit);
    }
}

/// Notes the release of the UCX that uses the transport.
pub fn note_ucx(minor: impl Display) {
    let mut report = lock(REPORT.get());
    if report.facts.ucx.is_none() {
        report.facts.ucx = Some(format!("1.{minor}"));
        report.refresh();
    }
}

/// Notes the shared heap, or why it declined.
pub fn note_heap(heap: Result<HeapLibrary, &'static str>) {
    let mut report = lock(REPORT.get());
    if report.facts.heap.is_none() {
        report.facts.heap = Some(heap);
        report.refresh();
    }
}

/// Notes what closed a path, towards one peer or all. `cause` can follow "because".
#[cold]
pub fn note_obstacle(path: Counter, cause: impl Display, remedy: &str) {
    let mut report = lock(REPORT.get());
    if report.path.is_some() && !report.facts.obstacles.contains_key(&path) {
        (report.facts.obstacles).insert(path, (cause.to_string(), remedy.into()));
        report.refresh();
    }
}

fn finish() {
    let mut report = lock(REPORT.get());
    report.facts.finished = true;
    let Some(path) = &report.path else {
        return;
    };
    let counts = lock(LEDGER.get()).totals();
    if let Err(error) = replace(path, json::render(&report.facts, &counts).as_bytes()) {
        // A process that has become another user can still write through its mapping.
        let mut ledger = lock(LEDGER.get());
        ledger.publish_all();
        if ledger.mirror.is_none() {
            let folder = path.parent().unwrap_or(path).display();
            boundary::say(&format_args!(
                "cannot write to UCX_XPSHM_REPORT={folder}: {error}"
            ));
        }
    }
}

impl Report {
    /// After a failure the earlier file stays, and the write at exit gives the error.
    fn refresh(&self) {
        let Some(path) = self.path.as_ref().filter(|_| !self.facts.finished) else {
            return;
        };
        let mut ledger = lock(LEDGER.get());
        let template = Template::new(&ledger.entered, |counts| json::render(&self.facts, counts));
        if let Ok(file) = replace(path, &template.text) {
            ledger.mirror = Mirror::new(&file, template);
        }
    }
}

/// A reader never sees half a file.
fn replace(path: &Path, text: &[u8]) -> io::Result<File> {
    // Going past the limit would raise SIGXFSZ.
    if text.len() as u64 > limits::limit(Resource::RLIMIT_FSIZE) {
        return Err(io::Error::new(
            ErrorKind::FileTooLarge,
            "ulimit -f is too low",
        ));
    }
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let partial = path.with_extension("partial");
    let mut file = File::create_new(&partial)?;
    let written = file
        .write_all(text)
        .and_then(|()| fs::rename(&partial, path));
    if written.is_err() {
        let _ = fs::remove_file(partial);
    }
    written.map(|()| file)
}
