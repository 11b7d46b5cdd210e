//! Finds the node's XPMEM.

use std::path::PathBuf;
use std::sync::Arc;

use crate::device_file::{self, blame};
use crate::driver::Driver;
use crate::error::{Error, Unusable};
use crate::export::Xpmem;
use crate::library::Library;
use crate::search::Search;
use crate::self_test::{Failure, Scope};
use crate::variant::{Choice, Variant};
use crate::{backend, self_test};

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
/// Only [`Unusable::Shortage`] is worth another call.
pub fn detect(options: &Options) -> Detection {
    detect_within(options, Scope::Covering)
}

/// As [`detect`], for a caller that makes its own exports. None of the program's memory is exported
/// until it does.
pub fn detect_without_exporting(options: &Options) -> Detection {
    detect_within(options, Scope::OnePage)
}

fn detect_within(options: &Options, scope: Scope) -> Detection {
    let shortage = || device_file::fault().is_none().then(self_test::shortage)?;
    let detection = match (options.choice, &options.library) {
        (Choice::None, _) => Detection::nothing(Unusable::SwitchedOff),
        (Choice::Only(variant), _) if !variant.is_compiled_in() => {
            Detection::nothing(Unusable::NotCompiledIn(variant))
        }
        _ => shortage().map_or_else(|| find(options, scope), Detection::nothing),
    };
    match &detection.xpmem {
        Ok(xpmem) => {
            tracing::info!(library = ?detection.library, "using the {} XPMEM", xpmem.variant())
        }
        Err(why) => tracing::info!("not using XPMEM: {why}"),
    }
    detection
}

fn find(options: &Options, scope: Scope) -> Detection {
    match (options.choice, &options.library) {
        (Choice::Only(Variant::Device), _) => try_device(scope),
        (choice, Some(path)) => Library::open(path).map_or_else(Detection::nothing, |library| {
            try_library(&library, choice, scope)
        }),
        (choice, None) => search(choice, scope),
    }
}

fn search(choice: Choice, scope: Scope) -> Detection {
    let mut failures = Vec::new();
    let has_library_back_end = Variant::Hjelmn.is_compiled_in() || Variant::Hpe.is_compiled_in();
    for library in has_library_back_end.then(Search::new).into_iter().flatten() {
        let detection = try_library(&library, choice, scope);
        match &detection.xpmem {
            // No other library would fare better.
            Ok(_)
            | Err(
                Unusable::NoDevice
                | Unusable::DeviceDenied { .. }
                | Unusable::NotTheDevice
                | Unusable::Shortage { .. },
            ) => {
                return detection;
            }
            Err(why) => tracing::debug!(library = ?library.path, "{why}"),
        }
        failures.push(detection);
    }
    if choice.allows(Variant::Device) {
        let detection = try_device(scope);
        if matches!(detection.xpmem, Ok(_) | Err(Unusable::Shortage { .. })) {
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

fn try_library(library: &Library, choice: Choice, scope: Scope) -> Detection {
    let (found, path) = (library.variant(), library.path.clone());
    let detection = match choice {
        Choice::Only(wanted) if wanted != found => Detection::nothing(Unusable::OtherVariant {
            path: path.clone(),
            found,
            wanted,
        }),
        _ => start(found, Some(library), scope),
    };
    Detection {
        found: Some(found),
        library: Some(path),
        ..detection
    }
}

fn try_device(scope: Scope) -> Detection {
    match device_file::fault() {
        Some(why @ (Unusable::NoDevice | Unusable::NotTheDevice)) => Detection::nothing(why),
        _ => start(Variant::Device, None, scope),
    }
}

fn start(variant: Variant, library: Option<&Library>, scope: Scope) -> Detection {
    let mut module_version = None;
    let xpmem = backend::open(library).and_then(|backend| {
        module_version = backend.version();
        prove(variant, &Driver::new(variant, backend), scope)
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

fn prove(variant: Variant, driver: &Arc<Driver>, scope: Scope) -> Result<Xpmem, Unusable> {
    let tested = |xpmem: Xpmem| self_test::run(&xpmem, scope).map(|()| xpmem);
    let whole_space = (scope == Scope::Covering).then(|| {
        let whole = Xpmem::exporting_whole_space(driver).map_err(Failure::from);
        whole.and_then(tested).inspect_err(|failure| {
            tracing::debug!("exporting ranges, as the whole address space gave: {failure}");
        })
    });
    whole_space
        .and_then(Result::ok)
        .map_or_else(|| tested(Xpmem::exporting_ranges(driver)), Ok)
        .map_err(|failure| match failure {
            Failure::Call(error) => blame(variant, error),
            Failure::Pipe(error) => blame(
                variant,
                Error::Call {
                    call: "its pipe",
                    errno: error.raw_os_error().unwrap_or(libc::EIO),
                },
            ),
            Failure::Attachment(..) => Unusable::SelfTest {
                variant,
                reason: failure.to_string(),
            },
        })
}
