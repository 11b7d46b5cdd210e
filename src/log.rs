//! Logging to standard error, if `UCX_XPSHM_LOG` asks for it.

use tracing::level_filters::LevelFilter;

/// A Rust program that has a subscriber of its own keeps it, and gets our events there.
pub fn start(level: LevelFilter) {
    if level != LevelFilter::OFF {
        let logger = tracing_subscriber::fmt()
            .with_max_level(level)
            .with_writer(std::io::stderr);
        let _ = tracing::subscriber::set_global_default(logger.finish());
    }
}
