//! The `UCX_XPSHM_*` settings: their names, defaults and accepted spellings.

pub mod conf;

use std::path::PathBuf;

use tracing::level_filters::LevelFilter;
use xpmem_shim::{Choice, Variant};

use conf::{Conf, Place, before_comment};

/// What every setting's name starts with.
pub const PREFIX: &str = "UCX_XPSHM_";

pub use crate::cpu::tuning::SwitchPoints;
use crate::os::huge_pages;

/// The values of all settings. They hold for the whole process.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Whether the plugin offers itself to UCX.
    pub enable: bool,
    /// Which XPMEM back end and library to use.
    pub xpmem: xpmem_shim::Options,
    /// The folder that gets a report at exit.
    pub report: Option<PathBuf>,
    /// How much is logged to standard error.
    pub log: LevelFilter,
    /// The transport's name.
    pub name: String,
    /// Whether `process_vm_*` may be used.
    pub cma: bool,
    /// Whether to let other processes of this user past Yama.
    pub ptracer: bool,
    /// Whether shared memory is a System V segment. `None` decides by the process's namespaces.
    pub sysv: Option<bool>,
    /// Whether both ends share a large copy.
    pub cooperate: bool,
    /// The smallest copy that is shared, in bytes. `None` goes by the switch points.
    pub cooperate_min: Option<usize>,
    /// Whether a rendezvous of middle size may go through a copy in shared memory.
    pub stage: bool,
    /// Where rendezvous begins.
    pub switch_points: SwitchPoints,
    /// The most XPMEM windows that an interface keeps.
    pub max_windows: usize,
    /// The most bytes that an interface's windows pin.
    pub max_pinned: usize,
    /// How many senders can have a lane of their own.
    pub lanes: usize,
    /// How many messages a lane holds.
    pub slots: usize,
    /// How many full-size buffers the senders without a ring share.
    pub cells: usize,
    /// The most bytes of long messages that a worker keeps before it holds their senders back.
    pub max_unexpected: usize,
    /// Whether peers are taken to be on another core complex. `None` measures it.
    pub distant: Option<bool>,
    /// Whether large blocks of `malloc` come from memory that peers can map.
    pub heap: bool,
    /// The shared heap's budget in bytes, a multiple of 2 MiB.
    pub heap_max: usize,
    /// Whether Open MPI's blocking sends from the heap may take a rendezvous early.
    pub heap_rendezvous: bool,
}

/// One setting.
pub struct Setting {
    /// Its name, without [`PREFIX`].
    pub name: &'static str,
    /// Its value when unset.
    pub default: &'static str,
    /// The values that it takes.
    pub accepts: &'static str,
    /// What it does.
    pub meaning: &'static str,
    store: fn(&mut Settings, &str) -> Option<()>,
}

/// A value that a setting does not take.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{}{PREFIX}{name} cannot be '{value}': it accepts {accepts}",
    .place.as_ref().map(|place| format!("{place}: ")).unwrap_or_default()
)]
pub struct BadSetting {
    place: Option<Place>,
    name: &'static str,
    value: String,
    accepts: &'static str,
}

const YES_OR_NO: &str = "y or n (also yes, no, on, off, true, false, 1, 0)";
const YES_NO_OR_AUTO: &str = "auto, y or n (also try, yes, no, on, off, true, false, 1, 0)";

macro_rules! settings {
    ($($name:literal = $default:literal, $($field:ident).+ from $parse:expr, $accepts:expr, $meaning:literal;)*) => {
        /// Every setting.
        pub const ALL: &[Setting] = &[$(Setting {
            name: $name,
            default: $default,
            accepts: $accepts,
            meaning: $meaning,
            store: |settings, text| {
                let parse: fn(&str) -> Option<_> = $parse;
                settings.$($field).+ = parse(text)?;
                Some(())
            },
        }),*];
    };
}

settings! {
    "ENABLE" = "y", enable from flag, YES_OR_NO,
        "Offer the xpshm transport to UCX.";
    "VARIANT" = "auto", xpmem.choice from variant, "auto, hjelmn, hpe, device or none",
        "The XPMEM back end. One that is named but cannot work is an error.";
    "LIBRARY" = "", xpmem.library from path, "the path of a libxpmem, or nothing",
        "Use this libxpmem and no other.";
    "REPORT" = "", report from path, "the path of a folder, or nothing",
        "Each process keeps its counters in a JSON file in this folder, for `xpshm report`.";
    "LOG" = "off", log from level, "off, error, warn, info, debug or trace",
        "How much xpshm logs to standard error.";
    "NAME" = "xpshm", name from name, "1 to 9 letters, digits or underscores",
        "The transport's name. Read from the environment only.";
    "CMA" = "y", cma from flag, YES_OR_NO,
        "Copy with process_vm_readv and process_vm_writev where they are allowed.";
    "PTRACER" = "y", ptracer from flag, YES_OR_NO,
        "Under Yama scope 1, let this user's other processes in, as UCX's cma does.";
    "SYSV" = "auto", sysv from flag_or_auto, YES_NO_OR_AUTO,
        "Share memory through System V, for containers that share only an IPC namespace.";
    "COOPERATE" = "y", cooperate from flag, YES_OR_NO,
        "Let both ends of a large transfer share the copy.";
    "COOPERATE_MIN" = "auto", cooperate_min from |text| size_or_auto(text, 8 << 10),
        "auto, a size of at least 8k, such as 64k, 64KB or 1m, or inf",
        "The smallest shared copy. Mapped memory is shared from four times this size.";
    "STAGE" = "y", stage from flag, YES_OR_NO,
        "With Zen's switch points, copy large messages through shared memory where that pays.";
    "SWITCH_POINTS" = "auto", switch_points from switch_points, "auto, zen, zen-huge, intel or ucx",
        "Where rendezvous begins: as measured on AMD or Intel, or as with UCX's own transports.";
    "MAX_WINDOWS" = "512", max_windows from |text| count(text, 1, 16384),
        "a number from 1 to 16384",
        "The most XPMEM windows that one interface keeps attached.";
    "MAX_PINNED" = "1g", max_pinned from |text| size(text).filter(|&n| n >= 8 << 20),
        "a size of at least 8m, such as 256m, 256MB or 4g, or inf",
        "The most bytes of other processes that one interface's windows keep pinned.";
    "LANES" = "32", lanes from |text| count(text, 0, 32), "a number from 0 to 32",
        "How many senders can have a lane of their own in a worker's mailbox.";
    "SLOTS" = "128", slots from |text| count(text, 2, 4096).filter(|n| n.is_power_of_two()),
        "a power of two from 2 to 4096",
        "How many messages a lane holds.";
    "CELLS" = "32", cells from |text| count(text, 1, 1024), "a number from 1 to 1024",
        "How many full-size buffers the senders without a ring share.";
    "MAX_UNEXPECTED" = "16m", max_unexpected from |text| size(text).filter(|&n| n >= 1 << 20),
        "a size of at least 1m, such as 64m or 1g, or inf",
        "The most bytes of long messages that wait for their receives before senders are held back.";
    "DISTANT" = "auto", distant from flag_or_auto, YES_NO_OR_AUTO,
        "Treat peers as on another core complex, and write long messages past the caches.";
    "HEAP" = "n", heap from flag, YES_OR_NO,
        "Under xpshm run, serve large blocks of malloc from memory that peers can map.";
    "HEAP_MAX" = "256m",
        heap_max from |text| size_within(text, 4 << 20, 1 << 40).map(|n| n.next_multiple_of(2 << 20)),
        "a size from 4m to 1t, such as 256m, 256MB or 4g",
        "The most bytes in a process's shared heap, and so the most that a fork copies.";
    "HEAP_RENDEZVOUS" = "n", heap_rendezvous from flag, YES_OR_NO,
        "From 32 KiB, let Open MPI's blocking sends from the shared heap wait for their receives.";
}

impl Setting {
    /// Stores the value that `text` spells in `settings`.
    pub fn apply(&self, settings: &mut Settings, text: &str) -> Result<(), BadSetting> {
        // In `ucx.conf`, UCX leaves a trailing `# comment` in the value.
        let value = match self.in_env().as_deref() == Some(text) {
            true => text,
            false => before_comment(text, '#'),
        };
        (self.store)(settings, unquoted(value)).ok_or_else(|| BadSetting {
            place: None,
            name: self.name,
            value: text.to_owned(),
            accepts: self.accepts,
        })
    }

    /// Its value in the environment.
    pub fn in_env(&self) -> Option<String> {
        std::env::var_os(format!("{PREFIX}{}", self.name))
            .map(|text| text.to_string_lossy().into_owned())
    }
}

impl Settings {
    /// The smallest copy by `process_vm_*` that both ends share.
    pub fn smallest_shared_copy(&self) -> usize {
        (self.cooperate_min).unwrap_or(self.switch_points.sharing_bytes())
    }

    /// Whether a rendezvous may be copied twice.
    pub fn stages(&self) -> bool {
        self.stage && self.switch_points.copies_twice()
    }

    /// Whether a long get may go through its owner's ring.
    pub fn relays(&self) -> bool {
        self.stages() && self.cooperate
    }

    /// The settings as the environment and `ucx.conf` give them, with no need of UCX.
    pub fn read() -> Result<Self, BadSetting> {
        let (settings, mistakes) = Self::survey(&Conf::read(None), Setting::in_env);
        mistakes.into_iter().next().map_or(Ok(settings), Err)
    }

    /// The settings as `in_env` and then `conf` give them, and the values that are refused. Those
    /// keep their defaults.
    pub fn survey(
        conf: &Conf,
        in_env: impl Fn(&Setting) -> Option<String>,
    ) -> (Self, Vec<BadSetting>) {
        let mut settings = Self::default();
        let apply = |setting: &Setting| {
            if let Some(text) = in_env(setting) {
                return setting.apply(&mut settings, &text).err();
            }
            let name = format!("{PREFIX}{}", setting.name);
            let mut entries = conf.entries.iter().filter(|entry| !entry.conditional);
            // The plugin needs its name before UCX has read any file.
            let entry = entries.rfind(|entry| entry.name == name && setting.name != "NAME")?;
            let bad = setting.apply(&mut settings, &entry.value).err()?;
            let place = Some(entry.place.clone());
            Some(BadSetting { place, ..bad })
        };
        let mistakes = ALL.iter().filter_map(apply).collect();
        (settings, mistakes)
    }

    /// The settings as `lookup` gives them, with defaults for the rest.
    pub fn from_lookup(lookup: impl Fn(&Setting) -> Option<String>) -> Result<Self, BadSetting> {
        let mut settings = Self::default();
        for setting in ALL {
            if let Some(text) = lookup(setting) {
                setting.apply(&mut settings, &text)?;
            }
        }
        Ok(settings)
    }
}

impl Default for Settings {
    fn default() -> Self {
        let mut settings = Self {
            enable: false,
            xpmem: xpmem_shim::Options::default(),
            report: None,
            log: LevelFilter::OFF,
            name: String::new(),
            cma: false,
            ptracer: false,
            sysv: None,
            cooperate: false,
            cooperate_min: None,
            stage: false,
            switch_points: SwitchPoints::Ucx,
            max_windows: 0,
            max_pinned: 0,
            lanes: 0,
            slots: 0,
            cells: 0,
            max_unexpected: 0,
            distant: None,
            heap: false,
            heap_max: 0,
            heap_rendezvous: false,
        };
        for setting in ALL {
            (setting.store)(&mut settings, setting.default).expect("defaults are valid");
        }
        settings
    }
}

/// A message if `name` looks meant for one of our settings, and is none.
pub fn misspelling(name: &str) -> Option<String> {
    /// UCX gives each interface settings of its own, under our prefix too.
    const OF_UCX: [&str; 3] = ["ALLOC", "FAILURE", "MAX_NUM_EPS"];
    let upper = name.to_ascii_uppercase();
    let (start, given) = upper.split_once("XPSHM_")?;
    let distance = |setting: &&Setting| strsim::damerau_levenshtein(given, setting.name);
    let nearest = ALL.iter().min_by_key(distance)?;
    let meant = format!("{PREFIX}{}", nearest.name);
    let is_mistake = match start {
        "UCX_" => name != meant && !OF_UCX.iter().any(|end| given.ends_with(end)),
        "" => given == nearest.name,
        _ => false,
    };
    is_mistake.then(|| match distance(&nearest) <= 3 {
        true => format!("{name} is not a setting: did you mean {meant}?"),
        false => format!("{name} is not a setting"),
    })
}

/// Quotes reach us from `ucx.conf` and from job scripts that quote twice.
fn unquoted(text: &str) -> &str {
    let text = text.trim();
    ['"', '\'']
        .into_iter()
        .find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
        .unwrap_or(text)
}

fn flag(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "y" | "yes" | "on" | "true" | "1" => Some(true),
        "n" | "no" | "off" | "false" | "0" => Some(false),
        _ => None,
    }
}

fn flag_or_auto(text: &str) -> Option<Option<bool>> {
    match text.to_ascii_lowercase().as_str() {
        "auto" | "try" | "" => Some(None),
        _ => flag(text).map(Some),
    }
}

fn size_or_auto(text: &str, least: usize) -> Option<Option<usize>> {
    match text.to_ascii_lowercase().as_str() {
        "auto" | "" => Some(None),
        _ => size(text).filter(|&size| size >= least).map(Some),
    }
}

fn switch_points(text: &str) -> Option<SwitchPoints> {
    match text.to_ascii_lowercase().as_str() {
        "auto" | "" => Some(SwitchPoints::of_processor(huge_pages::are_the_default)),
        "zen" => Some(SwitchPoints::Zen),
        "zen-huge" => Some(SwitchPoints::ZenHuge),
        "intel" => Some(SwitchPoints::Intel),
        "ucx" => Some(SwitchPoints::Ucx),
        _ => None,
    }
}

fn variant(text: &str) -> Option<Choice> {
    match text.to_ascii_lowercase().as_str() {
        "auto" | "" => Some(Choice::Auto),
        "hjelmn" => Some(Choice::Only(Variant::Hjelmn)),
        "hpe" => Some(Choice::Only(Variant::Hpe)),
        "device" => Some(Choice::Only(Variant::Device)),
        "none" => Some(Choice::None),
        _ => None,
    }
}

fn path(text: &str) -> Option<Option<PathBuf>> {
    Some((!text.is_empty()).then(|| text.into()))
}

fn level(text: &str) -> Option<LevelFilter> {
    match flag(text) {
        Some(true) => Some(LevelFilter::INFO),
        Some(false) => Some(LevelFilter::OFF),
        None if text.is_empty() => Some(LevelFilter::OFF),
        None => text.parse().ok(),
    }
}

fn name(text: &str) -> Option<String> {
    let plain = text.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_');
    (plain && (1..=9).contains(&text.len())).then(|| text.to_owned())
}

fn count(text: &str, least: usize, most: usize) -> Option<usize> {
    size_within(text, least, most).filter(|_| !text.contains('.'))
}

fn size_within(text: &str, least: usize, most: usize) -> Option<usize> {
    size(text).filter(|n| (least..=most).contains(n))
}

/// The bytes in a size such as `4096`, `64k`, `1.5GiB` or `inf`, rounded down. As in UCX, every unit
/// is a power of 1024.
pub fn size(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_lowercase();
    if text == "inf" {
        return Some(usize::MAX);
    }
    let digits = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let shift = match &text[digits.len()..] {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return None,
    };
    // `1.000` may be a thousand, so only a unit takes a fraction.
    let (whole, fraction) = (digits.trim().split_once('.'))
        .filter(|_| shift > 0)
        .unwrap_or((digits.trim(), ""));
    let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?;
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    (scaled.checked_mul(1 << shift)? / scale).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, BadSetting> {
        Settings::from_lookup(|setting| (setting.name == name).then(|| value.to_owned()))
    }

    #[test]
    fn sizes_take_the_spellings_of_ucx() {
        for text in [
            "64k",
            "64K",
            "64KB",
            "64kb",
            "64KiB",
            "64 kB",
            "65536",
            " '64k'\r",
            "0.0625m",
            "64.0k",
            "64k # why",
        ] {
            assert_eq!(
                with("COOPERATE_MIN", text).unwrap().cooperate_min,
                Some(65536)
            );
        }
        let of = |name| with(name, "1.5g").unwrap();
        let sizes = [
            of("COOPERATE_MIN").cooperate_min.unwrap(),
            of("MAX_PINNED").max_pinned,
            of("MAX_UNEXPECTED").max_unexpected,
            of("HEAP_MAX").heap_max,
        ];
        assert_eq!(sizes, [3 << 29; 4]);
        assert_eq!(with("MAX_PINNED", "Inf").unwrap().max_pinned, usize::MAX);
    }

    #[test]
    fn words_take_any_case() {
        for (text, value) in [("Y", true), ("On", true), ("NO", false), ("0", false)] {
            assert_eq!(with("ENABLE", text).unwrap().enable, value);
        }
        for (text, value) in [("Auto", None), ("YES", Some(true)), ("off", Some(false))] {
            assert_eq!(with("SYSV", text).unwrap().sysv, value);
        }
        let choice = with("VARIANT", "HPE").unwrap().xpmem.choice;
        assert!(matches!(choice, Choice::Only(Variant::Hpe)));
        assert_eq!(with("LOG", "Debug").unwrap().log, LevelFilter::DEBUG);
    }

    #[test]
    fn a_wrong_value_names_the_setting_and_what_it_accepts() {
        for (name, value) in [
            ("ENABLE", "maybe"),
            ("SYSV", "posix"),
            ("VARIANT", "cray"),
            ("MAX_PINNED", "4k"),
            ("MAX_PINNED", "-1"),
            ("MAX_PINNED", "1,5g"),
            ("MAX_PINNED", "1.2.3g"),
            ("MAX_PINNED", "9000000.5"),
            ("MAX_PINNED", "99999999999t"),
            ("HEAP_MAX", "inf"),
            ("SLOTS", "48"),
            ("LANES", "33"),
            ("CELLS", ""),
            ("NAME", "much_too_long"),
        ] {
            let message = with(name, value).unwrap_err().to_string();
            assert!(message.starts_with(&format!("UCX_XPSHM_{name} cannot be '{value}'")));
            assert!(message.contains("it accepts "), "{message}");
        }
    }

    #[test]
    fn the_manual_lists_every_setting() {
        let manual = include_str!("../docs/settings.md");
        for setting in ALL {
            assert!(manual.contains(&format!("| `{PREFIX}{}` |", setting.name)));
        }
    }
}
