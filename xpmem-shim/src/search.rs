//! Looks for the node's libxpmem in a few fixed places. No folder is ever listed.

use std::collections::VecDeque;
use std::env;
use std::path::PathBuf;

use crate::library::Library;
use crate::places::{FOLDERS, NAMES, system_folders};
use crate::variant::BUILD_LIBRARY;

enum Place {
    /// A path, or a bare name for the dynamic loader.
    File(PathBuf),
    Folder(PathBuf),
}

/// The node's libraries, each once, and never the drop-in. Each is loaded only when asked for.
pub(crate) struct Search {
    places: VecDeque<Place>,
    seen: Vec<PathBuf>,
    past_drop_in: bool,
}

impl Search {
    pub(crate) fn new() -> Self {
        let files = BUILD_LIBRARY
            .into_iter()
            .chain(NAMES)
            .map(|name| Place::File(name.into()));
        let folders = FOLDERS.map(|folder| Place::Folder(folder.into()));
        Self {
            places: files.chain(folders).collect(),
            seen: Vec::new(),
            past_drop_in: false,
        }
    }

    fn try_next(&mut self, places: impl DoubleEndedIterator<Item = Place>) {
        places.rev().for_each(|place| self.places.push_front(place));
    }

    /// The loader would go on answering with the drop-in, so its search is retraced by hand.
    fn look_past_drop_in(&mut self) {
        if std::mem::replace(&mut self.past_drop_in, true) {
            return;
        }
        let path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders: Vec<_> = env::split_paths(&path).map(Place::Folder).collect();
        self.try_next(folders.into_iter());
        self.places
            .extend(system_folders(env::consts::ARCH).map(Place::Folder));
    }
}

impl Iterator for Search {
    type Item = Library;

    fn next(&mut self) -> Option<Library> {
        loop {
            match self.places.pop_front()? {
                Place::Folder(folder) if folder.is_dir() => {
                    self.try_next(NAMES.iter().map(|name| Place::File(folder.join(name))));
                }
                Place::Folder(_) => {}
                Place::File(name) => match Library::open(&name) {
                    Ok(library) if library.is_drop_in() => self.look_past_drop_in(),
                    Ok(library) if self.seen.contains(&library.path) => {}
                    Ok(library) => {
                        self.seen.push(library.path.clone());
                        return Some(library);
                    }
                    Err(reason) => tracing::trace!("{reason}"),
                },
            }
        }
    }
}
