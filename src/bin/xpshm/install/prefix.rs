//! Puts files in a prefix, keeps a list of them there, and takes them out again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const MANIFEST: &str = "share/xpshm/manifest.json";

/// What installs have made, by path under the prefix.
#[derive(Default, Deserialize, Serialize)]
struct Manifest {
    /// The CRC-32 of each file's bytes, or of a link's target.
    files: BTreeMap<PathBuf, u32>,
    /// The prefix itself is the empty path.
    folders: BTreeSet<PathBuf>,
}

/// Each file is replaced by a rename, so that running jobs keep the one they have mapped.
pub struct Prefix {
    root: PathBuf,
    manifest: Manifest,
}

impl Prefix {
    pub fn open(root: PathBuf) -> Result<Self> {
        let path = root.join(MANIFEST);
        let manifest = match path.exists() {
            true => {
                Manifest::read(&path).with_context(|| format!("cannot use {}", path.display()))?
            }
            false => Manifest::default(),
        };
        Ok(Self { root, manifest })
    }

    pub fn file(&mut self, path: &str, bytes: &[u8]) -> Result<()> {
        self.place(path, bytes, |path| write(path, bytes, 0o666))
    }

    pub fn executable(&mut self, path: &str, bytes: &[u8]) -> Result<()> {
        self.place(path, bytes, |path| write(path, bytes, 0o777))
    }

    pub fn link(&mut self, path: &str, target: &str) -> Result<()> {
        self.place(path, target.as_bytes(), |path| {
            let draft = tempfile::Builder::new().make_in(folder_of(path), |it| symlink(target, it));
            Ok(draft?.persist(path)?)
        })
    }

    /// Records what this install and earlier ones have made.
    pub fn save(&mut self) -> Result<()> {
        let path = self.root.join(MANIFEST);
        self.make_folder_for(MANIFEST)
            .and_then(|()| write(&path, &serde_json::to_vec_pretty(&self.manifest)?, 0o666))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Removes what was installed, and returns the files that it kept because they had changed.
    pub fn remove(self) -> Result<Vec<PathBuf>> {
        ensure!(
            !self.manifest.files.is_empty(),
            "{} does not exist, so nothing was removed. If xpshm 0.1.0 is there, install over it first",
            self.root.join(MANIFEST).display()
        );
        let remove = |path: &Path| {
            fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))
        };
        let mut kept = Vec::new();
        for (path, &installed) in &self.manifest.files {
            let path = self.root.join(path);
            match checksum(&path) {
                Ok(found) if found == installed => remove(&path)?,
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                _ => kept.push(path),
            }
        }
        remove(&self.root.join(MANIFEST))?;
        for folder in self.manifest.folders.iter().rev() {
            // One that holds somebody else's files stays.
            let _ = fs::remove_dir(self.root.join(folder));
        }
        Ok(kept)
    }

    fn place(
        &mut self,
        path: &str,
        content: &[u8],
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<()> {
        let whole = self.root.join(path);
        self.make_folder_for(path)
            .and_then(|()| make(&whole))
            .with_context(|| format!("cannot write {}", whole.display()))?;
        (self.manifest.files).insert(path.into(), crc32fast::hash(content));
        Ok(())
    }

    fn make_folder_for(&mut self, file: &str) -> io::Result<()> {
        let folder = folder_of(Path::new(file));
        let missing = folder.ancestors().filter(|it| !self.root.join(it).exists());
        self.manifest.folders.extend(missing.map(PathBuf::from));
        fs::create_dir_all(self.root.join(folder))
    }
}

impl Manifest {
    fn read(path: &Path) -> Result<Self> {
        let manifest: Self = serde_json::from_slice(&fs::read(path)?)?;
        for path in manifest.files.keys().chain(&manifest.folders) {
            let is_inside = path
                .components()
                .all(|it| matches!(it, Component::Normal(_)));
            ensure!(is_inside, "{} is not under the prefix", path.display());
        }
        Ok(manifest)
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let mut draft = tempfile::Builder::new()
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(folder_of(path))?;
    draft.write_all(bytes)?;
    draft.persist(path)?;
    Ok(())
}

fn checksum(path: &Path) -> io::Result<u32> {
    Ok(match fs::read_link(path) {
        Ok(target) => crc32fast::hash(target.as_os_str().as_bytes()),
        Err(_) => crc32fast::hash(&fs::read(path)?),
    })
}
