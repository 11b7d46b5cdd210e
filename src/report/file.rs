//! The file that `UCX_XPSHM_REPORT` asks for.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::counters::{Counter, total};
use crate::boundary;
use crate::os::fork::PerProcess;
use crate::os::heap_library::HeapLibrary;
use crate::os::{host, thread};

/// What a report says besides the counts. It outlasts the transport.
#[derive(Default)]
pub struct Report {
    folder: OnceLock<PathBuf>,
    /// The XPMEM back end in use.
    pub variant: OnceLock<&'static str>,
    /// The release of the UCX that uses the transport.
    pub ucx: OnceLock<String>,
    /// The shared heap, or why it was declined, if it was asked for.
    pub heap: OnceLock<Result<HeapLibrary, &'static str>>,
}

impl Report {
    pub fn of_process() -> &'static Self {
        static REPORT: PerProcess<Report> = PerProcess::new();
        REPORT.get()
    }

    /// Has it written to `folder` at exit.
    pub fn leave_in(&self, folder: &std::path::Path) {
        static HOOKED: AtomicBool = AtomicBool::new(false);
        extern "C" fn at_exit() {
            boundary::catch(|| Report::of_process().write(), || ());
        }
        self.folder.get_or_init(|| folder.into());
        if !HOOKED.swap(true, Relaxed) {
            thread::at_exit(at_exit);
        }
    }

    fn write(&self) {
        let Some(folder) = self.folder.get() else {
            return;
        };
        let pid = std::process::id();
        let mut report = serde_json::json!({
            "pid": pid,
            "ucx": self.ucx.get().map_or("none", String::as_str),
            "variant": self.variant.get().unwrap_or(&"none"),
            "helped_bytes": total(Counter::Helped),
            "uncached_bytes": total(Counter::Uncached),
            "bytes": {
                "xpmem": total(Counter::Xpmem),
                "memfd": total(Counter::Memfd),
                "cma": total(Counter::Cma),
                "queue": total(Counter::Queue),
            },
        });
        if let Some(heap) = self.heap.get() {
            let stats = heap.map(HeapLibrary::stats).unwrap_or_default();
            report["heap"] = serde_json::json!({
                "blocks": stats.blocks,
                "bytes": stats.bytes,
                "peak_bytes": stats.peak_bytes,
                "declined_blocks": stats.declined_blocks,
                "declined": heap.err(),
            });
        }
        // Pids repeat across nodes and containers, and a reader must never see half a file.
        let path = folder.join(format!("xpshm-{pid}-{:016x}.json", host::random()));
        let partial = path.with_extension("partial");
        let written = std::fs::create_dir_all(folder)
            .and_then(|()| std::fs::write(&partial, format!("{report}\n")))
            .and_then(|()| std::fs::rename(partial, path));
        if let Err(error) = written {
            let folder = folder.display();
            eprintln!("xpshm: cannot write to UCX_XPSHM_REPORT={folder}: {error}");
        }
    }
}
