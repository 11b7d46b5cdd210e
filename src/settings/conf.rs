//! Reads `ucx.conf` as UCX does, for those who must know before UCX is loaded, or without it.

use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

/// UCX reads a longer line as several.
const LINE_BYTES: usize = 199;
/// These make the rest of their section apply to certain machines only.
const FILTERS: [&str; 3] = ["CPU vendor", "CPU model", "Product name"];

/// A line of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    file: PathBuf,
    line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.file.display(), self.line)
    }
}

/// One assignment.
pub struct Entry {
    /// All that stands before the `=`.
    pub name: String,
    /// What UCX takes as the value.
    pub value: String,
    /// Where it stands.
    pub place: Place,
    /// Whether it is for certain machines only, which UCX alone can tell apart.
    pub conditional: bool,
}

/// A line that does not set what it seems to.
pub struct Misread {
    /// The line.
    pub text: String,
    /// Where it stands.
    pub place: Place,
    /// What UCX makes of it.
    pub cause: &'static str,
}

/// Every `ucx.conf` that applies.
#[derive(Default)]
pub struct Conf {
    /// In rising order of priority.
    pub entries: Vec<Entry>,
    /// Lines that UCX passes over, or takes for something else.
    pub misread: Vec<Misread>,
}

impl Conf {
    /// Reads the files of this process's UCX. If it has none yet, that is the one in `libraries`,
    /// or else the one that a program would most likely load.
    pub fn read(libraries: Option<&Path>) -> Self {
        let mut folders = match ucx_libraries(libraries) {
            Some(lib) if !is_systems(&lib) => vec![lib.join("../etc/ucx"), lib.join("../etc")],
            _ => vec!["/etc/ucx".into()],
        };
        let chosen = ["HOME", "UCX_CONFIG_DIR"].map(env::var_os);
        folders.extend(chosen.into_iter().flatten().map(PathBuf::from));
        folders.push(".".into());

        let files: Vec<PathBuf> = folders
            .iter()
            .filter_map(|folder| folder.join("ucx.conf").canonicalize().ok())
            .collect();
        let mut conf = Self::default();
        for (index, file) in files.iter().enumerate() {
            if !files[index + 1..].contains(file) {
                conf.add(file, &fs::read(file).unwrap_or_default());
            }
        }
        conf
    }

    /// The assignment that counts.
    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().rfind(|entry| entry.name == name)
    }

    fn add(&mut self, file: &Path, bytes: &[u8]) {
        let mut conditional = false;
        let mut previous: Option<String> = None;
        for (line, whole) in (1..).zip(bytes.split(|&byte| byte == b'\n')) {
            let place = Place {
                file: file.into(),
                line,
            };
            let mut misread = |cause| {
                self.misread.push(Misread {
                    text: String::from_utf8_lossy(whole).replace('\0', ""),
                    place: place.clone(),
                    cause,
                });
            };
            if whole.contains(&0) {
                misread("UCX cannot read UTF-16: save the file as UTF-8");
                continue;
            }
            if whole.len() > LINE_BYTES {
                misread("UCX reads only 199 bytes of a line");
            }
            let raw = String::from_utf8_lossy(&whole[..whole.len().min(LINE_BYTES)]);
            let unmarked = raw.strip_prefix('\u{feff}').filter(|_| line == 1);
            let text = unmarked.unwrap_or(&raw).trim_ascii();
            let (name, value) = if text.is_empty() || text.starts_with(['#', ';']) {
                continue;
            } else if let Some(name) = previous.clone().filter(|_| !raw.starts_with(text)) {
                misread("UCX takes an indented line for a new value of the setting above it");
                (name, text)
            } else if text.starts_with('[') {
                (conditional, previous) = (false, None);
                continue;
            } else if let Some((name, value)) = before_comment(text, ';').split_once(['=', ':']) {
                (name.trim_ascii().into(), value.trim_ascii())
            } else {
                misread("it has no `=`");
                continue;
            };
            if name.starts_with("export ") {
                misread("UCX passes over a line that starts with `export`");
            }
            conditional |= FILTERS.contains(&name.as_str());
            previous = Some(name.clone());
            self.entries.push(Entry {
                name,
                value: value.into(),
                place,
                conditional,
            });
        }
    }
}

/// `text`, up to the first `mark` that follows white space.
pub(super) fn before_comment(text: &str, mark: char) -> &str {
    text.match_indices(mark)
        .map(|(at, _)| &text[..at])
        .find(|before| before.ends_with(|c: char| c.is_ascii_whitespace()))
        .unwrap_or(text)
}

/// The folder of the libucs that this process has loaded.
pub fn loaded_ucx() -> Option<PathBuf> {
    let maps = fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let file = Path::new(&line[line.find('/')?..]);
        let name = file.file_name()?.to_str()?.strip_prefix("libucs")?;
        let folder = file.parent().filter(|_| name.starts_with(['.', '-']));
        folder.map(PathBuf::from)
    })
}

/// The folder of libucs, beside which UCX has its site's file.
fn ucx_libraries(preferred: Option<&Path>) -> Option<PathBuf> {
    let listed =
        |name| env::split_paths(&env::var_os(name).unwrap_or_default()).collect::<Vec<_>>();
    let with_tools = listed("PATH")
        .into_iter()
        .find(|bin| bin.join("ucx_info").exists());
    loaded_ucx().or_else(|| {
        (preferred.map(PathBuf::from).into_iter())
            .chain(listed("LD_LIBRARY_PATH"))
            .chain(with_tools.map(|bin| bin.join("../lib")))
            .find(|lib| lib.join("libucs.so.0").exists())
    })
}

fn is_systems(libraries: &Path) -> bool {
    let real = libraries.canonicalize().unwrap_or_default();
    ["/usr/lib", "/usr/lib64", "/lib", "/lib64"]
        .iter()
        .any(|system| real.starts_with(system))
}
