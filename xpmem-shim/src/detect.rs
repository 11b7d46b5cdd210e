//! Finds the node's XPMEM.

use std::path::PathBuf;
use std::sync::Arc;

use crate::backend;
use crate::device_file::{self, blame};
use crate::export::Driver;
use crate::library::Library;
use crate::search::Search;
use crate::self_test::Failure;
use crate::{Choice, Unusable, Variant, Xpmem, self_test};

/// What [`detect`] may use.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The variants allowed.
    pub choice: Choice,
    /// Use this libxpmem and nothing else, not even the bare device, unless that is the choice.
    pub library: Option<PathBuf>,
}

/// What [`detect`] found.
#[derive(Clone, Debug)]
pub struct Detection {
    /// The variant that was found, working or not.
    pub found: Option<Variant>,
    /// Its library, if it has one.
    pub library: Option<PathBuf>,
    /// The module's version, if it told. The major one is `version >> 16`.
    pub module_version: Option<u32>,
    /// The working XPMEM, or why there is none.
    pub xpmem: Result<Xpmem, Unusable>,
}

impl Detection {
    fn nothing(why: Unusable) -> Self {
        Self {
            found: None,
            library: None,
            module_version: None,
            xpmem: Err(why),
        }
    }
}

/// Finds the first back end that passes a self-test: the build's library, the node's, then the device.
///
/// If none does, the result describes the first that was found. Each call leaves a descriptor open
/// for good, so call it once in a process, and once more in a forked child that needs XPMEM.
pub fn detect(options: &Options) -> Detection {
    let detection = match (options.choice, &options.library) {
        (Choice::None, _) => Detection::nothing(Unusable::SwitchedOff),
        (Choice::Only(variant), _) if !variant.is_compiled_in() => {
            Detection::nothing(Unusable::NotCompiledIn(variant))
        }
        (Choice::Only(Variant::Device), _) => try_device(),
        (choice, Some(path)) => Library::open(path)
            .map_or_else(Detection::nothing, |library| try_library(&library, choice)),
        (choice, None) => search(choice),
    };
    match &detection.xpmem {
        Ok(xpmem) => {
            tracing::info!(library = ?detection.library, "using the {} XPMEM", xpmem.variant())
        }
        Err(why) => tracing::info!("not using XPMEM: {why}"),
    }
    detection
}

fn search(choice: Choice) -> Detection {
    let mut failures = Vec::new();
    let has_library_back_end = Variant::Hjelmn.is_compiled_in() || Variant::Hpe.is_compiled_in();
    for library in has_library_back_end.then(Search::new).into_iter().flatten() {
        let detection = try_library(&library, choice);
        match &detection.xpmem {
            // No other library would fare better with this device.
            Ok(_)
            | Err(Unusable::NoDevice | Unusable::DeviceDenied { .. } | Unusable::NotTheDevice) => {
                return detection;
            }
            Err(why) => tracing::debug!(library = ?library.path, "{why}"),
        }
        failures.push(detection);
    }
    if choice.allows(Variant::Device) {
        let detection = try_device();
        if detection.xpmem.is_ok() {
            return detection;
        }
        failures.push(detection);
    }
    // A library of the forced variant says more than one of another.
    let telling = failures
        .into_iter()
        .min_by_key(|failure| matches!(failure.xpmem, Err(Unusable::OtherVariant { .. })));
    telling.unwrap_or_else(|| Detection::nothing(Unusable::NoLibrary))
}

fn try_library(library: &Library, choice: Choice) -> Detection {
    let (found, path) = (library.variant(), library.path.clone());
    let detection = match choice {
        Choice::Only(wanted) if wanted != found => Detection::nothing(Unusable::OtherVariant {
            path: path.clone(),
            found,
            wanted,
        }),
        _ => start(found, Some(library)),
    };
    Detection {
        found: Some(found),
        library: Some(path),
        ..detection
    }
}

fn try_device() -> Detection {
    match device_file::fault() {
        Some(why @ (Unusable::NoDevice | Unusable::NotTheDevice)) => Detection::nothing(why),
        _ => start(Variant::Device, None),
    }
}

fn start(variant: Variant, library: Option<&Library>) -> Detection {
    let mut module_version = None;
    let xpmem = backend::open(library).and_then(|backend| {
        module_version = backend.version();
        prove(variant, &Driver::new(variant, backend))
    });
    if let Err(Unusable::ModuleVersion(version)) = xpmem {
        module_version = Some(version);
    }
    Detection {
        found: Some(variant),
        library: None,
        module_version,
        xpmem,
    }
}

fn prove(variant: Variant, driver: &Arc<Driver>) -> Result<Xpmem, Unusable> {
    let tested = |xpmem: Xpmem| self_test::run(&xpmem).map(|()| xpmem);
    Xpmem::exporting_whole_space(driver)
        .map_err(Into::into)
        .and_then(tested)
        .or_else(|failure| {
            tracing::debug!("exporting ranges, as the whole address space gave: {failure}");
            tested(Xpmem::exporting_ranges(driver))
        })
        .map_err(|failure| match failure {
            Failure::Call(error) => blame(variant, error),
            _ => Unusable::SelfTest {
                variant,
                reason: failure.to_string(),
            },
        })
}
