//! The file that `UCX_XPSHM_REPORT` asks for.

use std::path::Path;

use crate::report::counters::Counter;
use crate::runtime::Process;

pub extern "C" fn write() {
    let _ = std::panic::catch_unwind(|| {
        if let Some(process) = Process::current()
            && let Some(folder) = &process.settings.report
            && let Err(error) = write_to(process, folder)
        {
            eprintln!(
                "xpshm: cannot write to UCX_XPSHM_REPORT={}: {error}",
                folder.display()
            );
        }
    });
}

fn write_to(process: &Process, folder: &Path) -> std::io::Result<()> {
    let (pid, token) = (process.id.pid, process.id.token);
    let total = |counter| process.ledger.total(counter);
    let report = serde_json::json!({
        "pid": pid,
        "ucx": process.ucx_release.get().map_or("none", String::as_str),
        "variant": process.xpmem.as_ref().map_or("none", |xpmem| xpmem.variant().name()),
        "helped_bytes": total(Counter::Helped),
        "uncached_bytes": total(Counter::Uncached),
        "bytes": {
            "xpmem": total(Counter::Xpmem),
            "memfd": total(Counter::Memfd),
            "cma": total(Counter::Cma),
            "queue": total(Counter::Queue),
        },
    });
    std::fs::create_dir_all(folder)?;
    // Pids repeat across nodes and containers, and a reader must never see half a file.
    let path = folder.join(format!("xpshm-{pid}-{token:016x}.json"));
    let partial = path.with_extension("partial");
    std::fs::write(&partial, format!("{report}\n"))?;
    std::fs::rename(partial, path)
}
