//! The kinds of XPMEM, and the choice between them.

use std::fmt;
use std::str::FromStr;

/// A kind of XPMEM. Each has a back end, and a Cargo feature of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    /// The open library and its forks, which export `xpmem_init`.
    Hjelmn,
    /// HPE/SGI's library, which does not.
    Hpe,
    /// `/dev/xpmem`, driven without a library.
    Device,
}

impl Variant {
    /// Every variant, compiled in or not.
    pub const ALL: [Self; 3] = [Self::Hjelmn, Self::Hpe, Self::Device];

    /// `hjelmn`, `hpe` or `device`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Hjelmn => "hjelmn",
            Self::Hpe => "hpe",
            Self::Device => "device",
        }
    }

    /// Whether this build has the variant's back end.
    pub const fn is_compiled_in(self) -> bool {
        match self {
            Self::Hjelmn => cfg!(feature = "hjelmn"),
            Self::Hpe => cfg!(feature = "hpe"),
            Self::Device => cfg!(feature = "device"),
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// Which variants detection may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    /// The first that works.
    #[default]
    Auto,
    /// This one, or none.
    Only(Variant),
    /// None: nothing is looked for.
    None,
}

impl Choice {
    pub(crate) fn allows(self, variant: Variant) -> bool {
        self == Self::Auto || self == Self::Only(variant)
    }
}

/// Takes `auto`, `none` or a variant's name, in any letter case. The error lists them.
impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let variants = Variant::ALL.map(|variant| (variant.name(), Self::Only(variant)));
        [("auto", Self::Auto), ("none", Self::None)]
            .into_iter()
            .chain(variants)
            .find_map(|(name, choice)| text.trim().eq_ignore_ascii_case(name).then_some(choice))
            .ok_or("auto, hjelmn, hpe, device or none")
    }
}

/// The variant that the build chose, if any. Detection tries it first, and is not bound by it.
pub const BUILD_VARIANT: Option<Variant> = match env!("XPMEM_SHIM_BUILD_VARIANT").as_bytes() {
    b"hjelmn" => Some(Variant::Hjelmn),
    b"hpe" => Some(Variant::Hpe),
    b"device" => Some(Variant::Device),
    _ => None,
};

/// The library that the build found, if any.
pub const BUILD_LIBRARY: Option<&str> = match env!("XPMEM_SHIM_BUILD_LIBRARY") {
    path if path.is_empty() => None,
    path => Some(path),
};
