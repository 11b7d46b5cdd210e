//! The XPMEM that the build saw, and the one that this node has.

use serde::Serialize;
use uct_xpshm::settings::Settings;
use xpmem_shim::{BUILD_LIBRARY, BUILD_VARIANT, Variant};

use super::verdict::Verdict;

fn name(variant: Option<Variant>) -> &'static str {
    variant.map_or("none", Variant::name)
}

#[derive(Serialize)]
pub struct Build {
    pub variant: &'static str,
    pub library: Option<&'static str>,
    pub features: Vec<&'static str>,
}

impl Build {
    pub fn describe() -> Self {
        let compiled = Variant::ALL.into_iter().filter(|v| v.is_compiled_in());
        Self {
            variant: name(BUILD_VARIANT),
            library: BUILD_LIBRARY,
            features: compiled.map(Variant::name).collect(),
        }
    }
}

#[derive(Serialize)]
pub struct Xpmem {
    /// What was found, working or not.
    pub variant: &'static str,
    pub library: Option<String>,
    pub module_version: Option<String>,
    #[serde(flatten)]
    pub verdict: Verdict,
}

impl Xpmem {
    pub fn examine(settings: &Settings) -> Self {
        let found = xpmem_shim::detect(&settings.xpmem);
        Self {
            variant: name(found.found),
            library: found.library.map(|path| path.display().to_string()),
            module_version: found.module_version.map(dotted),
            verdict: match found.xpmem {
                Ok(_) => Verdict::yes(),
                Err(why) => Verdict::no(&why, why.remedy()),
            },
        }
    }
}

/// As the modules print it: 0x26005 is 2.6.5.
fn dotted(version: u32) -> String {
    format!(
        "{}.{}.{}",
        version >> 16,
        version >> 12 & 0xf,
        version & 0xfff
    )
}
